"""Timing in turns, and tables of ratios."""

from __future__ import annotations

import ctypes
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Contenders = Mapping[str, Callable[[], object]]


def take_turns(
    contenders: Contenders, rounds: int, calls: int = 1, budget: float = 4.0
) -> dict[str, float]:
    """Median seconds per call. Each runs once a round, so that drift touches all alike.

    One that has used ``budget`` seconds, in three rounds or more, sits out the rest.
    """
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        call()
    for _ in range(rounds):
        for name, call in contenders.items():
            if len(samples[name]) >= 3 and sum(samples[name]) > budget:
                continue
            start = time.perf_counter()
            for _ in range(calls):
                call()
            samples[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) / calls for name, times in samples.items()}


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def print_table(title: str, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """As Markdown."""
    widths = [max(map(len, column)) for column in zip(headers, *rows, strict=True)]
    print(f"{title}\n")
    for row in (headers, ["-" * width for width in widths], *rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def limits() -> ctypes.CDLL:
    """The bare read and update, compiled for this very machine."""
    source = Path(__file__).with_name("limits.c")
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "limits.so")
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, str(source), "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.bare_read.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 3]
    library.bare_update.argtypes = [*library.bare_read.argtypes, ctypes.c_uint64]
    return library


def gpt2_shapes() -> list[tuple[int, ...]]:
    """Of the 148 parameters of the smallest GPT-2."""
    width = 768
    norm: list[tuple[int, ...]] = [(width,), (width,)]
    sizes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    block = [*norm, *norm, *sizes, *((outputs,) for _, outputs in sizes)]
    return [(50257, width), (1024, width), *block * 12, *norm]
