"""Hears of torch's backward passes and optimizer steps, for ``training.events``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as optimizers

from ...base import listeners, patching, stack
from ...base.failures import optional
from ...base.patching import Undo
from ...base.private import Missing, always
from ...training import events
from . import compat, sizes
from .operators import unseen

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def backward(original: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(original, tensors, *args, **kwargs)
    if compat.running_pass() != -1:  # Reentrant checkpointing has passes of its own.
        return run()
    roots, losses = [], []
    for each in tensors if isinstance(tensors, (list, tuple)) else [tensors]:
        if isinstance(each, torch.Tensor):
            roots.append(each)
            if each.numel() == 1:
                losses.append(each)
    return events.backward(run, roots, losses)


def clip(
    original: Any, parameters: Any, max_norm: Any, total_norm: Any, *args: Any, **kwargs: Any
) -> Any:
    def factor() -> Any:
        with unseen():
            ratio = sizes.local(total_norm).float() / float(max_norm)
            return max(ratio.item(), 1.0) if ratio.is_cpu else ratio.clamp(min=1.0)

    with optional("the history has the sizes of these gradients after clipping"):
        events.clipped(factor)
    return original(parameters, max_norm, total_norm, *args, **kwargs)


def updates(undo: Undo) -> None:
    undo.register(optimizers.register_optimizer_step_pre_hook, _before_step)
    undo.register(optimizers.register_optimizer_step_post_hook, _after_step)


def made(original: Any, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    events.optimizer_made(optimizer)


def first_steps(undo: Undo) -> None:
    """torch runs this hook first, and looks for the optimizer's own only afterwards."""

    def before(optimizer: Any, *_: Any) -> None:
        if not events.is_gated(optimizer):
            events.work_begins(optimizer)

    on_step(undo, optimizers.register_optimizer_step_pre_hook, "first step", before)


def modules(undo: Undo) -> None:
    """Not by hooks, which are copied with a model and turn off a Transformer's fast path."""
    if not isinstance(compat.call_module, Missing):
        original = getattr(torch.nn.Module, compat.CALL_MODULE)
        patching.replace(undo, torch.nn.Module, compat.CALL_MODULE, _hearing(original))


@functools.lru_cache(maxsize=8)
def _hearing(original: Any) -> Any:
    """Where the compiler inlines a module, this leaves nothing in its graph."""
    local, is_compiling = events.local, torch.compiler.is_dynamo_compiling

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or local.in_module or not (endings := _called(self, args, kwargs)):
            return original(self, *args, **kwargs)
        output = None
        try:
            local.in_module = True
            output = original(self, *args, **kwargs)
            return output
        finally:
            local.in_module = False
            _returned(endings, output)

    # As a frame of its own it would be compiled once for each module, with all that it calls.
    compat.never_compile(call.__code__)
    return functools.update_wrapper(call, original)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _called(module: Any, args: Any, kwargs: Any) -> Any:
    """A checkpointed module runs again in the backward pass."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or compat.running_pass() != -1:
        return None
    return events.module_called(module, args, kwargs)


_returned = torch.compiler.disable(events.module_returned)


def on_step(undo: Undo, register: Callable[[Any], Any], key: str, hook: Any) -> None:
    StepHooks(key, (register, hook))(undo)


class StepHooks:
    """Under one key each time, or a compiled ``optimizer.step`` would be compiled again."""

    def __init__(self, key: str, *hooks: tuple[Callable[[Any], Any], Any]) -> None:
        """Each comes after the function that registers it, and has a table of its own."""
        self._key = f"nanguard: {key}"
        self._hooks = [(register, functools.partial(_uncompiled, hook)) for register, hook in hooks]
        self._tables: list[Callable[[], Any]] = [always(None)] * len(hooks)
        """Weak references, from the handles that torch gave."""

    def __call__(self, undo: Undo) -> None:
        for number, (register, hook) in enumerate(self._hooks):
            if (table := self._tables[number]()) is None:
                with register(always(None)) as handle:
                    self._tables[number] = handle.hooks_dict_ref
                    table = handle.hooks_dict_ref()
            undo.add(table.pop, self._key, None)
            table[self._key] = hook


_uncompiled = torch.compiler.disable(lambda hook, *args: hook(*args))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> Any:
    if not listeners.current() or _is_inner_step() or _will_skip(optimizer):
        return None
    closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
    if not callable(closure):
        events.before_update(optimizer)
        return None

    @functools.wraps(closure, updated=())
    def heard() -> Any:
        loss = stack.run_closure(closure)
        events.before_update(optimizer)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": heard}
    return (args[0], heard, *args[2:]), kwargs


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if listeners.current() and not (_is_inner_step() or _will_skip(optimizer)):
        events.after_update(optimizer)


def _is_inner_step() -> bool:
    """A subclass's or a wrapper's ``step`` may call another. A replay's steps are its own."""
    steps = 0
    for frame in stack.frames():
        if frame.f_code is stack.run_closure.__code__:
            break
        steps += frame.f_code is _HOOKED_STEP
    return steps > 1


def _will_skip(optimizer: Any) -> bool:
    """A fused optimizer is given the scaler's verdict, and skips inside ``step()``."""
    return bool(getattr(optimizer, "found_inf", False))
