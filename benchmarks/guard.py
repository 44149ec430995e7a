"""The guard's own time in a training step.

A step's time varies by more than the guard takes, so the two are not told apart by subtraction of
whole steps. Within each guarded step, the time spent in the step's own four parts is taken off.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from harness import print_table, verdict
from training import MID_SIZED, TINY, Run, Size

import nanguard as ng
from nanguard.guard import snapshots
from nanguard.training.model_state import ModelState


class _Clock:
    def __init__(self) -> None:
        self.spent = 0.0

    def timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.spent += time.perf_counter() - start

        return wrapper


def _shares(size: Size, rounds: int) -> tuple[float, float, float]:
    """The seconds of a step's own work, and the guard's and a loop's time as shares of that."""
    run, clock, backward = Run(size), _Clock(), torch.autograd.backward
    model, optimizer = run.model, run.optimizer
    optimizer.step, optimizer.zero_grad = map(clock.timed, (optimizer.step, optimizer.zero_grad))
    forward = clock.timed(model)

    def step(tokens: Any, check: Callable[..., Any] = lambda *_: None) -> None:
        optimizer.zero_grad()
        loss = forward(tokens, labels=tokens).loss
        loss.backward()
        check([loss, *(parameter.grad for parameter in model.parameters())])
        optimizer.step()
        check(model.parameters())
        clock.timed(kept.append)(loss)  # Freeing the graph is the step's own work.

    def by_hand(tensors: Any) -> None:
        assert all(torch.isfinite(tensor).all() for tensor in tensors)

    kept: list[Any] = []
    guarded = ng.Guard(model, optimizer)(step)
    calls: list[Any] = [step, guarded, functools.partial(step, check=by_hand)]
    own: list[float] = []
    extra: list[list[float]] = [[], [], []]
    torch.autograd.backward = clock.timed(backward)
    try:
        for _ in range(rounds):
            for call, samples in zip(calls, extra, strict=True):
                kept.clear()
                clock.spent, start = 0.0, time.perf_counter()
                call(run.tokens)
                samples.append(time.perf_counter() - start - clock.spent)
                own.append(clock.spent)
    finally:
        torch.autograd.backward = backward
    whole = statistics.median(own)
    plain, guard, loop = map(statistics.median, extra)
    return whole, (guard - plain) / whole, (loop - plain) / whole


def _snapshot_share(size: Size, whole: float) -> float:
    """Of a snapshot at its most frequent. It is too rare to show in a median of steps."""
    run = Run(size)
    run.model(run.tokens, labels=run.tokens).loss.backward()
    run.optimizer.step()
    kept, seconds = snapshots.Snapshots(ModelState(run.model, run.optimizer)), []
    kept.reserve()
    for number in range(7):
        start = time.perf_counter()
        kept.take(number, number, None)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds) / snapshots.SOONEST / whole


def run() -> None:
    rows = []
    for size, rounds, target, most in (TINY, 150, 0.03, None), (MID_SIZED, 9, 0.006, 0.02):
        whole, guard, loop = _shares(size, rounds)
        figures = f"{1e3 * whole:.1f}", f"{guard:.2%}", f"{loop:.1%}", f"≤ {target:.1%}"
        both = guard + _snapshot_share(size, whole)
        with_snapshots = (
            f"{both:.2%}",
            *((f"≤ {most:.0%}", verdict(both <= most)) if most else ("", "")),
        )
        rows.append([str(size), *figures, verdict(guard <= target), *with_snapshots])
    headers = ["model", "step, ms", "guard", "isfinite loop", "target", ""]
    headers += "with snapshots", "target", ""
    print_table("A guard's own time in a GPT-2 training step", headers, rows)
