#!/usr/bin/env bash
# Runs `ssmjax ARGUMENTS...` from this checkout, for example: launch/local.sh train
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
use_environment "${SSMJAX_EXTRAS:-}"
exec ssmjax "$@"
