#!/usr/bin/env bash
# Sets up .venv if needed, then runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
exec "${MEGARL_VENV:-.venv}/bin/python" -m pytest "$@"
