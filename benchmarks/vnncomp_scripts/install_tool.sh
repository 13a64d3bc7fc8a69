#!/usr/bin/env bash
# VNN-COMP's installer: install_tool.sh v1. It makes a virtual environment beside this script.
set -euo pipefail
[ "${1:-}" = v1 ] || { echo "usage: $0 v1" >&2; exit 1; }
here=$(cd "$(dirname "$0")" && pwd)
"${PYTHON:-python3}" -m venv "$here/.venv"
"$here/.venv/bin/pip" install "$here/../.."
