#!/usr/bin/env bash
# Usage: build_wheel.sh [PYTHON [SDIST]]
#
# Builds a manylinux_2_28 wheel with the CPU and CUDA 12 modules into dist/, from the given sdist or
# else from a new one. A wheel for Python 3.12 to 3.14 serves 3.12 and every later version.
#
# conda-forge supplies a compiler for an old glibc, so no container is needed, and an nvcc for
# CUDA 12, which PyPI lacks.
set -euo pipefail
sdist=${2:+$(realpath -e "$2")}
cd "$(dirname "$0")/.."

python=${1:-python3}
work=$PWD/build/wheel
toolchain=$(realpath -m "${JTBE_TOOLCHAIN:-$work/toolchain}")
machine=$(uname -m)
case $machine in
  x86_64) subdir=linux-64 ;;
  aarch64) subdir=linux-aarch64 ;;
  *) echo "error: wheels are built on x86_64 or aarch64 Linux, not $machine" >&2 && exit 1 ;;
esac

if [ ! -x "$toolchain/bin/nvcc" ]; then
  conda=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "error: a wheel needs micromamba, mamba or conda on the PATH" >&2
    exit 1
  }
  "$conda" create -q -y -p "$toolchain" --override-channels -c conda-forge \
    cuda-version=12.9 cuda-nvcc-impl cuda-cudart-dev cuda-cudart-static cuda-cccl \
    "gxx_impl_$subdir=12" "sysroot_$subdir=2.28"
fi

rm -rf "$work/venv" "$work/raw" "$work/sdist" "$work/cmake"
"$python" -m venv "$work/venv"
export PATH=$work/venv/bin:$PATH
pip install -q uv
export UV_SYSTEM_CERTS=true
uv pip install -q --python "$work/venv/bin/python" auditwheel patchelf wheel
build=(uv build --python "$work/venv/bin/python")
if [ -z "$sdist" ]; then
  "${build[@]}" -q --sdist --out-dir "$work/sdist"
  sdist=$(echo "$work"/sdist/*.tar.gz)
  install -D -m 644 -t dist "$sdist"
fi

export CXX=$toolchain/bin/$machine-conda-linux-gnu-g++
export CUDAHOSTCXX=$CXX CUDACXX=$toolchain/bin/nvcc JTBE_CUDA=ON
export LDFLAGS="-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL"
# scripts/notices.py copies the notice of each of these into the wheel, or fails.
export JTBE_NOTICES="nanobind robin-map xla-ffi cuda-runtime cccl gcc-runtime"
export JTBE_TOOLCHAIN=$toolchain
# CMake's folder is kept, since CI links its libjtbe_cpu.a for another Python.
"${build[@]}" --wheel --out-dir "$work/raw" -C build-dir="$work/cmake" "$sdist"

# conda's compiler writes its own folder into the search path of whatever it links.
wheel unpack -d "$work/raw/unpacked" "$work"/raw/*.whl
find "$work/raw/unpacked" -name '*.so' -exec patchelf --remove-rpath {} \;
wheel pack -d "$work/raw" "$work"/raw/unpacked/*
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat -w dist "$work"/raw/*.whl
