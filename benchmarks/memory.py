"""The growth of peak resident memory during a call on a 256 MiB tensor. Linux only."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from harness import print_table, verdict

import nanguard as ng


def run() -> None:
    base = np.ones((8192, 8192), np.float32)
    layouts = {
        "dense": base,
        "transposed": base.T,
        "every other column, reversed": base[::-1, ::2],
        "big-endian": base.astype(">f4"),
        "complex": base.view(np.complex64),
        "masked": np.ma.MaskedArray(base, np.eye(8192, dtype=bool)),
    }
    calls: list[Callable[[Any], object]] = [ng.all_finite, ng.stats, lambda x: ng.unscale_(x, 2.0)]
    rows = []
    for name, tensor in layouts.items():
        extra = [_growth(call, tensor) for call in calls]
        rows.append((name, *(f"{mib:.1f}" for mib in extra), "< 32", verdict(max(extra) < 32)))
    print_table(
        "Extra memory, MiB", ("layout", "all_finite", "stats", "unscale_", "target", ""), rows
    )


def _growth(call: Callable[[Any], object], tensor: Any) -> float:
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present.
    before = _peak()
    call(tensor)
    return (_peak() - before) / 1024


def _peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
