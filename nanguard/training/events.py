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
    in_module = False
    in_scaler = False
    """A derived scaler calls its base's methods, which are not heard again."""


local = _PerThread()
_gates: weakref.WeakValueDictionary[int, Gate] = weakref.WeakValueDictionary()


class Source:
    """Each set of hooks is in place while any listener needs it, and only once."""

    def __init__(self, adapter: TrainingAdapter) -> None:
        self._adapter = adapter
        self._of_scalers = {"scale": _scale, **dict.fromkeys(adapter.steps, _scaler_step)}
        self._scaler_methods: list[tuple[type, str]] = []
        self._passes: patching.Wrappers | None = None
        self.hear_passes = patching.Shared(self._hook_passes)
        self.hear_modules = patching.Shared(adapter.hook_modules)
        self.hear_optimizers = patching.Shared(adapter.hook_optimizers)
        self.hear_loaders = patching.Shared(adapter.hook_loaders)
        self.hear_schedules = patching.Shared(self._hook_schedules)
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
        adapter, arounds = self._adapter, self._of_scalers
        family = patching.family(adapter.scaler)
        methods = [(cls, name) for cls in family for name in arounds if name in cls.__dict__]
        if self._passes is None or methods != self._scaler_methods:
            hooks = [(owner, name, (around,)) for owner, name, around in adapter.backward_hooks()]
            of_scalers = [(cls, name, (arounds[name], adapter)) for cls, name in methods]
            self._passes = patching.Wrappers(
                (owner, name, functools.partial(_wrapper, adapter, own))
                for owner, name, own in (*hooks, *of_scalers)
            )
            self._scaler_methods = methods
        self._passes(undo)

    def _hook_schedules(self, undo: Undo) -> None:
        for cls in patching.definers(self._adapter.scheduler, "step"):
            hook(undo, self._adapter, cls, "step", _advance)

    def _hook_clears(self, undo: Undo) -> None:
        adapter = self._adapter
        hook(undo, adapter, adapter.optimizer, adapter.optimizer_clears, _clear)
        hook(undo, adapter, adapter.model, adapter.model_clears, _clear)


source: Callable[[TrainingAdapter], Source] = functools.cache(Source)


def hook(
    undo: Undo, adapter: TrainingAdapter, owner: Any, name: str, around: Any, *first: Any
) -> None:
    """Has ``around(*first, original, *args)`` called in place of a class's or module's function."""
    patching.replace(undo, owner, name, _wrapper(adapter, (around, *first), getattr(owner, name)))


@functools.lru_cache(maxsize=256)
def _wrapper(adapter: TrainingAdapter, own: tuple[Any, ...], original: Any) -> Any:
    """The same one at each step, or a compiled step would be compiled again."""
    around, *first = own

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


def is_gated(optimizer: Any) -> bool:
    return bool(at_gate(optimizer))


def at_gate(optimizer: Any) -> Sequence[listeners.Listener]:
    return gate.listeners if (gate := _gates.get(id(optimizer))) else ()


def optimizer_made(optimizer: Any) -> None:
    for listener in listeners.current():
        listener.optimizer_made(optimizer)


def module_called(module: Any, args: Any, kwargs: Any) -> list[Callable[[Any], None]]:
    """If any are given, the caller sets ``local.in_module`` and then calls ``module_returned``."""
    endings = []
    for listener in listeners.current():
        if (ending := listener.module_called(module, args, kwargs)) is not None:
            endings.append(ending)
    return endings


def module_returned(endings: list[Callable[[Any], None]], output: Any) -> None:
    for ending in endings:
        ending(output)


def work_begins(optimizer: Any = None) -> None:
    for listener in listeners.current():
        listener.work_begins(optimizer)


def backward(run: Callable[[], Any], roots: Sequence[Any], losses: Sequence[Any]) -> Any:
    work_begins()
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
    local.updates += 1
    for listener in listeners.current():
        listener.after_update(optimizer)


