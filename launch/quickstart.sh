#!/usr/bin/env bash
# Sets up .venv if needed, then trains the built-in example. Arguments are key=value overrides.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/launch/setup.sh"
venv=$(cd "$root" && cd "${MEGARL_VENV:-.venv}" && pwd)

ranks=2
# torch counts the GPUs, since nvidia-smi ignores CUDA_VISIBLE_DEVICES.
if [[ $(< "$venv/megarl-stamp") == gpu* ]]; then
  (($("$venv/bin/python" -c 'import torch; print(torch.cuda.device_count())') > 1)) || ranks=1
fi
# torchrun would give each rank one thread, however many cores this process may use.
cores=$(nproc)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}
exec "$venv/bin/torchrun" --standalone --nproc_per_node "$ranks" \
  "$root/launch/train.py" --config quickstart "$@"
