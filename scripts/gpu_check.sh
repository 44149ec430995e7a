#!/usr/bin/env bash
# Tests and times nanguard on a machine with a GPU, offline. See "Testing on a GPU" in docs/gpu.md.
exec "${PYTHON:-python3}" "$(dirname "$0")/gpu_check.py" "$@"
