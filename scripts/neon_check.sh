#!/usr/bin/env bash
# Cross-compiles the extension for 64-bit Arm, and runs the backend tests on it in an Arm Python
# under qemu. Arguments replace the choice of tests. It needs micromamba, and Debian's qemu-user
# and gcc-aarch64-linux-gnu.
set -euo pipefail
cd "$(dirname "$0")/.."

python=${PYTHON:-python3}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

micromamba create --quiet --yes --prefix "$work/arm" --platform linux-aarch64 \
    --override-channels --channel conda-forge python=3.11
CC=aarch64-linux-gnu-gcc CFLAGS="-I$work/arm/include/python3.11" \
    LDSHARED="aarch64-linux-gnu-gcc -shared" _PYTHON_HOST_PLATFORM=linux-aarch64 \
    "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work" .
"$python" -m pip install --quiet --no-compile --target "$work/site" --python-version 3.11 \
    --platform linux_aarch64 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    --only-binary :all: "$work"/nanguard-*.whl pytest hypothesis

export PYTHONPATH=$work/site
arm=(qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1 "$work/arm/bin/python" -P)
"${arm[@]}" -m nanguard backends
(($#)) || set -- tests/backends/test_kernels.py tests/backends/test_guard_pages.py -k neon
"${arm[@]}" -m pytest -q -p no:cacheprovider "$@"
