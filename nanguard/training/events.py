"""Routes backward passes, scalers and optimizer steps to the guarded call that is running."""

from __future__ import annotations

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from ..base import patching, stack
from ..scaling import loss_scaler
from .adapter import Kit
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

    def __enter__(self) -> None:
        _running.listeners.append(self)

    def __exit__(self, *_: object) -> None:
        _running.listeners.remove(self)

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


def listeners() -> Sequence[Listener]:
    """A replay is no business of the calls around it."""
    found = _running.listeners
    return found[-1:] if found and found[-1].is_replay else found


def is_replaying() -> bool:
    return any(listener.is_replay for listener in _running.listeners)


def _unless_replaying(function: Any, *args: Any, **kwargs: Any) -> Any:
    return None if is_replaying() else function(*args, **kwargs)


def backward(losses: Sequence[Any]) -> None:
    for listener in listeners():
        listener.backward(losses)


def hold_still(undo: contextlib.ExitStack, cls: type, name: str) -> None:
    """Keeps a method of a class, and of those derived from it, from running in a replay."""
    for each in patching.family(cls):
        if name in vars(each):
            patching.replace(undo, each, name, _wrapper(None, vars(each)[name], _unless_replaying))


@functools.lru_cache(maxsize=256)
def _wrapper(kit: Kit | None, original: Any, around: Any, *first: Any) -> Any:
    """The same one at each step, or a compiled step would be compiled again."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(*first, original, *args, **kwargs)

    return wrapper if kit is None else kit.uncompiled(wrapper)


class Ears:
    """A context in which a framework's backward passes and scalers are heard of, in any thread.

    It is entered at every step, so it does by hand what ``patches.shared`` does at more cost.
    """

    def __init__(self, kit: Kit, owner: Any, backward: Any, scaler_steps: Sequence[str]) -> None:
        self._kit, self._backward = kit, (owner, "backward", (backward,))
        self._methods = {"scale": _scale, **dict.fromkeys(scaler_steps, _scaler_step)}
        self._lock, self._users = threading.Lock(), 0
        self._wanted: list[tuple[Any, str, tuple[Any, ...]]] = []
        self._replaced: list[tuple[Any, str, Any, Any]] = []

    def find_scalers(self) -> Ears:
        """For each new guard, since a subclass may have been imported."""
        self._wanted = [self._backward] + [
            (cls, name, (around, self._kit.scaler_adapter))
            for cls in patching.family(self._kit.scaler)
            for name, around in self._methods.items()
            if name in vars(cls)
        ]
        return self

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            for owner, name, how in self._wanted if self._users == 1 else ():
                original = getattr(owner, name)
                wrapper = _wrapper(self._kit, original, *how)
                self._replaced.append((owner, name, original, wrapper))
                setattr(owner, name, wrapper)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            while self._replaced and not self._users:
                owner, name, original, wrapper = self._replaced.pop()
                if getattr(owner, name) is wrapper:
                    setattr(owner, name, original)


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


class _OfLossScalers:
    def scaled(self, scaler: Any, loss: Any) -> None:
        for listener in listeners():
            listener.scaled(OwnScaler(scaler), [loss])

    def unscaled(self, scaler: Any, gradients: Any, found_inf: Any) -> None:
        for listener in listeners():
            listener.unscaled(OwnScaler(scaler), gradients, found_inf)


loss_scaler.observers.append(_OfLossScalers())


class Gate:
    """Stands in for one optimizer's step, and asks a listener whether it may be taken."""

    def __init__(self, kit: Kit, optimizer: Any, listener: Callable[[], Listener | None]) -> None:
        self._kit, self._optimizer, self._listener = kit, optimizer, listener
        self._stand_ins: dict[str, tuple[Any, Any]] = {}
        self._begin, self._end = kit.uncompiled(self._open), kit.uncompiled(self._close)
        self._ask, self._is_announced = kit.uncompiled(self._ask_unannounced), False
        self._backstop = kit.backstop(optimizer, self._allows_unannounced)
        self._replaced: list[tuple[str, Any]] = []

    def __enter__(self) -> None:
        own = vars(self._optimizer)
        for name in self._kit.steps:
            step = getattr(self._optimizer, name)
            if name not in self._stand_ins or self._stand_ins[name][0] != step:
                self._stand_ins[name] = step, self._stand_in(step)
            self._replaced.append((name, own.get(name)))
            own[name] = self._stand_ins[name][1]
        self._backstop.__enter__()

    def __exit__(self, *_: object) -> None:
        self._backstop.__exit__(None, None, None)
        own = vars(self._optimizer)
        while self._replaced:
            name, before = self._replaced.pop()
            if own.get(name) is self._stand_ins[name][1]:  # Or it has been replaced again.
                own.pop(name) if before is None else own.update({name: before})

    def _stand_in(self, step: Any) -> Any:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            listener, stepped = None, False
            try:
                listener, args, kwargs = self._begin(args, kwargs)
                result = step(*args, **kwargs)
                stepped = True
            except Dropped as dropped:
                result = dropped.loss
            finally:
                self._end(listener, stepped)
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
        listener.in_step = self._is_announced = True
        return listener, args, kwargs

    def _close(self, listener: Listener | None, stepped: bool) -> None:
        if listener is not None:
            listener.in_step = self._is_announced = False
            if stepped:
                listener.stepped(self._optimizer)

    def _gated(self, listener: Listener, closure: Callable[[], Any]) -> Callable[[], Any]:
        """Lightning and LBFGS run the forward and backward passes inside the step."""

        def gated() -> Any:
            loss = stack.run_closure(closure)
            if not listener.allows(self._optimizer, None):
                raise Dropped(loss)
            return loss

        return gated

    def _allows_unannounced(self) -> bool:
        return self._is_announced or self._ask()

    def _ask_unannounced(self) -> bool:
        listener = self._listener()
        if listener is None or listener.in_step:
            return True
        listener.reaches_step(self._optimizer)
        return listener.allows(self._optimizer, None)
