"""The one source of each framework's training events. ``base.listeners`` says what they are.

A framework's own hooks call the functions here, and so does a ``Gate`` on a guarded optimizer.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..base import listeners, patching, stack
from ..base.listeners import Listener
from ..base.patching import Undo
from .adapter import TrainingAdapter


class _PerThread(threading.local):
    updates = 0
    in_scaler = False
    """A derived scaler calls its base's methods, which are not heard again."""


_local = _PerThread()
_gates: weakref.WeakValueDictionary[int, Gate] = weakref.WeakValueDictionary()


class Source:
    """Each set of hooks is in place while any listener needs it, and only once."""

    def __init__(self, adapter: TrainingAdapter) -> None:
        self._adapter = adapter
        self._of_scalers = {"scale": _scale, **dict.fromkeys(adapter.steps, _scaler_step)}
        self.hear_passes = patching.Shared(self._hook_passes)
        self._hear_updates = patching.Shared(adapter.hook_updates)
        self._hear_clears = patching.Shared(self._hook_clears)

    def hear_all(self, undo: Undo) -> None:
        self.hear_passes(undo)
        self._hear_updates(undo)
        self._hear_clears(undo)

    def hear_clears(self, undo: Undo, optimizers: Sequence[Any]) -> None:
        """These optimizers are heard even if their class has a method of its own."""
        self._hear_clears(undo)
        for optimizer in optimizers:
            own = getattr(optimizer, name := self._adapter.optimizer_clears)
            patching.replace(undo, optimizer, name, functools.partial(_clear_of, optimizer, own))

    def gate(self, optimizer: Any) -> Gate:
        return _gates.setdefault(id(optimizer), Gate(self._adapter, optimizer))

    def _hook_passes(self, undo: Undo) -> None:
        adapter = self._adapter
        adapter.hook_backward(undo)
        for cls in patching.family(adapter.scaler):
            for name in vars(cls).keys() & self._of_scalers:
                hook(undo, adapter, cls, name, self._of_scalers[name], adapter)

    def _hook_clears(self, undo: Undo) -> None:
        adapter = self._adapter
        hook(undo, adapter, adapter.optimizer, adapter.optimizer_clears, _clear)
        hook(undo, adapter, adapter.model, adapter.model_clears, _clear)


source: Callable[[TrainingAdapter], Source] = functools.cache(Source)


def hook(
    undo: Undo, adapter: TrainingAdapter, owner: Any, name: str, around: Any, *first: Any
) -> None:
    """Has ``around(*first, original, *args)`` called in place of a class's or module's function."""
    patching.replace(undo, owner, name, _wrapper(adapter, getattr(owner, name), around, *first))


