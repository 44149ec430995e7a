"""What a guard keeps from one call to the next, and how each call is begun and ended."""

from __future__ import annotations

import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from ..base import listeners
from ..base.failures import pass_on_signals, problem_of
from ..base.patching import Undo
from ..base.ranks import Ranks
from ..scaling import LossScaler
from ..training import adapter as adapters
from ..training import constants, events
from ..training.choice import state_of
from ..training.model_state import ModelState
from ..training.recording import Recording
from ..training.returned_state import ReturnedState
from ..training.state import TrainState
from ..training.variable_state import VariableState
from . import policy
from .copying import CopyPlan
from .incidents.incident import Incident
from .incidents.reporter import IncidentReporter
from .layers import LayerLog
from .model_step import ModelStep
from .pending import PendingUpdate
from .policy import Seen, Stage
from .replay import Call, not_replayed
from .returning_step import ReturningStep, Run
from .settings import Settings
from .step import FunctionRecord, Step
from .variable_step import VariableStep
from .watch import Watch

C = TypeVar("C", bound=Call)


class Running(Undo):
    """Everything that one call has changed. Closing it ends the call."""

    is_over = False
    step: Step
    log: LayerLog | None = None

    def forget(self) -> None:
        """The step refers back to this, and a cycle would keep the call's tensors alive."""
        vars(self).pop("step", None)
        self.log = None


