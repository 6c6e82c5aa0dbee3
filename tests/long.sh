#!/usr/bin/env bash
# Runs the sweeps that are too long for CI: every test that .ci/run leaves out. Arguments go to pytest.
set -euo pipefail
exec "$(dirname "$0")/run.sh" -m long "$@"
