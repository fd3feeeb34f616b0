#!/usr/bin/env bash
# Runs `ssmjax ARGUMENTS...` on this machine's A100s. It needs only the NVIDIA driver.
set -euo pipefail
# shellcheck source=launch/environment.sh
source "$(dirname "$0")/environment.sh"
use_device a100
exec ssmjax "${@:-doctor}"
