#!/usr/bin/env bash
# Sets up .venv if needed, then trains the built-in example. Arguments are key=value overrides.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/setup.sh"
venv=$(cd "$root" && cd "${MEGARL_VENV:-.venv}" && pwd)
exec "$venv/bin/python" "$root/launch/quickstart.py" "$@"
