#!/usr/bin/env bash
# VNN-COMP's preparation: prepare_instance.sh v1 CATEGORY MODEL PROPERTY. No work is done on the instance.
set -euo pipefail
[ "${1:-}" = v1 ] && [ $# -eq 4 ] || { echo "usage: $0 v1 CATEGORY MODEL PROPERTY" >&2; exit 1; }
PATH=$(cd "$(dirname "$0")" && pwd)/.venv/bin:$PATH
# Brings the libraries into the file cache, so that the timed run starts quickly.
python -c "import certgsvd; certgsvd.load, certgsvd.prove"
