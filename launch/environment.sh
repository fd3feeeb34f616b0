# shellcheck shell=bash
# Sourced by the other scripts: makes a virtual environment in the checkout and activates it.
#   PYTHON         the interpreter to make it from (default: python3)
#   SSMJAX_VENV    where to keep it (default: .venv, or for an accelerator .venv-EXTRA, such as .venv-cuda)
#   SSMJAX_EXTRAS  more extras to install, such as parquet

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

pins_without_jax() { grep -Ev '^jax(lib)?==' "$root/constraints.txt"; }

# use_environment [EXTRAS]: installs again only when the project's requirements have changed.
use_environment() {
  local python=${PYTHON:-python3} folder=${SSMJAX_VENV:-$root/.venv} extras=${1:-}
  local stamp="$folder/installed-${extras:-plain}" wanted
  wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
  if [[ ! -x $folder/bin/pip ]]; then
    local least=11
    [[ $extras != *rocm10* ]] || least=12 # its JAX has no wheel for 3.11
    if ! "$python" -c "import sys; sys.exit(sys.version_info < (3, $least))"; then
      echo "error: ssmjax${extras:+[$extras]} needs Python 3.$least or newer. Set PYTHON to one." >&2
      return 2
    fi
    "$python" -P -m venv "$folder"
  fi
  if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing into $folder ..." >&2
    local pins=$root/constraints.txt
    if [[ $extras == *rocm* ]]; then
      # AMD's plugin trails JAX's releases, so it chooses the JAX.
      pins=$folder/constraints.txt
      pins_without_jax >"$pins"
    fi
    "$folder/bin/python" -P -m pip install --quiet --constraint "$pins" --editable "$root${extras:+[$extras]}" >&2
    echo "$wanted" >"$stamp"
  fi
  export PATH="$folder/bin:$PATH"
}

# The extra whose plugin suits the ROCm that is installed. ssmjax/hardware/machine.py gives the same answers.
rocm_extra() {
  local folder=${ROCM_PATH:-/opt/rocm} major minor
  if [[ ! $(cat "$folder/.info/version" 2>/dev/null) =~ ^([0-9]+)\.([0-9]+) ]]; then
    echo "error: $folder has no .info/version, so the plugin that fits is unknown." \
      "Set ROCM_PATH to where ROCm is installed, or use launch/docker.sh rocm." >&2
    return 2
  fi
  major=${BASH_REMATCH[1]}
  minor=${BASH_REMATCH[2]}
  if ((major == 7 && minor < 14)); then
    echo rocm
  elif ((major == 7)); then
    echo rocm714
  elif ((major == 10)); then
    echo rocm10
  else
    echo "error: $folder holds ROCm $major.$minor, and JAX has plugins for ROCm 7 and 10 only." \
      "Install one of those, or use launch/docker.sh rocm." >&2
    return 2
  fi
}

# use_device PRESET: selects it, in an environment of its platform's own, because plugins do not mix.
use_device() {
  local extra
  case $1 in
    rx7600 | rocm) extra=$(rocm_extra) || return ;;
    a100 | cuda) extra=cuda ;;
    tpu) extra=tpu ;;
    *)
      echo "error: '$1' is not an accelerator. Set SSMJAX_DEVICE to rx7600, rocm, a100, cuda or tpu." >&2
      return 2
      ;;
  esac
  export SSMJAX_DEVICE=$1
  SSMJAX_VENV=${SSMJAX_VENV:-$root/.venv-$extra} use_environment "$extra,accept${SSMJAX_EXTRAS:+,$SSMJAX_EXTRAS}"
}
