#!/usr/bin/env bash
# Sets up .venv if needed, then trains the built-in example. Arguments are key=value overrides.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/setup.sh"

ranks=2
if [[ $(< "$root/.venv/megarl-stamp") == gpu* && $(nvidia-smi -L | wc -l) == 1 ]]; then
  ranks=1
fi
# torchrun would give each rank one thread, however many cores there are.
cores=$(getconf _NPROCESSORS_ONLN)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}
exec "$root/.venv/bin/torchrun" --standalone --nproc_per_node "$ranks" \
  "$root/launch/train.py" --config quickstart "$@"
