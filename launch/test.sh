#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
use_environment test
cd "$root"
exec python -m pytest --numprocesses 2 "$@"
