#!/usr/bin/env bash
# Scans, tunes and trains the bundled example. It downloads no model.
set -euo pipefail
cd "$(dirname "$0")/.."
source .ci/environment

# Status 1 says that the scan found the fault.
fp16doctor scan examples/quickstart.py || [ $? -eq 1 ]
echo
fp16doctor tune --out examples/precision_map.json
echo
cd examples && python quickstart.py
