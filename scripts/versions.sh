#!/usr/bin/env bash
# Runs the tests of the tracer, the guard and the scalers on other versions of the frameworks.
#
#     scripts/versions.sh [SET ...] [-- PYTEST_ARGUMENT ...]
#
# It needs micromamba and a C compiler. Each environment is made anew, and removed afterwards.
set -euo pipefail
cd "$(dirname "$0")/.."

# For each set: what comes from conda-forge, and what pip is held to.
declare -A from_conda=(
    [oldest]="python=3.11 pytorch=2.6.*=cpu*"
    [newest]="python=3.13 pytorch=*=cpu*"
    # conda-forge has no torch 2.11, so this set takes PyPI's build, of several gigabytes.
    [middle]="python=3.12"
)
declare -A from_pip=(
    [oldest]="jax==0.10.0 jaxlib==0.10.0 transformers==4.57.*"
    [newest]=""
    [middle]="torch==2.11.* jax==0.11.2"
)
tests=(tests/base tests/compat tests/gpu tests/guard tests/auditing tests/scaling tests/tracing tests/training
    tests/backends/test_torch_memory.py tests/frameworks/test_conformance.py
    tests/frameworks/{jax,numpy,paddle}/test_{adapter,tracer}.py
    tests/frameworks/torch/test_{adapter,distributed,grad_scaler,master_weights,tracer}.py)

sets=()
while (($#)) && [[ $1 != -- ]]; do
    [[ -v from_conda[$1] ]] || { echo "There is no set '$1'; choose from: oldest newest middle" >&2; exit 2; }
    sets+=("$1")
    shift
done
(($#)) && shift
((${#sets[@]})) || sets=(oldest newest middle)
command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH." >&2; exit 2; }

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

check() {
    local prefix=$work/$1 conda pip
    local python=$prefix/bin/python
    read -ra conda <<<"${from_conda[$1]}"
    read -ra pip <<<"${from_pip[$1]}"
    shift
    micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge \
        "${conda[@]}" 'pip>=25.1' || return
    # The wheel is for every Python from 3.11 on, so the first set builds it for all.
    [[ -d $work/wheel ]] || "$python" -m pip wheel --quiet --no-deps --wheel-dir "$work/wheel" . || return
    "$python" -m pip install --quiet --root-user-action ignore uv || return
    "$python" -m uv pip install --quiet --python "$python" --group training \
        "$work"/wheel/*.whl "${pip[@]}" || return
    "$python" --version
    "$python" -m pip list --format freeze | grep -E '^(torch|jax|transformers|lightning)==' | xargs
    # -I keeps the checkout off the path. Idle OpenMP threads would spin on the other worker's core.
    OMP_WAIT_POLICY=passive "$python" -I -m pytest --quiet -p no:cacheprovider \
        --numprocesses 2 --dist loadfile "${tests[@]}" "$@"
}

failed=()
for name in "${sets[@]}"; do
    printf '\n== %s\n' "$name"
    check "$name" "$@" || failed+=("$name")
    rm -rf "${work:?}/$name"
done
if ((${#failed[@]})); then
    printf '\nFailed: %s\n' "${failed[*]}"
    exit 1
fi
printf '\nEvery set passed: %s\n' "${sets[*]}"
