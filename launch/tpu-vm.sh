#!/usr/bin/env bash
# Runs `ssmjax ARGUMENTS...` on a TPU VM. On a slice, run it on every host with --distributed.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
use_device tpu
exec ssmjax "${@:-doctor}"
