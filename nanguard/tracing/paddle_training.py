"""Hears of Paddle's backward passes, optimizer steps and loss scalers."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import paddle

from ..frameworks.paddle.adapter import optimizer_parameters
from . import patches
from .training import is_bad

if TYPE_CHECKING:
    from .paddle import PaddleTracer


def install(undo: contextlib.ExitStack) -> None:
    patches.wrap(undo, paddle.Tensor, "backward", "paddle", _backward)
    patches.wrap(undo, paddle.optimizer.Optimizer, "clear_grad", "paddle", _clear)
    patches.wrap(undo, paddle.nn.Layer, "clear_gradients", "paddle", _clear)
    patches.wrap(undo, paddle.amp.GradScaler, "step", "paddle", _scaler_step)
    for cls in patches.family(paddle.optimizer.Optimizer):
        if "step" in vars(cls):
            patches.wrap(undo, cls, "step", "paddle", _step)


def _backward(tracer: PaddleTracer, backward: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    session, leaves = tracer.session, list(tracer.leaves.values())
    if not session.is_on:
        return backward(loss, *args, **kwargs)
    tracer.training.before_backward([loss] if loss.size == 1 else [])
    tracer.bad_before_backward, harm = session.bad_outputs, session.harm
    result = backward(loss, *args, **kwargs)
    if session.bad_outputs != tracer.bad_before_backward:
        tracer.training.after_backward(leaves)
    if session.harm is not harm:
        session.report(session.harm)
    return result


def _clear(tracer: PaddleTracer, clear: Any, *args: Any, **kwargs: Any) -> Any:
    tracer.training.gradients_cleared()
    return clear(*args, **kwargs)


def _scaler_step(tracer: PaddleTracer, step: Any, scaler: Any, optimizer: Any) -> Any:
    result = step(scaler, optimizer)
    if scaler.is_enable() and bool(scaler._cache_founf_inf):
        tracer.training.skipped(
            optimizer, _gradients(tracer, optimizer), is_hopeless=float(scaler._scale) < 1
        )
    return result


def _step(tracer: PaddleTracer, step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    # A step within a step; one that runs the forward pass itself; one that a scaler has vetoed.
    if tracer.phase == "optimizer" or args or kwargs or optimizer._get_auxiliary_var("found_inf"):
        return step(optimizer, *args, **kwargs)
    if tracer.session.is_on:
        tracer.training.before_step(_gradients(tracer, optimizer))
    tracer.phase = "optimizer"
    try:
        result = step(optimizer)
        named = [
            (tracer.training.name_of(p, n), p)
            for n, p in optimizer_parameters(optimizer)
            if is_bad(p)
        ]
        tracer.training.after_step(optimizer, [*named, *optimizer.state_dict().items()])
    finally:
        tracer.phase = "forward"
    return result


def _gradients(tracer: PaddleTracer, optimizer: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in optimizer_parameters(optimizer):
        if is_bad(parameter.grad):
            yield f"{tracer.training.name_of(parameter, name)}.grad", parameter.grad
