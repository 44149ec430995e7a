"""The guard's public face."""

from __future__ import annotations

import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar

from ..base import listeners
from ..base.errors import warn_safely
from ..base.patching import Undo
from ..base.validation import require_count
from ..report import storage
from ..training.state import TrainState
from .incidents.incident import Incident
from .late import state_for
from .settings import PathLike, Settings
from .state import GuardState, Running
from .step import FunctionRecord

if TYPE_CHECKING:
    from .block import Block

P = ParamSpec("P")
T = TypeVar("T")

VERSION = 1
_COUNTERS = ("step", "consecutive", "total")
_NO_STEP = (
    "no step of a torch or Paddle optimizer was taken in this block, so nothing was guarded. "
    "To guard any other kind of step, decorate its function"
)
_counting = threading.Lock()  # Not each guard's own, which could not be pickled.


class Guard:
    """Checks each training step, keeps NaN and Inf out of the weights, and explains a failure.

    Use it as a decorator on the step function, or in a ``with`` statement around the loop. In a
    ``with`` statement it also finds any torch or Paddle models and optimizers that it was not
    given.

    Args:
        model: The model, or several in a list or a dict.
        optimizer: The optimizer, or several. With none, what the function returns is checked.
        on_nonfinite: What to do with a bad step: ``"raise"`` a ``NonFiniteError``, ``"skip"`` the
            update and go on, or ``"warn"`` and let the update through.
        scaler: The loss scaler. One that scales the loss inside the step is found without this.
        replay: Run a failed step again under the tracer, to name the operation. With ``False``,
            your code never runs twice.
        max_consecutive: How many steps in a row may be skipped. The next bad one raises.
        dump_dir: A folder in which to save the batch of a failed step, for ``Incident.load``.
        log: A file for the run's history, which ``nanguard plot`` draws.
        log_every: The number of steps between the log's records of each layer's magnitudes.
        group: The torch.distributed process group whose ranks skip or raise together. With an
            optimizer, the default is all ranks.
        sync: With ``False``, the host does not wait for each step. A fused optimizer skips a bad
            update by itself, and the next call reports it.
        rollbacks: How many times a run that diverges may be taken back to earlier weights, with its
            learning rate capped. Above 0, the update of an outlier batch is dropped too.
        trials: Run a failed step again with one change at a time, such as float32, to show what
            cures it.
        dump_weights: Save the weights and buffers with each batch in ``dump_dir``.
        on_incident: A function to call with each ``Incident``, warnings included.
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
        trials: bool = False,
        dump_weights: bool = False,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        self._settings = settings = Settings(
            on_nonfinite=on_nonfinite,
            replay=replay,
            max_consecutive=max_consecutive,
            dump_dir=dump_dir,
            log=log,
            log_every=log_every,
            group=group,
            sync=sync,
            rollbacks=rollbacks,
            trials=trials,
            dump_weights=dump_weights,
            on_incident=on_incident,
        )
        if inspect.isroutine(model):
            raise TypeError("Guard takes a model; to decorate a function, write @nanguard.Guard()")
        self._state = state_for(settings, model, optimizer, scaler)
        self._scaler = scaler
        self._block: Block | None = None
        self._entries: dict[int, list[Undo]] = {}
        """Of the ``with`` statements that each thread is in."""
        self._functions: dict[Hashable, tuple[FunctionRecord, TrainState[Any]]] = {}
        self._counts, self._loaded_in_a_row = self._state.reporter.counts, 0

    @property
    def incidents(self) -> list[Incident]:
        """The steps that had NaN or Inf, oldest first. At most 64 are kept; repeats go first."""
        return self._in_use().incidents()

    @property
    def warnings(self) -> list[Incident]:
        """Signs that the run is blowing up, seen while every value was still finite."""
        return self._in_use().warnings()

    def metrics(self) -> dict[str, float]:
        """The counts so far, and the figures of the last update, as flat numbers for any logger."""
        return self._in_use().metrics()

    def __enter__(self) -> Self:
        from .block import Block

        with _counting:
            self._block = self._block or Block(self._settings, self._state, self._scaler)
        entries = self._entries.setdefault(threading.get_ident(), [])
        entries.append(undo := Undo())
        try:
            if not listeners.is_replaying():
                self._block.enter(undo)
        except BaseException:
            entries.pop().close()
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        undo, block, caller = (
            self._entries[threading.get_ident()].pop(),
            self._block,
            sys._getframe(1),
        )
        try:
            with undo:
                if block is not None and not listeners.is_replaying():
                    undo.add(self._counts.tell)
                    block.conclude(error, lambda: caller.f_locals)
                    if error is None and not (block.has_seen_a_step or block.has_guarded):
                        warn_safely(_NO_STEP)
        finally:  # Again, for an interrupt that came just as it was being closed.
            undo.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_block": None, "_entries": {}}

    def _in_use(self) -> GuardState:
        return self._state if self._block is None else self._block.state()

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
            is_inner = listeners.is_replaying() or not (not self._block or self._block.make_way())
            if is_inner or state.is_in_a_call():  # It is part of a larger step.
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
            self._counts.steps += 1
            return self._counts.steps - 1

    def state_dict(self) -> dict[str, Any]:
        """The guard's counts and any cap on the learning rate, to save with a checkpoint."""
        unreported, metrics = len(self._in_use().settle(explains=False)), self.metrics()
        if self._block is not None:
            self._block.members.hand_back()
        in_a_row = [record.in_a_row for record in self._records()]
        most = max(in_a_row or [self._loaded_in_a_row])
        counts = metrics["steps"], most + unreported, metrics["incidents"]
        named = dict(zip(_COUNTERS, counts, strict=True))
        usual = self._further_counts(named)
        if self._in_use().train_state().optimizers:
            named |= {name: metrics[name] for name in usual if metrics[name] != usual[name]}
        return {"version": VERSION, **named, **self._state.watch.caps_as_data()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume from ``state``, as ``state_dict`` gave it. An invalid one changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a guard's state is a dict, not {type(state).__name__}")
        storage.parse(state, "guard state", VERSION)
        try:
            for name in _COUNTERS:
                require_count(name, storage.field(state, name, int), 0)
            further = {**self._further_counts(state), **state}
            for name in "skipped", "warnings":
                require_count(name, storage.field(further, name, int), 0)
            caps = self._state.watch.caps_in(state)
        except ValueError as error:
            raise ValueError(f"this is not a nanguard guard state: {error}") from None
        self._in_use().settle(explains=False)
        counts = self._counts
        counts.steps, self._loaded_in_a_row, counts.incidents = (state[name] for name in _COUNTERS)
        counts.skipped, counts.warnings = further["skipped"], further["warnings"]
        self._state.watch.load_caps(*caps)
        if self._block is not None:
            self._block.members.take_over()
        for record in self._records():
            record.in_a_row = self._loaded_in_a_row

    def _records(self) -> list[FunctionRecord]:
        team = self._block and self._block.members.team
        return [*(x for x, _ in self._functions.values()), *(team.records.values() if team else ())]

    def _further_counts(self, state: Mapping[str, Any]) -> dict[str, int]:
        """What they are taken to be in a state that does not hold them."""
        return {"skipped": state["total"] * (self._settings.on_nonfinite != "warn"), "warnings": 0}


def _takes_self(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return not inspect.ismethod(function) and code is not None and code.co_varnames[:1] == ("self",)