@functools.lru_cache(maxsize=256)
def _wrapper(adapter: TrainingAdapter, original: Any, around: Any, *first: Any) -> Any:
    """The same one at each step, or a compiled step would be compiled again."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(*first, original, *args, **kwargs)

    return adapter.uncompiled(wrapper)


def mute_in_replays(undo: Undo, adapter: TrainingAdapter, cls: type, name: str) -> None:
    """Keeps a method of a class, and of those derived from it, from running in a replay."""
    for each in patching.definers(cls, name):
        hook(undo, adapter, each, name, _unless_replaying)


def _unless_replaying(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return None if listeners.is_replaying() else function(*args, **kwargs)


def backward(run: Callable[[], Any], roots: Sequence[Any], losses: Sequence[Any]) -> Any:
    heard = listeners.current()
    for listener in heard:
        listener.before_backward(losses)
    result = run()
    for listener in heard:
        listener.after_backward(roots)
    return result


def clipped(factor: Callable[[], Any]) -> None:
    for listener in listeners.current():
        listener.clipped(factor())


def before_update(optimizer: Any) -> None:
    for listener in listeners.current():
        listener.before_update(optimizer)


def after_update(optimizer: Any) -> None:
    _local.updates += 1
    for listener in listeners.current():
        listener.after_update(optimizer)


def _clear(clear: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _clear_of(owner, clear, owner, *args, **kwargs)


def _clear_of(owner: Any, clear: Any, /, *args: Any, **kwargs: Any) -> Any:
    for listener in listeners.current():
        listener.cleared(owner)
    return clear(*args, **kwargs)


def _scale(adapter: TrainingAdapter, scale: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _local.in_scaler or not adapter.scaler_adapter(scaler).is_on():
        return scale(scaler, *args, **kwargs)
    for listener in listeners.current():
        listener.scaled(scaler, [*args, *kwargs.values()])
    try:
        _local.in_scaler = True
        return scale(scaler, *args, **kwargs)
    finally:
        _local.in_scaler = False


def _scaler_step(
    adapter: TrainingAdapter, step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    if _local.in_scaler or not adapter.scaler_adapter(scaler).is_on():
        return step(scaler, optimizer, *args, **kwargs)
    asked, updates, is_taken = _request(optimizer, has_closure=False), _local.updates, False
    if not _allow(asked, optimizer, scaler):
        return None
    try:
        _local.in_scaler = True
        _enter_step(asked)
        result = step(scaler, optimizer, *args, **kwargs)
        is_taken = True
    finally:
        _local.in_scaler = False
        _leave_step(asked, optimizer, is_taken)
    if _local.updates == updates and step.__name__ == adapter.steps[0]:
        for listener in listeners.current():
            listener.update_skipped(optimizer, scaler)
    return result


def _request(optimizer: Any, *, has_closure: bool) -> list[Listener]:
    """Those to ask. A step on a thread that has none belongs to the latest on any thread."""
    own = [x for x in listeners.current() if id(optimizer) in map(id, x.optimizers)]
    if not own and not listeners.is_replaying() and (gate := _gates.get(id(optimizer))):
        own = gate.listeners[-1:]
    asked = [listener for listener in reversed(own) if not listener.in_step]
    for listener in asked:
        listener.step_requested(optimizer, has_closure=has_closure)
    return asked


def _allow(asked: list[Listener], optimizer: Any, scaler: Any) -> bool:
    return all(listener.allows_step(optimizer, scaler) for listener in asked)


def _enter_step(asked: list[Listener]) -> None:
    for listener in asked:
        listener.in_step = True


def _leave_step(asked: list[Listener], optimizer: Any, is_taken: bool) -> None:
    for listener in asked:
        listener.in_step = False
    for listener in asked if is_taken else ():
        listener.step_taken(optimizer)


class _Refused(BaseException):
    """Leaves an optimizer's step from within its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Gate:
    """Stands in for one optimizer's step, so that a listener can refuse it."""

    def __init__(self, adapter: TrainingAdapter, optimizer: Any) -> None:
        self._adapter, self._optimizer = adapter, optimizer
        self.listeners: list[Listener] = []
        self._installed = patching.Shared(self._install)
        self._stand_ins: dict[str, tuple[Any, Any]] = {}
        self._begin, self._end = adapter.uncompiled(self._open), adapter.uncompiled(self._close)
        self._ask, self._is_open = adapter.uncompiled(self._ask_for_stray_step), False

    def hold(self, undo: Undo, listener: Listener) -> None:
        patching.append(undo, self.listeners, listener)
        self._installed(undo)

    def _install(self, undo: Undo) -> None:
        self._is_open = False
        for name in self._adapter.steps:
            step = getattr(self._optimizer, name)
            if name not in self._stand_ins or self._stand_ins[name][0] != step:
                self._stand_ins[name] = step, self._stand_in(step)
            patching.replace(undo, self._optimizer, name, self._stand_ins[name][1])
        self._adapter.hook_stray_steps(undo, self._optimizer, self._allows_stray_step)

    def _stand_in(self, step: Any) -> Any:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            asked: list[Listener] = []
            is_taken = False
            try:
                asked, args, kwargs = self._begin(args, kwargs)
                result = step(*args, **kwargs)
                is_taken = True
            except _Refused as refused:
                result = refused.loss
            finally:
                self._end(asked, is_taken)
            return result

        # The optimizer's own step is still compiled if the caller is.
        wrapper = self._adapter.uncompiled(stand_in, recursive=False)
        functools.update_wrapper(wrapper, step)
        if hasattr(step, "__func__"):  # A scheduler that is made during the call unbinds it.
            vars(wrapper)["__func__"] = step.__func__
        return wrapper

    def _open(self, args: Any, kwargs: Any) -> tuple[list[Listener], Any, Any]:
        closure = kwargs.get("closure", args[0] if args else None)
        asked = _request(self._optimizer, has_closure=callable(closure))

        def gated() -> Any:
            """Lightning and LBFGS run the forward and backward passes inside the step."""
            loss = stack.run_closure(closure)
            if not _allow(asked, self._optimizer, None):
                raise _Refused(loss)
            return loss

        if not (asked and callable(closure)):
            if not _allow(asked, self._optimizer, None):
                raise _Refused(None)
        elif "closure" in kwargs:
            kwargs = {**kwargs, "closure": gated}
        else:
            args = gated, *args[1:]
        _enter_step(asked)
        self._is_open |= bool(asked)
        return asked, args, kwargs

    def _close(self, asked: list[Listener], is_taken: bool) -> None:
        self._is_open &= not asked
        _leave_step(asked, self._optimizer, is_taken)

    def _allows_stray_step(self) -> bool:
        return self._is_open or self._ask()

    def _ask_for_stray_step(self) -> bool:
        return _allow(_request(self._optimizer, has_closure=False), self._optimizer, None)
