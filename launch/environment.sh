# shellcheck shell=bash
# Sourced by the other scripts: makes a virtual environment in the checkout and activates it.
#   PYTHON       the interpreter to make it from (default: python3)
#   SSMJAX_VENV  where to keep it (default: .venv)

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# use_environment [EXTRAS]: installs again only when the project's requirements have changed.
use_environment() {
  local python=${PYTHON:-python3} folder=${SSMJAX_VENV:-$root/.venv} extras=${1:-}
  local stamp="$folder/installed-${extras:-plain}" wanted
  wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
  if [[ ! -x $folder/bin/pip ]]; then
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
      echo "error: ssmjax needs Python 3.11 or newer. Set PYTHON to one." >&2
      return 2
    fi
    "$python" -m venv "$folder"
  fi
  if [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing into $folder ..." >&2
    "$folder/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" \
      --editable "$root${extras:+[$extras]}" >&2
    echo "$wanted" >"$stamp"
  fi
  export PATH="$folder/bin:$PATH"
}
