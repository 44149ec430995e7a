"""Hears of Paddle's backward passes and optimizer steps, for ``training.events``."""

from __future__ import annotations

import functools
import threading
from typing import Any

from ...training import events
from . import compat


class _PerThread(threading.local):
    phase = "forward"


local = _PerThread()


def backward(original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, loss, *args, **kwargs)
    return events.backward(run, [loss], [loss] if loss.size == 1 else [])


def step(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    # A step within a step; one that runs the forward pass itself; one that a scaler has vetoed.
    if local.phase == "optimizer" or args or kwargs or compat.auxiliary_of(optimizer)("found_inf"):
        return original(optimizer, *args, **kwargs)
    events.before_update(optimizer)
    try:
        local.phase = "optimizer"
        result = original(optimizer)
        events.after_update(optimizer)
    finally:
        local.phase = "forward"
    return result
