"""Puts the tracer's dispatch mode in, and takes it out where torch goes wrong under any mode."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ...base import patching
from ...base.patching import Undo
from ...base.private import require
from . import compat

_TORCH = os.path.join(os.path.dirname(torch.__file__), "")


def _run_backward_here(undo: Undo) -> None:
    """A device's own thread has none of the program's stack, and numbers its nodes afresh."""
    undo.add(torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled())
    torch.autograd.set_multithreading_enabled(False)


class _PerThread(threading.local):
    in_higher_order = False
    suspended: Any = None

    def __init__(self) -> None:
        self.run_backward_here = patching.Shared(_run_backward_here)


_local = _PerThread()


def push(undo: Undo, mode: compat.Mode, *, first: bool) -> None:
    """Not ``with mode``, which also sets flags that all threads share."""
    require(compat.DispatchMode, compat.push_mode, compat.pop_mode, compat.mode_stack)
    require(compat.running_node, compat.HigherOrderOperator, compat.dispatch_higher_order)
    compat.schema_of(torch.ops.aten.add.Tensor)  # It raises now, if it is going to.
    if first:
        _hooks(undo)
    _local.run_backward_here(undo)
    undo.add(_pop, mode)
    compat.push_mode(mode)


def _pop(mode: compat.Mode) -> None:
    """A trace and a replay, or a mode of the program's, need not end in order."""
    stack = compat.mode_stack()
    if mode in stack:
        above = stack[stack.index(mode) :]
        _exchange(above, above[1:])


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Without our modes. The program's own stay in force."""
    stack = compat.mode_stack()
    lowest = next((n for n, mode in enumerate(stack) if isinstance(mode, compat.Mode)), len(stack))
    above = stack[lowest:]
    others = [mode for mode in above if not isinstance(mode, compat.Mode)]
    earlier, _local.suspended = _local.suspended, _tracer()
    _exchange(above, others)
    try:
        yield
    finally:
        _local.suspended = earlier
        _exchange(others, above)


def _tracer() -> Any:
    """By the modes, which autograd hands on to a device's own thread as it does no Python state."""
    ours = (mode.tracer for mode in reversed(compat.mode_stack()) if isinstance(mode, compat.Mode))
    return next(ours, _local.suspended)


def wrapped(original: Any, around: Any) -> Any:
    """Under our mode, it calls ``around(tracer, original, *args)``."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (tracer := _tracer()) is None:
            return original(*args, **kwargs)
        return around(tracer, original, *args, **kwargs)

    return wrapper


def _exchange(old: list[Any], new: list[Any]) -> None:
    for _ in old:
        compat.pop_mode()
    for mode in new:
        compat.push_mode(mode)


@patching.Shared
def _hooks(undo: Undo) -> None:
    # A compiled function that is called under a dispatch mode would stay eager for good.
    compat.set_stance(undo, "force_eager")
    for owner, name, around in (
        (torch, "compile", _compile),
        (torch.export, "export", _export),
        (compat.HigherOrderOperator, "dispatch", _higher_order),
        (torch.Tensor, "as_subclass", _unseen),
    ):
        patching.replace(undo, owner, name, wrapped(getattr(owner, name), around))
    patching.replace(
        undo, torch.Tensor, "__new__", staticmethod(wrapped(torch.Tensor.__new__, _new))
    )


@patching.Shared
def _compiling(undo: Undo) -> None:
    compat.set_stance(undo, "default")


def _compile(_: Any, compile: Any, *args: Any, **kwargs: Any) -> Any:
    """cond, scan, flex_attention and their kind find what their functions close over by compiling.

    Run eagerly, they fail, or lose the gradients of those tensors without a word.
    """
    compiled = compile(*args, **kwargs)
    is_torchs = kwargs.get("fullgraph") and sys._getframe(2).f_code.co_filename.startswith(_TORCH)
    return functools.partial(_really_compiled, compiled) if is_torchs else compiled


def _export(_: Any, export: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _really_compiled(export, *args, **kwargs)


def _really_compiled(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with suspended(), Undo() as undo:
        _compiling(undo)
        return function(*args, **kwargs)


def _higher_order(
    tracer: Any, dispatch: Any, operator: Any, key: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Each counts as one op. It calls itself for each layer of torch, as autograd is one."""
    run = functools.partial(dispatch, operator, key)
    if _local.in_higher_order or torch.compiler.is_compiling():
        with suspended():
            return run(*args, **kwargs)
    _local.in_higher_order = True
    try:
        with suspended():
            return tracer.run_opaque(operator.name(), run, args, kwargs)
    finally:
        _local.in_higher_order = False


def _new(tracer: Any, new: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    if cls is torch.Tensor:
        return new(cls, *args, **kwargs)
    return _unseen(tracer, new, cls, *args, **kwargs)


def _unseen(_: Any, make: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A mode would make the result a plain Tensor, whose class could then not be changed."""
    with suspended():
        return make(*args, **kwargs)
