"""A guard for Keras 3's ``fit``, on TensorFlow, JAX and torch."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras

from .base import stack
from .base.patching import Undo
from .base.private import warn_once
from .frameworks.keras import backends, fit, naming
from .frameworks.keras.adjustments import Adjustments, set_briefly
from .frameworks.keras.losses import RunningLosses, losses_in
from .guard.replay import not_replayed
from .guard.state import GuardState
from .guard.trainers import TrainerGuard
from .report.log import warn_visibly
from .training.batches import Batches
from .training.values import is_bad
from .training.variable_state import VariableState

__all__ = ["NanGuardCallback"]

if not hasattr(keras, "Variable"):
    raise ImportError(f"nanguard.keras needs Keras 3, and this is Keras {keras.__version__}")

_KERAS_OWN = keras.callbacks.History, keras.callbacks.ProgbarLogger
_NOT_CALLED = (
    "NanGuardCallback is guarding nothing, because this loop does not call the model's "
    "train_function. Decorate its step with a nanguard.Guard"
)
_AT_FLOOR = (
    "the loss scale has fallen below 1, so the gradients are bad whatever the scale, and Keras is "
    "skipping the updates. With on_nonfinite='skip' or 'raise', the guard says where they go bad"
)


class NanGuardCallback(TrainerGuard, keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that guards each batch of ``fit``. Its arguments are those of ``Guard``.

    Keras tells no callback of an exception, so nothing stays patched for longer than one batch.
    """

    _fit: _Fit | None = None
    _armed: Undo | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self._disarm()
        model, self._fit = self.model, None
        optimizers = dict(naming.optimizers(model))
        reason = backends.current().why_unguarded(model)
        reason = reason or ("" if optimizers else "it has no Keras optimizer")
        only = next(iter(optimizers.values())) if len(optimizers) == 1 else None
        state = self._start(model, only or optimizers, None, [], why_unprotected=reason)
        if not reason:
            self._fit = _Fit(self, state, model)
            self._take_place()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._fit is not None:
            self._fit.outcomes.clear()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._disarm()
        if self._fit is not None and (function := self._fit.model.train_function) is not None:
            self._armed = Undo()
            once = functools.partial(self._once, function, vars(self._fit.model).get("history"))
            set_briefly(self._armed, self._fit.model, "train_function", once)
        elif self._fit is not None:
            warn_once(_NOT_CALLED)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if self._disarm():
            warn_once(_NOT_CALLED)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        """The loggers have had them. ``History`` and the progress bar stay as they were."""
        for name in self._for_loggers() if logs else ():
            logs.pop(name, None)

    def on_train_end(self, logs: Any = None) -> None:
        self._disarm()
        self._fit = None
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_fit": None, "_armed": None}

    def _why_it_waits(self) -> str:
        return "Keras makes the update inside its step, so the guard must look and undo it"

    def _listen(self) -> None:
        """To no data loader: hooks on those would outlive a ``fit`` that raises."""
        self._batches = Batches()

    def _take_place(self) -> None:
        """After the user's callbacks, so that none can raise between this one and the step."""
        callers = (frame.f_locals.get("self") for frame in stack.frames())
        lists = (each for each in callers if isinstance(each, keras.callbacks.CallbackList))
        if (own := next(lists, None)) is None:
            return
        if any(isinstance(each, NanGuardCallback) and each is not self for each in own.callbacks):
            raise ValueError("a fit takes one NanGuardCallback, and this has several")
        others = [each for each in own.callbacks if not isinstance(each, (_Metrics, type(self)))]
        last = list(itertools.takewhile(lambda x: isinstance(x, _KERAS_OWN), reversed(others)))
        split = len(others) - len(last)
        own.callbacks = [_Metrics(self._for_epoch), *others[:split], self, *others[split:]]

    def _for_epoch(self, logs: Mapping[str, Any]) -> dict[str, float]:
        """An epoch in which every batch was skipped has no loss, and must not seem the best."""
        is_lost = self._fit is not None and self._fit.outcomes == {False}
        own = [name for name in ("loss", *logs) if is_lost and not name.startswith("val_")]
        return dict.fromkeys(own, math.nan) | self._for_loggers()

    def _disarm(self) -> bool:
        armed, self._armed = self._armed, None
        if armed is not None:
            armed.close()
        return armed is not None

    def _once(self, function: Callable[..., Any], history: Any, *args: Any) -> Any:
        self._disarm()
        # Each fit has a history of its own. An interrupt may have left this from an earlier one.
        if self._fit is None or vars(self._fit.model).get("history") is not history:
            return function(*args)
        steps = self._fit.steps
        try:
            steps.function = function
            execution = steps.take(*args)
            logs = self._fit.execute(execution)
        except BaseException as error:
            steps.fail()
            self._stop(error)
            raise
        if not execution.batches:
            raise StopIteration
        return steps.result(logs)


