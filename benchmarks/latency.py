"""The cost of one call on 256 elements."""

from __future__ import annotations

import statistics
import subprocess
import sys

import numpy as np
import torch
from harness import print_table, take_turns, verdict

import nanguard as ng

_START_UP = """
import numpy, time
start = time.perf_counter()
import nanguard
imported = time.perf_counter()
nanguard.all_finite(numpy.ones(3))
print(imported - start, time.perf_counter() - imported)
"""


def run() -> None:
    array = np.random.default_rng(0).standard_normal(256, np.float32)
    tensor = torch.from_numpy(array)
    cases = [
        ("NumPy", lambda: ng.all_finite(array), lambda: bool(np.isfinite(array).all()), 0.5),
        ("torch", lambda: ng.all_finite(tensor), lambda: bool(torch.isfinite(tensor).all()), 0.25),
    ]
    rows = []
    for name, ours, idiom, target in cases:
        seconds = take_turns({"ours": ours, "idiom": idiom}, rounds=31, calls=2000)
        share = seconds["ours"] / seconds["idiom"]
        times = (f"{1e6 * time:.2f}" for time in seconds.values())
        rows.append((name, *times, f"{share:.2f}", f"≤ {target}", verdict(share <= target)))
    headers = "tensor", "all_finite, µs", "isfinite().all(), µs", "ratio", "target", ""
    print_table("One call on 256 float32 elements", headers, rows)
    _start_up()


def _start_up() -> None:
    runs = [subprocess.check_output([sys.executable, "-c", _START_UP]).split() for _ in range(9)]
    imported, first = (
        1e3 * statistics.median(map(float, each)) for each in zip(*runs, strict=True)
    )
    rows = [
        ("import nanguard", f"{imported:.1f}", "< 50", verdict(imported < 50)),
        (
            "the first all_finite, which loads the core",
            f"{first:.1f}",
            "≤ 40",
            verdict(first <= 40),
        ),
    ]
    print_table("Starting, after NumPy's own import", ("what", "ms", "target", ""), rows)
