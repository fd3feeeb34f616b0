#!/usr/bin/env bash
# Runs `ssmjax ARGUMENTS...` in a container, as you and in this folder: launch/docker.sh rocm|cuda ARGUMENTS...
# `launch/docker.sh rocm|cuda accept`, in the clone, runs launch/accept.sh there.
set -euo pipefail
if [[ ${1:-} != rocm && ${1:-} != cuda ]]; then
  echo "error: name the image first: $0 rocm|cuda ARGUMENTS..." >&2
  exit 2
fi
entry=()
if [[ ${2:-} == accept ]]; then
  if [[ ! -x launch/accept.sh ]]; then
    echo "error: a container sees only the current folder, so run this at the top of the clone." >&2
    exit 2
  fi
  entry=(--entrypoint launch/accept.sh)
  set -- "$1" "${@:3}"
fi

# Only this folder is mounted, under this name. What is written elsewhere is deleted with the container.
require_inside() {
  local path=$2 real
  [[ $path == /* ]] || path=$PWD/$path
  real=$(pwd -P)
  # A ~ that the shell has left alone would be the container's home.
  if [[ $2 == \~* || $(realpath -ms "$path")/ != "${PWD%/}"/* || $(realpath -m "$path")/ != "${real%/}"/* ]]; then
    echo "error: $2 is outside $PWD, the only folder that the container shares, so it would be lost." \
      "Give $1 a path in this folder, or run this from a folder that holds both." >&2
    exit 2
  fi
}
previous=
has_out=false
for word; do
  [[ $word != --*=* ]] || { previous=${word%%=*} && word=${word#*=}; }
  case $previous in
    --out | --trace | --csv | --latex | --plot) require_inside "$previous" "$word" ;;
  esac
  [[ $previous != --out ]] || has_out=true
  previous=$word
done
[[ ${2:-} != train || $has_out == true ]] || require_inside --out runs # the default, which may be a link

SSMJAX_UID=$(id -u)
SSMJAX_GID=$(id -g)
# By number, because the group that owns the card has another one in the image, or none.
SSMJAX_GPU_GID=$(stat -c %g /dev/kfd 2>/dev/null || true)
export SSMJAX_UID SSMJAX_GID SSMJAX_GPU_GID SSMJAX_FOLDER=$PWD
compose=(docker compose --file "$(dirname "$0")/../docker/compose.yaml")
"${compose[@]}" build "$1" >&2 # standard output is for results
exec "${compose[@]}" run --rm ${entry[@]+"${entry[@]}"} "$@"
