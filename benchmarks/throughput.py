"""256 MiB tensors, against the machine's limits and against peers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np
import torch
from harness import limits, print_table, take_turns, verdict

import nanguard as ng

_BYTES = 256 << 20
_DTYPES: dict[str, Any] = {
    "float32": np.float32,
    "float16": np.float16,
    "bfloat16": ml_dtypes.bfloat16,
}
_VARIANTS = [(0, 0), (1024, 0), (1024, 2048)]  # Of the bare loops: skew, and prefetch distance.
_ROUNDS = 21


class Target(NamedTuple):
    ours: str
    other: str
    float32: float
    narrow: float | None


_LIMIT_OF = {"all_finite": "bare read", "stats": "bare read", "unscale_": "bare update"}
_TARGETS = [
    Target("all_finite", "bare read", 0.95, 0.95),
    Target("all_finite", "np.isfinite(a).all()", 3, None),
    Target("all_finite", "jitted JAX", 5, None),
    Target("all_finite", "torch.isfinite(t).all()", 30, None),
    Target("stats", "bare read", 0.75, 0.5),
    Target("stats", "Paddle check_numerics", 20, 20),
    Target("unscale_", "bare update", 0.9, 0.6),
    Target("unscale_", "torch fused unscale", 1.2, 1.2),
]


def run() -> None:
    rows = []
    for name in _DTYPES:
        speed = _speeds(name)
        met_limit = {}
        for ours, other, *wanted in _TARGETS:
            target, ratio = wanted[name != "float32"], speed[ours] / speed[other]
            limit = _LIMIT_OF[ours]
            result = "" if target is None else verdict(ratio >= target)
            if other == limit:
                met_limit[ours] = result
            elif target and ratio < target and (room := speed[limit] / speed[other]) < target:
                result = f"{met_limit[ours]}: the limit is only {room:.2f}× ahead"
            speeds = f"{speed[ours]:.1f}", other, f"{speed[other]:.2f}"
            rows.append((name, ours, *speeds, f"{ratio:.2f}", f"{target or ''}", result))
    headers = "dtype", "call", "GiB/s", "against", "GiB/s", "ratio", "target", ""
    print_table("Throughput on 256 MiB", headers, rows)


def _speeds(name: str) -> dict[str, float]:
    paddle = import_paddle()
    values = np.random.default_rng(0).standard_normal(_BYTES // np.dtype(_DTYPES[name]).itemsize)
    # NumPy, torch, the limits and we all work on this one piece of memory.
    raw = np.empty(_BYTES + 64, np.uint8)
    raw = raw[-raw.ctypes.data % 64 :][:_BYTES]
    array = raw.view(_DTYPES[name])
    array[:] = values
    tensor = torch.from_numpy(raw).view(getattr(torch, name))
    for_jax, jitted = jax.numpy.asarray(array), jax.jit(lambda x: jax.numpy.isfinite(x).all())
    for_paddle = paddle.to_tensor(values.astype(np.float32)).astype(name)
    found, one, library = torch.zeros(1), torch.ones(1), limits()

    contenders: dict[str, Callable[[], object]] = {
        "np.isfinite(a).all()": lambda: np.isfinite(array).all(),
        "jitted JAX": lambda: bool(jitted(for_jax)),
        "Paddle check_numerics": lambda: paddle.amp.debugging.check_numerics(for_paddle, "", ""),
        "torch.isfinite(t).all()": lambda: bool(torch.isfinite(tensor).all()),
        "all_finite": lambda: ng.all_finite(tensor),
        "stats": lambda: ng.stats(tensor),
    }
    memory = raw.ctypes.data, _BYTES
    for variant in _VARIANTS:
        contenders[f"bare read {variant}"] = functools.partial(library.bare_read, *memory, *variant)
    # The values go down and up again, so that they stay in range. Neither scale is 1, for which
    # torch skips the multiplication.
    contenders["unscale_"] = lambda: ng.unscale_(tensor, 2.0)
    contenders["torch fused unscale"] = lambda: torch._amp_foreach_non_finite_check_and_unscale_(
        [tensor], found, 2 * one
    )
    for variant in _VARIANTS:
        contenders[f"bare update {variant}"] = functools.partial(
            library.bare_update, *memory, *variant, 0
        )

    seconds = take_turns(contenders, _ROUNDS, budget=20)
    if not ng.all_finite(tensor):
        raise RuntimeError("the values overflowed, so all_finite was timed on an early exit")
    for limit in ("bare read", "bare update"):
        seconds[limit] = min(seconds[f"{limit} {variant}"] for variant in _VARIANTS)
    return {contender: _BYTES / 2**30 / time for contender, time in seconds.items()}


def import_paddle() -> Any:
    """Without the OMP_NUM_THREADS=1 that it leaves for the processes started later."""
    before = dict(os.environ)
    import paddle

    os.environ.clear()
    os.environ.update(before)
    return paddle
