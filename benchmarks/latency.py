"""The cost of one call on 256 elements."""

from __future__ import annotations

import numpy as np
import torch
from harness import print_table, take_turns, verdict

import nanguard as ng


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