class GuardState:
    def __init__(
        self,
        settings: Settings,
        model: Any,
        optimizer: Any,
        scaler: Any,
        reporter: IncidentReporter | None = None,
    ) -> None:
        """With a ``reporter``, it carries on the record of an earlier state."""
        self._settings, self._decide = settings, policy.for_guard(settings)
        self._train = train = state_of(model, optimizer)
        self._model = hooked = train if isinstance(train, ModelState) else None
        """The same, if its framework's training events can be heard."""
        self._scalers = [_checked(scaler, hooked)] if scaler is not None else []
        optimizers = train.optimizers if train else ()
        is_alone, near = not optimizers and settings.group is None, hooked.near if hooked else tuple
        self.ranks = Ranks(settings.group, alone=is_alone, near=near)
        self.reporter = reporter or IncidentReporter(settings, copy.copy(self.ranks))
        self.why_no_replay = not_replayed("" if settings.replay else "replay is off")
        self._carried = policy.State()
        self.watch = Watch(settings, train or ReturnedState(), self.reporter)
        """With no model it only counts the rollbacks, since each function has a run of its own."""
        self._runs: dict[ReturnedState, Run] = {}
        if settings.rollbacks and train is not None and not optimizers:
            raise ValueError("rollbacks needs the optimizer, or a step that returns its state")
        self._running: dict[int, Running] = {}
        """By thread."""
        self._pending: PendingUpdate | None = None
        self._copies_all, self._last_logged = False, -1
        self._plan = None if hooked is None else CopyPlan(hooked)
        if hooked is not None:
            self._source = events.source(hooked.adapter)
            self._gates = [self._source.gate(each) for each in optimizers]
        if train is not None and reporter is None:
            constants.note(train.constants(), "when the guard was made")

    def __getstate__(self) -> dict[str, Any]:
        """A guarded function is pickled to be sent to a worker. No call is running there."""
        return {**vars(self), "_running": {}, "_pending": None, "_runs": {}}

    def train_state(self) -> TrainState[Any]:
        """For one more function."""
        return self._train or ReturnedState()

    def is_in_a_call(self) -> bool:
        """On this thread. One whose end was interrupted again and again is ended now."""
        running = self._running.get(threading.get_ident())
        if running is not None and running.is_over:
            running.close()
        return running is not None and not running.is_over

    def begin(
        self,
        running: Running,
        number: int,
        function: FunctionRecord,
        train: TrainState[Any],
        again: Callable[..., Any] | None,
        arguments: tuple[tuple[Any, ...], Mapping[str, Any]],
        owners: Sequence[Any] = (),
    ) -> None:
        """``again`` can run the call again, and may set attributes of the ``owners``."""
        for listener in listeners.current():
            listener.call_begins(train.optimizers)
        call = self.new_call(Call, running, number, function, train)
        if again is not None:
            self._record(call, again, arguments, owners)
        call.snapshot = train.snapshot(call.recording)
        self.start(running, function, call, self._plan)

    def new_call(
        self,
        make: Callable[..., C],
        running: Running,
        number: int,
        function: FunctionRecord,
        train: TrainState[Any],
    ) -> C:
        """The first half of ``begin``. The call is then given its snapshot, and started."""
        self._enter(running)
        if self.watch.due:  # An interrupt came before it was done.
            self._roll_back(function)
        self.watch.before_call(number)
        self.reporter.retry_dumps()
        scalers = {}
        for each in self._scalers:
            if each.is_on():
                scalers[id(each.scaler)] = each
        call = make(train, number, scalers, self.reporter.ranks, running, self._obstacle)
        call.has_trials = self._settings.trials
        return call

    def start(
        self, running: Running, function: FunctionRecord, call: Call, plan: CopyPlan | None
    ) -> None:
        train, number = call.train, call.step
        self._end_pending()
        parts, state = (self._settings, self._decide, self.reporter), self._state_for(function)
        if plan is not None:
            step = self._new_step(running, plan, *parts, self.watch, function, call, state)
        else:
            train.before_call(running)
            step = self._step_of_values(running, function, call, state)
        running.step = step
        running.add(self._end, step, call)
        listeners.listen(running, step)
        if train.optimizers and self._model is not None:
            self._hook(running, step)
            if state.stage is Stage.SPOILED:
                self._source.hear_clears(running, train.optimizers)
        is_due = number % self._settings.log_every == 0 and number != self._last_logged
        if is_due and self.reporter.log is not None:
            self._last_logged = number
            running.log = LayerLog(running, train, number, self.reporter.log)

    def finish(self, running: Running, result: Any, *, has_result: bool = True) -> Any:
        if running.log is not None:
            running.log.finish(result)
        return running.step.finish(result, has_result=has_result)

    def warnings(self) -> list[Incident]:
        self.settle(explains=False)
        return list(self.reporter.warnings)

    def metrics(self) -> dict[str, float]:
        unreported, metrics = len(self.settle(explains=False)), self.reporter.counts.metrics()
        metrics["incidents"] += unreported
        metrics["skipped"] += unreported * (self._settings.on_nonfinite != "warn")
        return metrics

    def incidents(self) -> list[Incident]:
        unreported, kept = self.settle(explains=True), list(self.reporter.incidents.kept)
        steps = {each.step for each in kept[-1:]}  # Another thread may just have reported it.
        return kept + [each for each in unreported if each.step not in steps]

    def settle(self, *, explains: bool) -> list[Incident]:
        """Reads any verdicts that are still on a device. It gives those that it cannot report."""
        return []

    def catch_up(self, *, has_failed: bool) -> None:
        """As ``settle``, and it raises. Unless the run ``has_failed``, all ranks come to it."""

    def release(self, *, has_failed: bool) -> None:
        """For the end of a run."""
        try:
            self.catch_up(has_failed=has_failed)
        finally:
            self._end_pending()
            self._carried = self._carried._replace(stage=Stage.HEALTHY)

    def _enter(self, running: Running) -> None:
        running.add(self._leave, thread := threading.get_ident())
        self._running[thread] = running
        running.add(running.forget)

    def _hook(self, running: Running, listener: listeners.Listener) -> None:
        self._source.hear_passes(running)
        for gate in self._gates:
            gate.hold(running, listener)

    def _new_step(self, running: Running, plan: CopyPlan, *parts: Any) -> Step:
        return ModelStep(plan, *parts)

    def _step_of_values(
        self, running: Running, function: FunctionRecord, call: Call, state: policy.State
    ) -> Step:
        """For a call whose training events cannot be heard."""
        train, parts = call.train, (self._settings, self._decide, self.reporter)
        # Each rank would judge its own loss, and they must act alike.
        if isinstance(train, ReturnedState) and not self.reporter.ranks.are_several():
            run = self._run_of(train)
            given = run.enter(call.step, call.snapshot.recording)
            run.watch.used = self.watch.used
            running.add(self._count_rollbacks, run.watch)
            return ReturningStep(run, given, *parts, run.watch, function, call, state)
        kind = VariableStep if isinstance(train, VariableState) else Step
        return kind(*parts, self.watch, function, call, state)

    def _run_of(self, train: ReturnedState) -> Run:
        if train not in self._runs:
            new_watch = functools.partial(Watch, self._settings, reporter=self.reporter)
            self._runs[train] = Run(train, new_watch)
        return self._runs[train]

    def _count_rollbacks(self, watch: Watch) -> None:
        self.watch.used = max(self.watch.used, watch.used)

    def _state_for(self, function: FunctionRecord) -> policy.State:
        state, in_a_row = self._carried, function.in_a_row
        return state if state.in_a_row == in_a_row else state._replace(in_a_row=in_a_row)

    def _record(
        self, call: Call, again: Callable[..., Any], arguments: Any, owners: Sequence[Any]
    ) -> None:
        train, settings = self._model, self._settings
        if train is None:  # The arguments are state, so this is protection too.
            call.recording = Recording(None, again, *arguments, copy_all=self._copies_all)
        elif settings.replay or settings.dump_dir:
            # Programs with several optimizers freeze one model while they train the other.
            toggled = train.parameters(train.optimizers) if len(train.optimizers) > 1 else []
            owners = owners if train.optimizers else ()
            try:
                call.recording = Recording(
                    train.adapter,
                    again,
                    *arguments,
                    toggled=toggled,
                    owners=owners,
                    copy_all=self._copies_all,
                )
            except Exception as error:
                pass_on_signals(error)
                call.unrecorded = not_replayed(f"copying its arguments raised {problem_of(error)}")

    def _obstacle(self) -> str:
        """On another thread than the call's, a replay might wait for the very worker it runs on."""
        is_shared = self._train and self._train.optimizers and len(self._running) > 1
        if is_shared or threading.get_ident() not in self._running:
            return self.why_no_replay or not_replayed("another thread is using the model")
        return self.why_no_replay

    def _end(self, step: Step, call: Call) -> None:
        function = step.function
        self._carried = self._decide(step.state, step.ending or Seen.END).state
        function.in_a_row = self._carried.in_a_row
        if recent := self.reporter.batches.recent:  # For a call that is judged late.
            call.batches = recent
            if step.ending is not Seen.END_ACCUMULATING:
                self.reporter.batches.spend()
        step.close()
        if self.watch.due:
            self._roll_back(function)
        self._copies_all |= call.recording is not None and call.recording.lost_an_argument()

    def _roll_back(self, function: FunctionRecord) -> None:
        self.watch.roll_back()
        self._carried, function.in_a_row = policy.State(), 0

    def _leave(self, thread: int) -> None:
        try:
            self._end_pending()
            if (pending := self._new_pending()) is not None:
                self._pending = pending
                pending.start()
                pending.lasts_no_longer_than(self)
        finally:
            self._running.pop(thread, None)
        self.reporter.deliver()

    def _new_pending(self) -> PendingUpdate | None:
        if self._carried.stage is not Stage.SPOILED or (train := self._model) is None:
            return None
        drops = policy.drops(self._settings, self._decide(self._carried, Seen.STEP).state)
        return PendingUpdate(train.adapter, train.optimizers, drops=drops)

    def _end_pending(self) -> None:
        if (pending := self._pending) is not None:
            if pending.is_settled:
                self._carried = self._decide(self._carried, Seen.CLEAR).state
            pending.end()
            self._pending = None


def _checked(scaler: Any, train: ModelState | None) -> Any:
    if not (isinstance(scaler, LossScaler) or (train and isinstance(scaler, train.adapter.scaler))):
        raise TypeError(
            "scaler must be a nanguard.LossScaler, or a GradScaler of the model's framework, "
            f"not {type(scaler).__name__}"
        )
    return adapters.scaler(scaler)
