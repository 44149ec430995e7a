"""A training step under ``trace``, against the plain step, anomaly mode and an empty mode.

An empty dispatch mode is what torch itself charges for showing every op to Python.
Then two programs with many nested loops in JAX, against their plain runs.
"""

from __future__ import annotations

import statistics
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from harness import print_table, take_turns, verdict
from torch.utils._python_dispatch import TorchDispatchMode
from training import MID_SIZED, TINY, Run, Size

import nanguard as ng


class _EmptyMode(TorchDispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def run() -> None:
    rows = [_row(TINY, None, 1.4), _row(MID_SIZED, 1.25, 1.08)]
    headers = (
        *("model", "plain, ms", "trace / plain", "detect_anomaly / plain", "target", ""),
        *("trace / empty mode", "target", ""),
    )
    print_table("A GPT-2 training step under trace", headers, rows)
    run_solvers()


def run_solvers() -> None:
    headers = "program", "plain, CPU s", "trace / plain", "target", ""
    rows = [_solver_row(name) for name in ("faulty", "healthy")]
    print_table("A diffrax solve under explain", headers, rows)


def _solver_row(name: str) -> tuple[str, ...]:
    """Each run has a fresh process, since compiling is most of the time and JAX caches it."""
    command = [sys.executable, str(Path(__file__).with_name("solvers.py")), name]
    turns = [
        [float(subprocess.check_output([*command, way])) for way in ("plain", "traced")]
        for _ in range(3)
    ]
    plain, traced = map(statistics.median, zip(*turns, strict=True))
    return name, f"{plain:.2f}", f"{traced / plain:.2f}", "≤ 5", verdict(traced <= 5 * plain)


def _row(size: Size, most: float | None, most_over_empty: float) -> tuple[str, ...]:
    training = Run(size)

    # Entering and leaving are timed too, once for every step.
    def traced() -> None:
        with ng.trace(training.model):
            training.step()

    def with_anomaly_mode() -> None:
        with warnings.catch_warnings(action="ignore"), torch.autograd.detect_anomaly():
            training.step()

    def with_empty_mode() -> None:
        with _EmptyMode():
            training.step()

    contenders = {
        "plain": training.step,
        "empty": with_empty_mode,
        "trace": traced,
        "anomaly": with_anomaly_mode,
    }
    seconds = take_turns(contenders, rounds=15, budget=40)
    ours, theirs = (seconds[name] / seconds["plain"] for name in ("trace", "anomaly"))
    target = "below detect_anomaly" + (f", and ≤ {most}" if most else "")
    met = verdict(ours < theirs and ours <= (most or ours))
    over_empty = seconds["trace"] / seconds["empty"]
    return (
        *(str(size), f"{1e3 * seconds['plain']:.1f}", f"{ours:.2f}", f"{theirs:.2f}", target, met),
        *(f"{over_empty:.2f}", f"≤ {most_over_empty}", verdict(over_empty <= most_over_empty)),
    )
