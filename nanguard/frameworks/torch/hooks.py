"""Hears of torch's backward passes, optimizer steps and loss scalers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import optimizer as optimizers

from ...base import patching, stack
from ...tracing.operands import Kinds
from ...tracing.training import is_bad
from . import compat
from .adapter import optimizer_parameters

if TYPE_CHECKING:
    from .tracer import TorchTracer

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


@patching.shared
def hooks(undo: contextlib.ExitStack) -> None:
    for handle in (
        optimizers.register_optimizer_step_pre_hook(_before_step),
        optimizers.register_optimizer_step_post_hook(_after_step),
        torch.nn.modules.module.register_module_buffer_registration_hook(_buffer_set),
    ):
        undo.callback(handle.remove)
    for owner, name, around in (
        (torch.autograd, "backward", _backward),
        (torch.optim.Optimizer, "zero_grad", _zero_grad),
        (torch.nn.Module, "zero_grad", _zero_grad),
        (torch.amp.GradScaler, "step", _scaler_step),
        (torch.Tensor, "numpy", _escape),
        (torch.Tensor, "tolist", _escape),
    ):
        patching.wrap(undo, owner, name, "torch", around)


def _tracer() -> Any:
    session = patching.current()
    return session and session.tracers.get("torch")


def _backward(tracer: TorchTracer, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    # Reentrant checkpointing calls this from within a backward pass.
    session = tracer.session
    if not session.is_on or compat.running_pass() != -1:
        return backward(tensors, *args, **kwargs)
    given = tensors if isinstance(tensors, (list, tuple)) else [tensors]
    losses = [each for each in given if isinstance(each, torch.Tensor)]
    with session.containing("backward"):
        tracer.training.before_backward(loss for loss in losses if loss.numel() == 1)
    seen = session.bad_outputs
    result = backward(tensors, *args, **kwargs)
    if session.bad_outputs != seen or session.gaps.events:
        with session.containing("backward"):
            tracer.training.after_backward(_leaves(losses))
    return result


def _leaves(losses: list[Any]) -> Iterator[Any]:
    waiting, seen = [loss.grad_fn for loss in losses], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _zero_grad(tracer: TorchTracer, zero_grad: Any, *args: Any, **kwargs: Any) -> Any:
    tracer.training.gradients_cleared()
    return zero_grad(*args, **kwargs)


def _scaler_step(
    tracer: TorchTracer, step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    take = functools.partial(step, scaler, optimizer, *args, **kwargs)
    if not scaler.is_enabled():
        return take()
    return tracer.training.scaler_step(take, optimizer, _named(tracer, optimizer), scaler.get_scale)


def _escape(tracer: TorchTracer, convert: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    result = convert(tensor, *args, **kwargs)
    with tracer.session.containing(convert.__name__):
        if tracer.session.is_on and is_bad(tensor) and (operand := tracer.operand(tensor)):
            tracer.session.blame.escape(operand, tracer.looking(convert.__name__))
    return result


def _buffer_set(module: Any, name: str, tensor: Any) -> None:
    """A buffer that is replaced, not written in place. A first value may well be a placeholder."""
    tracer = _tracer()
    if (
        tracer
        and tracer.session.is_on
        and compat.buffers_of(module).get(name) is not None
        and tensor is not None
    ):
        session = tracer.session
        with session.containing(f"the assignment to {name}"):
            what = f"stays in the buffer {name}"
            session.report(session.assess(tensor, name, what, kinds=Kinds.NAN))


def _is_inner_step(optimizer: Any) -> bool:
    """A subclass's or a wrapper's ``step`` may call another."""
    return sum(frame.f_code is _HOOKED_STEP for frame in stack.frames()) > 1


def _will_skip(optimizer: Any) -> bool:
    """A fused optimizer is given the scaler's verdict, and skips inside ``step()``."""
    return bool(getattr(optimizer, "found_inf", False))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    tracer = _tracer()
    if not tracer or not tracer.session.is_on or _is_inner_step(optimizer):
        return None

    def judge() -> None:
        with tracer.session.containing("the optimizer's step"):
            if not _will_skip(optimizer):
                tracer.training.before_step(_named(tracer, optimizer))

    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        judge()
        return None

    @functools.wraps(closure, updated=())
    def judged() -> Any:
        loss = stack.run_closure(closure)
        judge()
        return loss

    return (
        (args, {**kwargs, "closure": judged})
        if "closure" in kwargs
        else ((args[0], judged, *args[2:]), kwargs)
    )


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    tracer = _tracer()
    if not tracer or _is_inner_step(optimizer) or _will_skip(optimizer):
        return
    has_gaps = bool(tracer.session.gaps.events)  # A bad value may then have no mark.

    def written() -> Iterator[tuple[str, Any]]:
        for number, parameter in optimizer_parameters(optimizer):
            state = optimizer.state.get(parameter, {})
            for key, tensor in (("", parameter), *state.items()):
                if isinstance(tensor, torch.Tensor) and (has_gaps or tracer.is_marked(tensor)):
                    name = tracer.training.name_of(parameter, f"parameter {number}")
                    yield (f"{key} of {name}" if key else name), tensor

    with tracer.session.containing("the optimizer's step"):
        tracer.training.after_step(optimizer, written())


def _named(tracer: TorchTracer, optimizer: Any) -> Iterator[tuple[str, Any]]:
    """The gradients that are bad."""
    for number, parameter in optimizer_parameters(optimizer):
        if is_bad(parameter.grad):
            name = tracer.training.name_of(parameter, "")
            yield (
                (f"{name}.grad" if name else f"the gradient of parameter {number}"),
                parameter.grad,
            )
