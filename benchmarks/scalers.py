"""Unscaling GPT-2's 124 million gradients, through each scaler's public ``unscale_``."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from harness import gpt2_shapes, print_table, take_turns, verdict

from nanguard.torch import GradScaler, MasterWeights


def run() -> None:
    wide, narrow, masters = (_parameters(t) for t in (torch.float32, torch.float16, torch.float32))
    plain = torch.optim.SGD(wide)
    by_hand = _unscaling(torch.amp.GradScaler, torch.optim.SGD(masters), 4.0)

    def cast_then_unscale() -> None:
        for master, parameter in zip(masters, narrow, strict=True):
            master.grad.copy_(parameter.grad)  # Into memory that it has, as ours does.
        by_hand()

    # On the shared gradients the two scales cancel, so that the values stay in range.
    contenders = {
        "ours": _unscaling(GradScaler, plain, 4.0),
        "torch's GradScaler": _unscaling(torch.amp.GradScaler, plain, 0.25),
        "master": _unscaling(GradScaler, MasterWeights(torch.optim.SGD(narrow)), 4.0),
        "a cast, then torch's": cast_then_unscale,
    }
    seconds = take_turns(contenders, rounds=15, budget=60)
    rows = []
    for title, ours, other, target in [
        ("float32", "ours", "torch's GradScaler", 1.1),
        ("float16 to float32 masters", "master", "a cast, then torch's", 2),
    ]:
        ratio = seconds[other] / seconds[ours]
        mine, theirs = (f"{1e3 * seconds[name]:.1f}" for name in (ours, other))
        rows.append(
            (title, mine, other, theirs, f"{ratio:.2f}", str(target), verdict(ratio >= target))
        )
    headers = "gradients", "ms", "against", "ms", "ratio", "target", ""
    print_table("A scaler's unscale of GPT-2's gradients", headers, rows)


def _parameters(dtype: Any) -> list[Any]:
    parameters = [torch.nn.Parameter(torch.zeros(shape, dtype=dtype)) for shape in gpt2_shapes()]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter, 1.5)
    return parameters


def _unscaling(kind: Any, optimizer: Any, scale: float) -> Callable[[], None]:
    scaler = kind("cpu", init_scale=scale)
    scaler.scale(torch.ones(()))

    def unscale() -> None:
        scaler.unscale_(optimizer)
        scaler.update()

    return unscale