def batch_loaded(batch: Any) -> None:
    for listener in listeners.current():
        listener.batch_loaded(batch)


def _advance(step: Any, scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    for listener in listeners.current():
        listener.schedule_advances(scheduler)
    return step(scheduler, *args, **kwargs)


def _clear(clear: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _clear_of(owner, clear, owner, *args, **kwargs)


def _clear_of(owner: Any, clear: Any, /, *args: Any, **kwargs: Any) -> Any:
    for listener in listeners.current():
        listener.cleared(owner)
    return clear(*args, **kwargs)


def _scale(adapter: TrainingAdapter, scale: Any, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    if local.in_scaler or not adapter.scaler_adapter(scaler).is_on():
        return scale(scaler, *args, **kwargs)
    work_begins()
    for listener in listeners.current():
        listener.scaled(scaler, [*args, *kwargs.values()])
    try:
        local.in_scaler = True
        return scale(scaler, *args, **kwargs)
    finally:
        local.in_scaler = False


def _scaler_step(
    adapter: TrainingAdapter, step: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    if local.in_scaler or not adapter.scaler_adapter(scaler).is_on():
        return step(scaler, optimizer, *args, **kwargs)
    request, updates = _Request(), local.updates
    try:
        request.make(optimizer, has_closure=False)
        if not request.is_allowed(scaler):
            return None
        local.in_scaler = True
        request.enter()
        result = step(scaler, optimizer, *args, **kwargs)
        request.is_taken = True
    except BaseException as error:
        request.error = error
        raise
    finally:
        local.in_scaler = False
        request.end()
    if local.updates == updates and step.__name__ == adapter.steps[0]:
        for listener in listeners.current():
            listener.update_skipped(optimizer, scaler)
    return result


class _Request:
    """One call of a step, and the listeners that have a say in it.

    It has no ``__init__``, which a compiler that is at work on the step would take up.
    """

    optimizer: Any = None
    asked: Sequence[Listener] = ()
    is_taken = False
    error: BaseException | None = None

    def make(self, optimizer: Any, *, has_closure: bool) -> None:
        """A step on a thread that has no listener belongs to the latest on any thread."""
        self.optimizer, own = optimizer, []
        work_begins(optimizer)
        for listener in listeners.current():
            for each in listener.optimizers:
                if each is optimizer:
                    own.append(listener)
                    break
        if not own and not listeners.is_replaying() and (gate := _gates.get(id(optimizer))):
            own = gate.listeners[-1:]
        self.asked = [listener for listener in own[::-1] if not listener.in_step]
        for listener in self.asked:
            listener.step_requested(optimizer, has_closure=has_closure)

    def is_allowed(self, scaler: Any = None) -> bool:
        for listener in self.asked:  # noqa: SIM110 - A generator is slow while caches are cold.
            if not listener.allows_step(self.optimizer, scaler):
                return False
        return True

    def enter(self) -> None:
        for listener in self.asked:
            listener.in_step = True

    def end(self) -> None:
        # Its traceback leads back here, and the cycle would keep the step's tensors alive.
        error, self.error = self.error, None
        for listener in self.asked:
            listener.in_step = False
        try:
            for listener in self.asked if self.is_taken else ():
                listener.step_taken(self.optimizer)
        except BaseException as raised:
            error = raised
            raise
        finally:
            for listener in self.asked:
                listener.step_ended(self.optimizer, error)
            del error


class _Refused(BaseException):
    """Leaves an optimizer's step from within its closure."""

    def __init__(self, loss: Any) -> None:
        self.loss = loss


def _refuse(loss: Any) -> None:
    raise _Refused(loss)


class Gate:
    """Stands in for one optimizer's step, so that a listener can refuse it."""

    def __init__(self, adapter: TrainingAdapter, optimizer: Any) -> None:
        self._adapter, self._optimizer = adapter, optimizer
        self.listeners: list[Listener] = []
        self._installed, self._patches = patching.Shared(self._install), Undo()
        self._stand_ins = patching.Wrappers((optimizer, x, self._stand_in) for x in adapter.steps)
        self._hook_strays = adapter.stray_step_hooks(optimizer, self._open_stray, self._close_stray)
        self._in_place: tuple[Any, Any] = None, None
        self._begin, self._end = adapter.uncompiled(self._open), adapter.uncompiled(self._close)
        self._is_open = False
        self._stray: _Request | None = None

    def hold(self, undo: Undo, listener: Listener) -> None:
        patching.append(undo, self.listeners, listener)
        self._installed(undo)
        if self._in_place != self._steps():  # A scheduler or a trainer has replaced it since.
            self._patches.close()
            self._patch()

    def _steps(self) -> tuple[Any, Any]:
        optimizer, name = self._optimizer, self._adapter.steps[0]
        return vars(optimizer).get(name), getattr(type(optimizer), name)

    def _install(self, undo: Undo) -> None:
        self._is_open, self._stray = False, None
        undo.add(self._patches.close)
        self._patch()
        if self._hook_strays is not None:
            self._hook_strays(undo)

    def _patch(self) -> None:
        self._stand_ins(self._patches)
        self._in_place = self._steps()

    def _stand_in(self, step: Any) -> Any:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            request = _Request()
            try:
                args, kwargs = self._begin(request, args, kwargs)
                result = step(*args, **kwargs)
                request.is_taken = True
            except _Refused as refused:
                result = refused.loss
            except BaseException as error:
                request.error = error
                raise
            finally:
                self._end(request)
            return result

        # The optimizer's own step is still compiled if the caller is.
        wrapper = self._adapter.uncompiled(stand_in, recursive=False)
        functools.update_wrapper(wrapper, step)
        if hasattr(step, "__func__"):  # A scheduler that is made during the call unbinds it.
            vars(wrapper)["__func__"] = step.__func__
        return wrapper

    def _open(self, request: _Request, args: Any, kwargs: Any) -> tuple[Any, Any]:
        args, kwargs = _gated(request, self._optimizer, args, kwargs, _refuse)
        request.enter()
        self._is_open |= bool(request.asked)
        return args, kwargs

    def _close(self, request: _Request) -> None:
        self._is_open &= not request.asked
        request.end()

    def _open_stray(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """This step cannot be left, but an optimizer passes over a weight with no gradient."""
        if self._is_open:
            return args, kwargs

        def refuse(_: Any) -> None:
            request.is_taken = False
            for parameter in self._adapter.parameters(self._optimizer):
                self._adapter.drop_gradient(parameter)

        request = _Request()
        try:
            request.is_taken = True
            args, kwargs = _gated(request, self._optimizer, args, kwargs, refuse)
        except BaseException as error:
            request.is_taken, request.error = False, error
            request.end()
            raise
        self._stray = request
        return args, kwargs

    def _close_stray(self) -> None:
        request, self._stray = self._stray, None
        if request is not None:
            request.end()


def _gated(
    request: _Request, optimizer: Any, args: Any, kwargs: Any, refuse: Callable[[Any], None]
) -> tuple[Any, Any]:
    """Asks now or, with a closure, gives the arguments that ask after each call of that."""
    closure = kwargs.get("closure", args[0] if args else None)
    request.make(optimizer, has_closure=callable(closure))
    if not (request.asked and callable(closure)):
        if not request.is_allowed():
            refuse(None)
        return args, kwargs

    def gated() -> Any:
        """Lightning and LBFGS run the forward and backward passes inside the step."""
        loss = stack.run_closure(closure)
        if not request.is_allowed():
            refuse(loss)
        return loss

    if "closure" in kwargs:
        return args, {**kwargs, "closure": gated}
    return (gated, *args[1:]), kwargs
