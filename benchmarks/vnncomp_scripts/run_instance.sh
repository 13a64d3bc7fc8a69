#!/usr/bin/env bash
# VNN-COMP's run: run_instance.sh v1 CATEGORY MODEL PROPERTY RESULT TIMEOUT. The category plays no part.
set -euo pipefail
[ "${1:-}" = v1 ] && [ $# -eq 6 ] || { echo "usage: $0 v1 CATEGORY MODEL PROPERTY RESULT TIMEOUT" >&2; exit 1; }
PATH=$(cd "$(dirname "$0")" && pwd)/.venv/bin:$PATH
echo error > "$5"
# The status 1 stands for any verdict but a proof, which is no failure here.
certgsvd prove "$3" "$4" --result "$5" --timeout "$6" || [ $? -eq 1 ]
