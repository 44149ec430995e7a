"""Hears of Paddle's backward passes, optimizer steps and loss scalers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import paddle

from ...base import patching
from ...tracing.training import is_bad
from . import compat
from .adapter import optimizer_parameters

if TYPE_CHECKING:
    from .tracer import PaddleTracer


@patching.shared
def hooks(undo: contextlib.ExitStack) -> None:
    patching.wrap(undo, paddle.Tensor, "backward", "paddle", _backward)
    patching.wrap(undo, paddle.optimizer.Optimizer, "clear_grad", "paddle", _clear)
    patching.wrap(undo, paddle.nn.Layer, "clear_gradients", "paddle", _clear)
    patching.wrap(undo, paddle.amp.GradScaler, "step", "paddle", _scaler_step)
    for cls in patching.family(paddle.optimizer.Optimizer):
        if "step" in vars(cls):
            patching.wrap(undo, cls, "step", "paddle", _step)


def _backward(tracer: PaddleTracer, backward: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    session, leaves = tracer.session, list(tracer.leaves.values())
    if not session.is_on:
        return backward(loss, *args, **kwargs)
    with session.containing("backward"):
        tracer.training.before_backward([loss] if loss.size == 1 else [])
    tracer.bad_before_backward, harm = session.bad_outputs, session.harm
    result = backward(loss, *args, **kwargs)
    if session.bad_outputs != tracer.bad_before_backward or session.gaps.events:
        with session.containing("backward"):
            tracer.training.after_backward(leaves)
    if session.harm is not harm:
        session.report(session.harm)
    return result


def _clear(tracer: PaddleTracer, clear: Any, *args: Any, **kwargs: Any) -> Any:
    tracer.training.gradients_cleared()
    return clear(*args, **kwargs)


def _scaler_step(tracer: PaddleTracer, step: Any, scaler: Any, optimizer: Any) -> Any:
    if not scaler.is_enable():
        return step(scaler, optimizer)
    take, scale = (
        functools.partial(step, scaler, optimizer),
        functools.partial(compat.loss_scale, scaler),
    )
    return tracer.training.scaler_step(take, optimizer, _gradients(tracer, optimizer), scale)


def _step(tracer: PaddleTracer, step: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    # A step within a step; one that runs the forward pass itself; one that a scaler has vetoed.
    if tracer.phase == "optimizer" or args or kwargs or compat.auxiliary_of(optimizer)("found_inf"):
        return step(optimizer, *args, **kwargs)
    if tracer.session.is_on:
        with tracer.session.containing("the optimizer's step"):
            tracer.training.before_step(_gradients(tracer, optimizer))
    tracer.phase = "optimizer"
    try:
        result = step(optimizer)
        with tracer.session.containing("the optimizer's step"):
            tracer.training.after_step(optimizer, _written(tracer, optimizer))
    finally:
        tracer.phase = "forward"
    return result


def _written(tracer: PaddleTracer, optimizer: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in optimizer_parameters(optimizer):
        if is_bad(parameter):
            yield tracer.training.name_of(parameter, name), parameter
    yield from optimizer.state_dict().items()


def _gradients(tracer: PaddleTracer, optimizer: Any) -> Iterator[tuple[str, Any]]:
    for name, parameter in optimizer_parameters(optimizer):
        if is_bad(parameter.grad):
            yield f"{tracer.training.name_of(parameter, name)}.grad", parameter.grad
