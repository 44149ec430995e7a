"""Checks that a wheel with its own libgomp shares torch's threads, whichever is loaded first.

Two pools spin on each other's cores. The count of threads decides; the times are for the reader.
"""

import contextlib
import ctypes
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

ORDERS = ["torch", "nanguard", "torch,nanguard", "nanguard,torch"]
Step = Callable[[], object]


def load_torch() -> Step:
    import torch

    tensor = torch.ones(1 << 21)
    return lambda: tensor.neg_()


def load_nanguard() -> Step:
    import nanguard

    array = np.ones(1 << 21, np.float32)
    nanguard.check(array)
    if "nanguard.libs/libgomp" not in Path("/proc/self/maps").read_text():
        sys.exit(f"{nanguard.__file__} is not from a repaired wheel")
    return lambda: nanguard.all_finite(array)


def without_system_libgomp() -> contextlib.AbstractContextManager[object]:
    """As in a slim container image."""
    load = ctypes.CDLL

    def refuse(name: str, *arguments: Any, **options: Any) -> ctypes.CDLL:
        if name == "libgomp.so.1" and "torch" not in sys.modules:
            raise OSError(f"{name}: no such file")
        return load(name, *arguments, **options)

    return mock.patch("ctypes.CDLL", refuse)


def count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


def measure(order: str, system: str) -> None:
    before, steps = count_threads(), {}
    for name in order.split(","):
        hidden = name == "nanguard" and system == "absent"
        with without_system_libgomp() if hidden else contextlib.nullcontext():
            steps[name] = {"torch": load_torch, "nanguard": load_nanguard}[name]()
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(200):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    started = count_threads() - before
    medians = [f"{name} {statistics.median(times[name]) * 1e6:,.0f} µs" for name in sorted(times)]
    print(f"{order:<15} system libgomp {system:<8} {started} new threads  {', '.join(medians)}")
    if started != 1:
        sys.exit("one pool of two would have started one thread")


def main() -> None:
    if sys.argv[1:]:
        return measure(*sys.argv[1:])
    runs = [(order, "as is") for order in ORDERS] + [(order, "absent") for order in ORDERS[2:]]
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    environment.pop("OMP_WAIT_POLICY", None)
    results = [subprocess.run([sys.executable, __file__, *run], env=environment) for run in runs]
    sys.exit(any(result.returncode for result in results))


if __name__ == "__main__":
    main()
