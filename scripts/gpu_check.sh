#!/usr/bin/env bash
# Tests and times the CUDA backend on a machine with a GPU. It downloads nothing, so the machine
# needs CuPy, torch, JAX, Cython, setuptools, pytest, Hypothesis, ml_dtypes, Rich and a C compiler.
# Every step runs even if an earlier one fails. Their limits add up to under eight minutes.
set -uo pipefail
cd "$(dirname "$0")/.." || exit 2

python=${PYTHON:-python3}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" -m pip install --quiet --no-index --no-deps --no-build-isolation --target "$site" . || exit 2

export PYTHONPATH=$site PYTHONSAFEPATH=1 PYTHONUNBUFFERED=1 REQUIRE_GPU=1
export JAX_PLATFORMS=cuda XLA_PYTHON_CLIENT_PREALLOCATE=false
pytest=("$python" -m pytest -q -p no:cacheprovider --tb=short tests/gpu)
failed=()

step() {
    local name=$1 seconds=$2
    shift 2
    printf '\n== %s\n' "$name"
    timeout "$seconds" "$@" || failed+=("$name")
}

step backends 20 "$python" -m nanguard backends
step tests 210 "${pytest[@]}"
# With CuPy's arrays alone: the frameworks' own kernels would take most of the time.
sanitize=(compute-sanitizer --error-exitcode 1 --kernel-name 'regex=^(find|stats|unscale|master)_')
step memcheck 70 "${sanitize[@]}" --tool memcheck "${pytest[@]}" -k 'cupy and (views or first_and_last)'
step racecheck 60 "${sanitize[@]}" --tool racecheck "${pytest[@]}" -k 'cupy and mixtures'
step benchmark 70 env -u PYTHONSAFEPATH "$python" benchmarks/run.py gpu

if ((${#failed[@]})); then
    printf '\nFailed: %s\n' "${failed[*]}"
    exit 1
fi
printf '\nEvery step passed.\n'
