#!/usr/bin/env bash
# Installs this checkout into an image's Python. EXTRA supplies JAX only to a base that has none: install.sh EXTRA
set -euo pipefail
cd "$(dirname "$0")/.."
export PIP_NO_CACHE_DIR=1 PIP_BREAK_SYSTEM_PACKAGES=1 PIP_ROOT_USER_ACTION=ignore

pins=$(mktemp)
trap 'rm "$pins"' EXIT
# The base's JAX was built for its drivers. Unpinned, pip replaces it to suit the newest Flax.
python3 -P -m pip list --format=freeze | sed -nE '/^jax(lib|[-_](cuda|rocm).*)?==/p' >"$pins"
if [[ -s $pins ]]; then
  python3 -P -m pip install --constraint "$pins" ".[accept,triton]"
else
  python3 -P -m pip install --constraint constraints.txt ".[$1,accept]"
fi
ssmjax recipes
