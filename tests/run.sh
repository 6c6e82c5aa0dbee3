#!/usr/bin/env bash
# Installs what the tests need and runs them. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
EXTRAS=dev source .ci/environment
exec pytest --quiet --numprocesses 2 --dist worksteal "$@"
