"""On a GPU: 1 GiB against a device-to-device copy and against torch, and a guarded step."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from harness import gpt2_shapes, print_table, take_turns, verdict
from training import GPT2_SMALL, Run

import nanguard as ng

_BYTES = 1 << 30
_OF_A_COPY = 0.9
_STEPS_IN_A_ROW = 5
_GUARDS: dict[str, tuple[dict[str, Any], float]] = {
    "Guard": ({}, 0.02),
    "Guard(sync=False)": ({"sync": False}, 0.01),
}


def run() -> None:
    warnings.filterwarnings("error", "nanguard")  # A host copy must not be timed as a kernel.
    rows = [row for dtype in ("float32", "float16", "bfloat16") for row in _one_tensor(dtype)]
    headers = "dtype", "call", "ms", "against", "ms", "ratio", "target", ""
    print_table(f"On {torch.cuda.get_device_name()}", headers, [*rows, _gradients()])
    headers_of_steps = "guard", "step, ms", "unguarded, ms", "cost", "target", ""
    title = f"A GPT-2 step in bfloat16 autocast, with fused AdamW: {GPT2_SMALL}"
    print_table(title, headers_of_steps, _guards())


def _timed(calls: dict[str, Callable[[], object]], rounds: int = 41) -> dict[str, float]:
    def finished(call: Callable[[], object]) -> Callable[[], object]:
        return lambda: (call(), torch.cuda.synchronize())

    return take_turns({name: finished(call) for name, call in calls.items()}, rounds, budget=15)


def _row(
    dtype: str, seconds: dict[str, float], ours: str, other: str, target: float, share: float = 1
) -> tuple[str, ...]:
    ratio = share * seconds[other] / seconds[ours]
    mine, theirs = (f"{1e3 * seconds[name]:.3f}" for name in (ours, other))
    return dtype, ours, mine, other, theirs, f"{ratio:.2f}", str(target), verdict(ratio >= target)


def _one_tensor(name: str) -> list[tuple[str, ...]]:
    dtype = getattr(torch, name)
    tensor = torch.randn(_BYTES // dtype.itemsize, dtype=dtype, device="cuda")
    other = torch.empty_like(tensor)
    seconds = _timed(
        {
            "copy": lambda: other.copy_(tensor),
            "all_finite": lambda: ng.all_finite(tensor),
            "stats": lambda: ng.stats(tensor),
            "unscale_": lambda: ng.unscale_(other, 2.0),
            "torch.isfinite(t).all()": lambda: bool(torch.isfinite(tensor).all()),
        }
    )
    # Ratios to the copy are of bandwidth. It moves each byte twice, and a check moves it once.
    return [
        _row(name, seconds, "all_finite", "copy", _OF_A_COPY, share=0.5),
        _row(name, seconds, "stats", "copy", _OF_A_COPY, share=0.5),
        _row(name, seconds, "unscale_", "copy", _OF_A_COPY),
        _row(name, seconds, "all_finite", "torch.isfinite(t).all()", 4),
    ]


def _gradients() -> tuple[str, ...]:
    gradients: Any = [torch.randn(shape, device="cuda") for shape in gpt2_shapes()]
    found, two = torch.zeros(1, device="cuda"), torch.full((1,), 2.0, device="cuda")
    fused = torch._amp_foreach_non_finite_check_and_unscale_
    ours, theirs = "unscale_, GPT-2's gradients", "torch fused unscale"
    seconds = _timed(
        {ours: lambda: ng.unscale_(gradients, 2.0), theirs: lambda: fused(gradients, found, two)}
    )
    return _row("float32", seconds, ours, theirs, 1)


def _guards() -> list[tuple[str, ...]]:
    """Several steps in a row, since a wait after each would hide what a guard's own waits cost."""
    calls = {"unguarded": _steps(None), **{name: _steps(own) for name, (own, _) in _GUARDS.items()}}
    seconds = _timed(calls, rounds=21)
    rows: list[tuple[str, ...]] = []
    for name, (_, target) in _GUARDS.items():
        cost = seconds[name] / seconds["unguarded"] - 1
        times = (f"{1e3 * seconds[each] / _STEPS_IN_A_ROW:.2f}" for each in (name, "unguarded"))
        rows.append((name, *times, f"{cost:.2%}", f"≤ {target:.0%}", verdict(cost <= target)))
    return rows


def _steps(options: dict[str, Any] | None) -> Callable[[], object]:
    own = Run(GPT2_SMALL, "cuda", fused=True)

    def step(tokens: Any) -> Any:
        own.optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = own.model(tokens, labels=tokens).loss
        loss.backward()
        own.optimizer.step()
        return loss

    call = step if options is None else ng.Guard(own.model, own.optimizer, **options)(step)

    def steps() -> None:
        for _ in range(_STEPS_IN_A_ROW):
            call(own.tokens)

    return steps
