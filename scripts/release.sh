#!/usr/bin/env bash
# Builds the sdist and a manylinux wheel into dist/, and tries each in a clean environment of each
# Python named (by default python3.11 and python3.13). `tox -e release` supplies the tools.
set -euo pipefail
cd "$(dirname "$0")/.."

(($#)) || set -- python3.11 python3.13
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python -m build --outdir "$work/built" .
python -m auditwheel repair --strip --wheel-dir "$work/dist" "$work"/built/*.whl
mv "$work"/built/*.tar.gz "$work/dist"

for interpreter in "$@"; do
    for file in "$work"/dist/*; do
        printf '\n== %s\n' "${file##*/}"
        "$interpreter" -m venv --clear "$work/clean"
        "$work/clean/bin/python" -m pip install --quiet "$file"
        "$work/clean/bin/python" -I scripts/check_install.py
    done
done

printf '\n== Beside torch\n'
python -m pip install --quiet --no-deps --target "$work/site" "$work"/dist/*.whl
PYTHONPATH=$work/site python scripts/check_shared_pool.py

mkdir -p dist
cp -v "$work"/dist/* dist
