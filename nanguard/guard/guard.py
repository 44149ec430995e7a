"""The guard's public face."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ParamSpec, TypeVar

from ..base import listeners
from ..base.validation import require_count
from ..report import storage
from ..training.state import TrainState
from .incidents.incident import Incident
from .late import state_for
from .settings import PathLike, Settings
from .state import Running
from .step import FunctionRecord

P = ParamSpec("P")
T = TypeVar("T")

VERSION = 1
_COUNTERS = ("step", "consecutive", "total")
_counting = threading.Lock()  # Not each guard's own, which could not be pickled.


class Guard:
    """Decorates a training step: checks it, keeps the weights from harm, and explains a failure.

    ``on_nonfinite`` is ``"raise"``, ``"skip"`` or ``"warn"``. ``model`` and ``optimizer`` may each
    be several, in a list or a dict. With no optimizer, the function's results are checked. With
    torch.distributed initialised, the ranks of ``group`` (by default, all) act alike. A run
    that diverges is taken back at most ``rollbacks`` times, and its learning rate capped. With
    ``sync=False`` a fused optimizer skips a bad update by itself, and the next call reports it.
    """

    def __init__(
        self,
        model: Any = None,
        optimizer: Any = None,
        *,
        on_nonfinite: str = "raise",
        scaler: Any = None,
        replay: bool = True,
        max_consecutive: int = 10,
        dump_dir: PathLike | None = None,
        log: PathLike | None = None,
        log_every: int = 100,
        group: Any = None,
        sync: bool = True,
        rollbacks: int = 0,
    ) -> None:
        settings = Settings(
            on_nonfinite=on_nonfinite,
            replay=replay,
            max_consecutive=max_consecutive,
            dump_dir=dump_dir,
            log=log,
            log_every=log_every,
            group=group,
            sync=sync,
            rollbacks=rollbacks,
        )
        if inspect.isroutine(model):
            raise TypeError("Guard takes a model; to decorate a function, write @nanguard.Guard()")
        self._state = state_for(settings, model, optimizer, scaler)
        self._functions: dict[Hashable, tuple[FunctionRecord, TrainState[Any]]] = {}
        self._steps, self._loaded_in_a_row = 0, 0

    @property
    def incidents(self) -> list[Incident]:
        """The last 64 at most, oldest first. Repeats make room before first occurrences do."""
        return self._state.incidents()

    @property
    def warnings(self) -> list[Incident]:
        """Signs that the run is blowing up, seen while every value was still finite."""
        return self._state.warnings()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        if not callable(function):
            raise TypeError(f"a Guard decorates a function, not {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("a Guard needs a plain function, which has done its work on returning")

        inner = function.func if isinstance(function, functools.partial) else function
        key: Any = getattr(inspect.unwrap(inner), "__code__", type(inner))
        state, is_method = self._state, _takes_self(function)
        new = FunctionRecord(self._loaded_in_a_row), state.train_state()
        own, train = self._functions.setdefault(key, new)
        bound = [inner.__self__] if inspect.ismethod(inner) else []

        @functools.wraps(function, updated=())
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            if state.is_in_a_call() or listeners.is_replaying():  # It is part of a larger step.
                return function(*args, **kwargs)
            number, running = self._count_step(), Running()
            owners = args[:1] if is_method else bound
            try:
                with running:
                    state.begin(running, number, own, train, function, (args, kwargs), owners)
                    try:
                        result = function(*args, **kwargs)
                    except Exception as error:
                        running.step.crashed(error)
                        raise
                    finished: T = state.finish(running, result)
                    return finished
            finally:  # Again, for an interrupt that came just as it was being closed.
                running.is_over = True
                running.close()

        return guarded

    def _count_step(self) -> int:
        with _counting:
            self._steps += 1
            return self._steps - 1

    def state_dict(self) -> dict[str, Any]:
        """The counts of steps, of incidents in a row and of all, and any cap on the rate."""
        unreported = len(self._state.settle(explains=False))
        in_a_row = [function.in_a_row for function, _ in self._functions.values()]
        most = max(in_a_row or [self._loaded_in_a_row])
        counts = self._steps, most + unreported, self._state.reporter.total + unreported
        named = dict(zip(_COUNTERS, counts, strict=True))
        return {"version": VERSION, **named, **self._state.watch.caps_as_data()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that cannot be used changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a guard's state is a dict, not {type(state).__name__}")
        storage.parse(state, "guard state", VERSION)
        try:
            for name in _COUNTERS:
                require_count(name, storage.field(state, name, int), 0)
            caps = self._state.watch.caps_in(state)
        except ValueError as error:
            raise ValueError(f"this is not a nanguard guard state: {error}") from None
        self._state.settle(explains=False)
        self._steps, self._loaded_in_a_row, self._state.reporter.total = (
            state[name] for name in _COUNTERS
        )
        self._state.watch.load_caps(*caps)
        for function, _ in self._functions.values():
            function.in_a_row = self._loaded_in_a_row


def _takes_self(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return not inspect.ismethod(function) and code is not None and code.co_varnames[:1] == ("self",)
