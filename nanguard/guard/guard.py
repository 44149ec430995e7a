"""The guard's public face."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ParamSpec, TypeVar

from ..report import storage
from ..scaling.rule import require_count
from ..training import events
from ..training.model_state import Subject
from . import layers
from .incidents.incident import Incident
from .state import Keeper, PathLike, Settings, Streak

P = ParamSpec("P")
T = TypeVar("T")

VERSION = 1
_COUNTERS = ("step", "consecutive", "total")


class Guard:
    """Decorates a training step: checks it, keeps the weights from harm, and explains a failure.

    ``on_nonfinite`` is ``"raise"``, ``"skip"`` or ``"warn"``. ``model`` and ``optimizer`` may each
    be several, in a list or a dict. With no optimizer, the function's results are checked. With
    torch.distributed initialised, the ranks of ``group`` (by default, all) act alike.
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
    ) -> None:
        settings = Settings(
            on_nonfinite=on_nonfinite,
            replay=replay,
            max_consecutive=max_consecutive,
            dump_dir=dump_dir,
            log=log,
            log_every=log_every,
            group=group,
        )
        if inspect.isroutine(model):
            raise TypeError("Guard takes a model; to decorate a function, write @nanguard.Guard()")
        subject = Subject(model, optimizer)
        self._keeper, self._step = Keeper(subject, settings, subject.adapt(scaler)), 0
        self._streaks: dict[Hashable, Streak] = {}
        self._loaded_streak = 0

    @property
    def incidents(self) -> list[Incident]:
        """The last 64 at most, oldest first. Repeats make room before first occurrences do."""
        return list(self._keeper.inquiry.history.incidents)

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        if not callable(function):
            raise TypeError(f"a Guard decorates a function, not {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError("a Guard needs a plain function, which has done its work on returning")

        inner = function.func if isinstance(function, functools.partial) else function
        key: Any = getattr(inspect.unwrap(inner), "__code__", type(inner))
        streak = self._streaks.setdefault(key, Streak(self._loaded_streak))

        @functools.wraps(function, updated=())
        def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
            keeper = self._keeper
            if keeper.call is not None or events.is_replaying():  # It is part of a larger step.
                return function(*args, **kwargs)
            step, self._step = self._step, self._step + 1
            call = keeper.begin(step, streak, function, args, kwargs)
            try:
                result = function(*args, **kwargs)
                if keeper.subject.kit is None and call.gradient_sizes is not None:
                    call.output_sizes = layers.magnitudes({"result": result})
                result = call.finish(result, has_result=True)
            except BaseException as error:
                keeper.end(error)
                raise
            keeper.end()
            return result

        return guarded

    def state_dict(self) -> dict[str, int]:
        """The counts of steps, of incidents in a row and of all incidents, with a version."""
        in_a_row = max((s.in_a_row for s in self._streaks.values()), default=self._loaded_streak)
        counts = self._step, in_a_row, self._keeper.total
        return {"version": VERSION, **dict(zip(_COUNTERS, counts, strict=True))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """A state that cannot be used changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a guard's state is a dict, not {type(state).__name__}")
        storage.parse(state, "guard state", VERSION)
        try:
            for name in _COUNTERS:
                require_count(name, storage.field(state, name, int), 0)
        except ValueError as error:
            raise ValueError(f"this is not a nanguard guard state: {error}") from None
        self._step, self._loaded_streak, self._keeper.total = (state[n] for n in _COUNTERS)
        for streak in self._streaks.values():
            streak.in_a_row = self._loaded_streak
