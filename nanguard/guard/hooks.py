"""Routes backward passes, scalers and optimizer steps to the guarded call that is running."""

from __future__ import annotations

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ..scaling import LossScaler
from ..tracing import patches, places
from .kit import Kit
from .scalers import OwnScaler, Scaler


class Dropped(BaseException):
    """Leaves an optimizer's step from within its closure, before anything is updated."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


class Listener(ABC):
    """A call, or its replay."""

    optimizers: Sequence[Any] = ()
    is_replay = False
    in_step = False
    """A scaler's step calls the optimizer's, which may call another."""

    def backward(self, losses: Sequence[Any]) -> None:
        return None

    def scaled(self, scaler: Scaler, loss: Any) -> None:
        return None

    def unscaled(self, scaler: Scaler, gradients: Any, found_inf: Any) -> None:
        """For a ``LossScaler``."""
        return None

    def reaches_step(self, optimizer: Any) -> None:
        return None

    @abstractmethod
    def allows(self, optimizer: Any, scaler: Scaler | None) -> bool:
        """With a closure, it is asked after each call of that."""

    def stepped(self, optimizer: Any) -> None:
        return None


class _Running(threading.local):
    def __init__(self) -> None:
        self.listeners: list[Listener] = []


_running = _Running()


@contextlib.contextmanager
def heard_by(listener: Listener) -> Iterator[None]:
    listeners = _running.listeners
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def listeners() -> Sequence[Listener]:
    """A replay is no business of the calls around it."""
    found = _running.listeners
    return found[-1:] if found and found[-1].is_replay else found


def is_replaying() -> bool:
    return any(listener.is_replay for listener in _running.listeners)


def unless_replaying(function: Any, *args: Any, **kwargs: Any) -> Any:
    return None if is_replaying() else function(*args, **kwargs)


def backward(losses: Sequence[Any]) -> None:
    for listener in listeners():
        listener.backward(losses)


def replace(
    undo: contextlib.ExitStack, kit: Kit | None, owner: Any, name: str, around: Any, *first: Any
) -> None:
    """Has ``around(*first, original, *args)`` called in place of a function."""
    if name in vars(owner):
        patches.replace(undo, owner, name, _wrapper(kit, getattr(owner, name), around, *first))


@functools.lru_cache(maxsize=64)
def _wrapper(kit: Kit | None, original: Any, around: Any, *first: Any) -> Any:
    """The same one at each step, or a compiled step would be compiled again."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(*first, original, *args, **kwargs)

    return wrapper if kit is None else kit.uncompiled(wrapper)


def listen_to_scaler(
    undo: contextlib.ExitStack, kit: Kit, cls: type, adapter: type[Scaler], *steps: str
) -> None:
    replace(undo, kit, cls, "scale", _scale, adapter)
    for name in steps:
        replace(undo, kit, cls, name, _scaler_step, adapter)


def _scale(adapter: type[Scaler], scale: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    if (own := adapter(scaler)).is_on():
        for listener in listeners():
            listener.scaled(own, [*args, *kwargs.values()])
    return scale(scaler, *args, **kwargs)


def _scaler_step(
    adapter: type[Scaler], step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    own = adapter(scaler)
    listener = next((x for x in listeners() if any(o is optimizer for o in x.optimizers)), None)
    if listener is None or listener.in_step or not own.is_on():
        return step(scaler, optimizer, *args, **kwargs)
    listener.reaches_step(optimizer)
    if not listener.allows(optimizer, own):
        return None
    listener.in_step = True
    try:
        result = step(scaler, optimizer, *args, **kwargs)
    finally:
        listener.in_step = False
    listener.stepped(optimizer)
    return result


def _unscale(unscale: Any, scaler: Any, grads: Any, **options: Any) -> Any:
    if isinstance(grads, Iterator):
        grads = list(grads) or grads
    result = unscale(scaler, grads, **options)
    gradients, found_inf = result if isinstance(result, tuple) else (grads, result)
    for listener in listeners():
        listener.unscaled(OwnScaler(scaler), gradients, found_inf)
    return result


@patches.shared
def own_scalers(undo: contextlib.ExitStack) -> None:
    replace(undo, None, LossScaler, "scale", _scale, OwnScaler)
    replace(undo, None, LossScaler, "unscale", _unscale)
    replace(undo, None, LossScaler, "unscale_", _unscale)


class Gate:
    """Stands in for one optimizer's step, and asks a listener whether it may be taken."""

    def __init__(self, kit: Kit, optimizer: Any, listener: Callable[[], Listener | None]) -> None:
        self._kit, self._optimizer, self._listener = kit, optimizer, listener
        self._stand_ins: dict[str, tuple[Any, Any]] = {}
        self._enter, self._leave = kit.uncompiled(self._open), kit.uncompiled(self._close)
        self._unannounced = kit.uncompiled(self._allows_unannounced)

    def install(self, undo: contextlib.ExitStack) -> None:
        for name in self._kit.steps:
            step = getattr(self._optimizer, name)
            if name not in self._stand_ins or self._stand_ins[name][0] != step:
                self._stand_ins[name] = step, self._stand_in(step)
            patches.replace(undo, self._optimizer, name, self._stand_ins[name][1])
        undo.callback(self._kit.backstop(self._optimizer, self._unannounced))

    def _stand_in(self, step: Any) -> Any:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            listener, stepped = None, False
            try:
                listener, args, kwargs = self._enter(args, kwargs)
                result = step(*args, **kwargs)
                stepped = True
            except Dropped as dropped:
                result = dropped.loss
            finally:
                self._leave(listener, stepped)
            return result

        # The optimizer's own step is still compiled if the caller is.
        wrapper = self._kit.uncompiled(stand_in, recursive=False)
        functools.update_wrapper(wrapper, step)
        if hasattr(step, "__func__"):  # A scheduler that is made during the call unbinds it.
            vars(wrapper)["__func__"] = step.__func__
        return wrapper

    def _open(self, args: Any, kwargs: Any) -> tuple[Listener | None, Any, Any]:
        listener = self._listener()
        if listener is None or listener.in_step:
            return None, args, kwargs
        listener.reaches_step(self._optimizer)
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._gated(listener, kwargs["closure"])}
        elif args and callable(args[0]):
            args = self._gated(listener, args[0]), *args[1:]
        elif not listener.allows(self._optimizer, None):
            raise Dropped(None)
        listener.in_step = True
        return listener, args, kwargs

    def _close(self, listener: Listener | None, stepped: bool) -> None:
        if listener is not None:
            listener.in_step = False
            if stepped:
                listener.stepped(self._optimizer)

    def _gated(self, listener: Listener, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Lightning and LBFGS run the forward and backward passes inside the step."""

        def gated() -> Any:
            loss = places.run_closure(closure)
            if not listener.allows(self._optimizer, None):
                raise Dropped(loss)
            return loss

        return gated

    def _allows_unannounced(self) -> bool:
        listener = self._listener()
        if listener is None or listener.in_step:
            return True
        listener.reaches_step(self._optimizer)
        return listener.allows(self._optimizer, None)
