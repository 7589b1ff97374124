#!/usr/bin/env bash
# Runs the GPU tests that need no vLLM, then the trainer's benchmark, on what tests/gpu/pack.sh has
# packed. The machine's own packages stay as they are, and the logs go to outputs/gpu.
# Arguments go to pytest, such as --rehearse for a CPU. PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3} logs=outputs/gpu
fail() { echo "run_offline: $*" >&2; exit 1; }

[[ -d build/wheels ]] || fail "there is no build/wheels. Run tests/gpu/pack.sh where there is a network."
[[ $("$python" -V) == "Python 3.12."* ]] || fail "the wheels are for Python 3.12. Name it in PYTHON."
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile \
  --target "$site" build/wheels/*.whl
cp tests/gpu/old_torch.py "$site/sitecustomize.py" # so that every rank runs it
export PYTHONPATH=$PWD:$site${PYTHONPATH:+:$PYTHONPATH} HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # the machine's plug-ins may not fit the packed pytest

mkdir -p "$logs"
{ "$python" -V; "$python" -m pip list --disable-pip-version-check; nvidia-smi || true; } \
  > "$logs/machine.txt" 2>&1
status=0 # the benchmark runs even if a test fails, since time on such a machine is scarce
"$python" -m pytest tests/gpu -m "gpu and not vllm" --junitxml="$logs/tests.xml" "$@" 2>&1 |
  tee "$logs/tests.txt" || status=1
"$python" -m tests.perf.trainer_speed 2>&1 | tee "$logs/trainer_speed.txt" || status=1
exit "$status"
