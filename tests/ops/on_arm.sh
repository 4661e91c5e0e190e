#!/usr/bin/env bash
# Runs the tests of the CPU kernels on their NEON code, with Arm's Python under emulation.
# It needs `make install`, micromamba, and Debian's qemu-user-static and libc6-arm64-cross.
# usage: tests/ops/on_arm.sh FOLDER [PYTEST ARGUMENTS]
set -euo pipefail
folder=$(realpath -m "${1:?give a folder outside the checkout}")
shift
cd "$(dirname "$0")/../.."

if [ ! -d "$folder/site" ]; then
  CONDA_OVERRIDE_GLIBC=2.36 micromamba create -qy -r "$folder/mamba" -p "$folder/python" --platform linux-aarch64 \
    -c conda-forge python=3.11 libstdcxx
  pip=(.venv/bin/pip install -q --target "$folder/site" --only-binary=:all: --python-version 3.11)
  pip+=(--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 --platform manylinux2014_aarch64)
  "${pip[@]}" numba pillow platformdirs safetensors pytest pytest-timeout hypothesis filelock fsspec jinja2 networkx sympy typing-extensions
  "${pip[@]}" --no-deps torch==2.10.0  # the oldest that the kernels run on, and one that needs no CUDA libraries on Arm
fi

PYTHONPATH=src:tests/ops:$folder/site OXTEAM_HOME=$folder/home \
  qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$folder/python/lib" \
  "$folder/python/bin/python" -m pytest \
  --noconftest --timeout 3000 --hypothesis-profile ci tests/ops/test_conv2d.py tests/ops/test_accelerate.py "${@:--k=not real and not traced}"
