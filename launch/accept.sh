#!/usr/bin/env bash
# Tests and times this clone on this machine's card, and writes one report. It installs nothing. See --help.
#   PYTHON    the interpreter whose JAX to use (default: the active one, or else an environment of the other scripts)
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
has_jax='import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, ["jax", "flax"])))'
candidates=(python3 "$root"/.venv{-cuda,-rocm10,-rocm714,-rocm,-tpu,}/bin/python)
[[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
for python in "${candidates[@]}"; do
  if "$python" -P -c "$has_jax" 2>/dev/null; then
    PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" "$root/launch/accept.py" "$@"
  fi
done
echo "error: ${candidates[0]} lacks JAX or Flax. Run: pip install '.[accept]', or set PYTHON to one that has them." >&2
exit 2
