#!/usr/bin/env bash
# Packs this checkout for a GPU machine without a network or vLLM, into build/megarl-offline.tar.gz.
# That machine needs Linux on x86-64, and Python 3.12 with pip, torch, transformers and pyarrow.
# There, tests/gpu/run_offline.sh does the rest. PYTHON names the interpreter whose pip downloads.
set -euo pipefail
cd "$(dirname "$0")/../.."

# What the trainer and its tests import beyond those. requirements/cpu.txt has the versions.
packages=(
  megatron-core omegaconf antlr4-python3-runtime psutil cloudpickle filelock
  pydantic pydantic_core annotated-types typing-inspection typing_extensions
  pytest pluggy iniconfig Pygments hypothesis sortedcontainers six
)
pins=()
for name in "${packages[@]}"; do
  # pip would judge the markers by the Python that runs it, not by the target's.
  pins+=("$(grep "^$name==" requirements/cpu.txt | grep -v '< "3.12"' | cut -d';' -f1)")
done

rm -rf build/wheels
"${PYTHON:-python3}" -m pip download --quiet --disable-pip-version-check --dest build/wheels \
  --no-deps --only-binary=:all: --python-version 3.12 --implementation cp \
  --platform=manylinux_2_{17,24,28}_x86_64 --platform=manylinux2014_x86_64 "${pins[@]}"

archive=build/megarl-offline.tar.gz
{ git ls-files -z --cached --others --exclude-standard; printf '%s\0' build/wheels; } |
  tar --create --gzip --file "$archive" --transform 's,^,megarl/,S' --ignore-failed-read \
    --null --files-from -
echo "wrote $archive ($(du --apparent-size --human-readable "$archive" | cut -f1)). On the GPU machine:"
echo "  tar xf ${archive##*/} && megarl/tests/gpu/run_offline.sh"