class _Metrics(keras.callbacks.Callback):  # type: ignore[misc]
    """Adds the guard's metrics to an epoch's logs, before any logger sees them."""

    def __init__(self, get: Callable[[Any], Mapping[str, float]]) -> None:
        super().__init__()
        self._get = get

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs.update(self._get(logs))


class _Fit:
    """The steps of one ``fit``."""

    def __init__(self, guard: NanGuardCallback, state: GuardState, model: Any) -> None:
        train = state.train_state()
        assert isinstance(train, VariableState)
        self._guard, self._state, self._train, self.model = guard, state, train, model
        self._protects = guard._settings.on_nonfinite != "warn"
        self._adjustments = Adjustments(model, train.optimizers, protects=self._protects)
        train.variables = self._adjustments.variables
        self.steps = fit.steps_of(model, self._adjustments)
        state.why_no_replay = state.why_no_replay or not_replayed(self.steps.why_no_replay())
        self._number, self._rollbacks = 0, 0
        self._last_logs: Any = {}
        self.outcomes: set[bool] = set()
        """Whether each step of this epoch was kept."""
        self._has_warned = False

    def execute(self, execution: fit.Execution) -> Any:
        """Gives the logs of the last batch that was not skipped."""
        batches, together = execution
        if together is None or not self._try_together(together, len(batches)):
            for batch in batches:
                self._prepare()
                self._guarded(batch, functools.partial(self.steps.run, batch))
        return self._last_logs

    def _prepare(self) -> None:
        watch, counts = self._state.watch, self._state.reporter.counts
        if counts.rollbacks != self._rollbacks:  # They hold the losses of the steps now undone.
            self._rollbacks = counts.rollbacks
            self.model.reset_metrics()
        watch.apply_caps()
        caps = {id(self._train.optimizers[n]): rates[0] for n, rates in watch.caps.rates.items()}
        self._adjustments.variables.caps = caps
        if not (self._protects or self._has_warned) and self._adjustments.at_floor():
            self._has_warned = True
            warn_visibly(_AT_FLOOR)

    def _guarded(self, batch: Any, run: Callable[[], Any], count: int = 1) -> None:
        counts, losses = self._state.reporter.counts, RunningLosses(self.model)
        before = counts.skipped, counts.incidents
        again, arguments = self._again(batch)
        self._guard._begin(self._number, again, *arguments)
        self._number += count
        counts.steps += count - 1
        logs = run()
        self._guard._end(losses.of_step(logs))
        # Those of a skipped step would make TerminateOnNaN end the run.
        if is_kept := not self._protects or (counts.skipped, counts.incidents) == before:
            self._last_logs = logs
        self.outcomes.add(is_kept)

    def _try_together(self, items: list[Any], count: int) -> bool:
        """If anything goes bad it is all undone, so that only the bad batch need be skipped."""
        self._prepare()
        train, losses = self._train, RunningLosses(self.model)
        snapshot = train.snapshot(None)
        handles = [each.handle for each in snapshot.variables]

        def assign(tensors: list[Any]) -> Any:
            for handle, tensor in zip(handles, tensors, strict=True):
                train.variables.write(handle, tensor)
            return logs

        logs = None
        try:
            with Undo() as undo:
                train.before_call(undo)
                logs = self.steps.run_together(items)
            if any(map(is_bad, losses.of_step(logs).values())) or train.bad_variables(snapshot):
                return False
            after = list(map(train.variables.read, handles))
        finally:
            assign(snapshot.tensors)
        self._guarded(items[0], functools.partial(assign, after), count)
        return True

    def _again(self, batch: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """A function whose parameters give the parts of the batch their usual names."""
        is_split = type(batch) in (tuple, list) and 1 <= len(batch) <= 3

        def train_step(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
            own = type(batch)((x, y, sample_weight)[: len(batch)]) if is_split else x
            return losses_in(self.model, self.steps.run(own))

        return train_step, tuple(batch) if is_split else (batch,)
