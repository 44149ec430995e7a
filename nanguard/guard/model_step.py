"""One guarded call of a step that trains a model in place."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ..base.failures import optional
from ..base.stack import Site
from ..devices.protocol import Verdict
from ..report import NonFiniteError
from ..training import adapter as adapters
from ..training import discovery
from ..training.gauges import Number, Sizes
from ..training.history import History
from ..training.model_state import ModelState
from ..training.recording import MOST_WATCHED
from ..training.scalers import ScalerAdapter
from ..training.updates import Diagnosis, Update, update_of
from ..training.values import Named
from . import policy
from .copying import CopyPlan
from .incidents import evidence as evidences
from .policy import Seen, Stage
from .step import Step


class ModelStep(Step):
    _train: ModelState

    def __init__(self, plan: CopyPlan, *args: Any) -> None:
        super().__init__(*args)
        self._plan, self.optimizers = plan, self._train.optimizers
        self._waiting = {id(each): each for each in self.optimizers}
        """The optimizers whose steps have not yet been allowed or refused."""
        self._moved: set[int] = set()
        """Those that may have written the weights."""
        self._updates: dict[int, tuple[Update, Diagnosis | None]] = {}
        """Those that have been judged and are being made, by the optimizer's number."""
        self._is_unchecked = self._is_stepping = self._has_updated = self._needs_backoff = False

    def before_backward(self, losses: Sequence[Any]) -> None:
        self._is_unchecked, self._is_stepping = True, False
        self._plan.saw_backward(after_a_step=len(self._waiting) < len(self.optimizers))
        self._see(losses)

    def clipped(self, factor: Any) -> None:
        if self._is_stepping:  # By a hook of the optimizer's, after its gradients were measured.
            self._watch.clips_later = True
        else:
            self._watch.clipped_by = factor

    def unscaled(self, scaler: Any, gradients: Any, found_inf: Any) -> None:
        self._is_unchecked, self.function.takes_steps = False, bool(self.optimizers)
        super().unscaled(scaler, gradients, found_inf)

    def cleared(self, owner: Any) -> None:
        """A program that clears the gradients has given up a spoiled update by itself."""
        if self._owns(owner):
            self._observe(Seen.CLEAR)

    def step_requested(self, optimizer: Any, *, has_closure: bool) -> None:
        self._count_request(optimizer)
        snapshot, key = self._call.snapshot, id(optimizer)
        others_wait = len(self._waiting) > (key in self._waiting)
        if not self._plan.needs_copy(optimizer, has_closure, others_wait):
            return
        can_restore = self._settings.on_nonfinite != "warn" and not self._drops()
        if can_restore and key not in self._moved and key not in snapshot.optimizers:
            with optional("the weights could not be copied, so this update cannot be undone"):
                self._train.include(snapshot, optimizer)

    def allows_step(self, optimizer: Any, scaler: Any) -> bool:
        own = None if scaler is None else adapters.scaler(scaler)
        self._is_unchecked, self._is_stepping = False, True
        self._waiting.pop(id(optimizer), None)
        if self._plan.has_moved_already(optimizer):
            self._moved.add(id(optimizer))
        self._watch.apply_caps()
        self._check_step(optimizer, own)
        self._observe(Seen.STEP)
        if not self._drops():
            return True
        self._train.adapter.note_refused(optimizer)
        if own is not None:  # Bad batches would otherwise wear the scale down to nothing.
            own.forgo(optimizer, backs_off=self._ranks.any(self._needs_backoff))
        return False

    def step_taken(self, optimizer: Any) -> None:
        self._plan.step_taken(optimizer)
        self._note_update(optimizer)
        weights, verdict = self._train.weights_of(optimizer)
        self._judge_update(optimizer, self._train.gauge(verdict, (), weights, self._ranks))

    def close(self) -> None:
        train, snapshot = self._train, self._call.snapshot
        if self._drops():
            train.restore(snapshot)
            train.zero_gradients(self._plan.spoiled(self.optimizers, self._waiting.keys()))
        elif not self.ending and self._settings.on_nonfinite != "warn" and self._bad_buffers():
            # The program may catch its error, and carry on.
            train.restore(snapshot._replace(optimizers={}))
        self._watch.apply_caps()  # So that a program which logs its rate logs the one in use.
        self._watch.scalers |= self._call.scalers
        self._plan.call_ended(has_stepped_all=not self._waiting)
        super().close()

    def _owns(self, owner: Any) -> bool:
        return isinstance(owner, self._train.adapter.model) or owner in self.optimizers

    def _count_request(self, optimizer: Any) -> None:
        if not self.function.takes_steps and (
            reason := discovery.why_unprotected(self._train.adapter, optimizer)
        ):
            self._reporter.cannot_protect(optimizer, reason)
        self._requests += 1
        self.function.takes_steps = True
        if self.state.stage is Stage.DROPPED and not (self._waiting or self._watch.due):
            self._observe(Seen.END)  # Each has lost one step, and this is a further update.

    def _note_update(self, optimizer: Any) -> None:
        self._is_stepping = False
        self._moved.add(id(optimizer))
        self._has_updated |= self.state.stage is not Stage.OVERFLOWED

    def _check_step(self, optimizer: Any, scaler: ScalerAdapter | None) -> None:
        if self.state.stage not in policy.GOING_WELL or self._watch.due:
            self._watch.take_numbers()
            if not self._is_suspect(self._due(optimizer)):
                return
        else:
            verdict = self._loss.is_known_bad or self._screen(self._due(optimizer), optimizer)
            numbers, gradients = self._to_gauge(optimizer, scaler)
            sizes = self._train.gauge(verdict, numbers, gradients, self._ranks)
            if not sizes.is_bad:
                self._loss.unread.clear()
                return self._judge_sizes(optimizer, sizes, self._train.adapter.rates(optimizer))
        is_curable = scaler is not None and not scaler.is_at_floor()
        due = [optimizer] if is_curable else self._due(optimizer)
        is_bad = self._has_bad_gradients(due)
        overflows = bool(is_bad and is_curable and scaler and scaler.will_skip(optimizer))
        self._needs_backoff = is_bad and not (is_curable or self._loss.is_bad)
        self._check(is_bad and not overflows, lambda: self._train.gradients(due), self._requests)
        if overflows:
            self._observe(Seen.OVERFLOW)

    def _due(self, optimizer: Any) -> list[Any]:
        """Where one backward pass serves several optimizers, none steps unless all can."""
        if not self._waiting:
            return [optimizer]
        due = self._plan.partners(optimizer, self._waiting.keys()) | {id(optimizer)}
        return [each for each in self.optimizers if id(each) in due]

    def _is_suspect(self, optimizers: Sequence[Any]) -> bool:
        """All that a healthy step needs, with one wait for its device and one vote."""
        if self.state.stage in policy.HAS_INCIDENT or self._watch.due:
            return False
        due = () if self.state.stage in policy.LOST_EARLIER else optimizers
        verdict = self._loss.is_known_bad or self._screen(due)
        if not (is_suspect := self._train.on_any_rank(verdict, self._ranks)):
            self._loss.unread.clear()
        return is_suspect

    def _screen(self, optimizers: Sequence[Any], gauged: Any = None) -> Verdict:
        unread, has_buffers = self._loss.unread, bool(self._call.snapshot.buffers)
        if not (unread or has_buffers) and len(optimizers) == 1 and optimizers[0] is gauged:
            return False
        others = [each for each in optimizers if each is not gauged]
        return self._train.screen(unread, others, buffers=has_buffers)

    def _see(self, losses: Sequence[Any], *, scaled: bool = False) -> None:
        adapter, call = self._train.adapter, self._call
        for loss in self._loss.counted(losses, scaled=scaled):
            is_number = adapters.of_class(type(loss)) is adapter and math.prod(loss.shape) == 1
            number = adapter.number(loss) if is_number else math.nan
            self._loss.add(loss, is_finite=type(number) is float and math.isfinite(number))
            self._watch.add_loss(call.step, number, call.snapshot.buffers)

    def _to_gauge(
        self, optimizer: Any, scaler: ScalerAdapter | None
    ) -> tuple[list[Number], list[Any]]:
        """The numbers that an update's history needs, and its gradients."""
        train, watch, recording = self._train, self._watch, self._call.recording
        if (number := self.optimizers.index(optimizer)) not in watch.histories:
            watch.before_call(self._call.step)  # A lazy module has its weights only now.
            first = train.gauge(False, (), train.weights_of(optimizer)[0], self._ranks)
            watch.histories[number] = History(first.peaks)
        floats = recording.floats if recording else []
        if recording and len(floats) != len(watch.arguments):
            watch.arguments = recording.names_of_floats()
        arguments = [*map(train.size_of, floats), *[0.0] * (MOST_WATCHED - len(floats))]
        is_raw = train.adapter.has_raw_gradients(optimizer)
        divisor = 1.0 if scaler is None else scaler.divisor(optimizer, is_raw=is_raw)
        gradients = list(map(train.adapter.gradient, train.adapter.parameters(optimizer)))
        return [*watch.take_numbers(), divisor, *arguments], gradients

    def _judge_sizes(self, optimizer: Any, sizes: Sizes, rates: tuple[float, ...]) -> None:
        """Of finite gradients. With a closure, only its first call's count."""
        if (number := self.optimizers.index(optimizer)) in self._updates:
            return
        is_raw = self._train.adapter.has_raw_gradients(optimizer)
        update = update_of(self._call.step, rates, sizes, is_raw=is_raw)
        if not self._call.is_late and (parts := self._watch.parts) and parts[0][0] != update.step:
            update = update._replace(parts=parts)
        if self._watch.clips_later or self._train.adapter.clips(optimizer):
            update = update._replace(applied=0.0)
        try:
            diagnosis, is_given_up = self._watch.judge(
                number, update, can_drop=not self._call.is_late
            )
        except NonFiniteError:
            self._observe(Seen.RUINOUS)
            self._is_given_up = True
            raise
        if is_given_up:
            if self._watch.first_buffers is not None:
                self._call.snapshot = self._call.snapshot._replace(
                    buffers=self._watch.first_buffers
                )
            self._observe(Seen.RUINOUS)
        else:
            self._updates[number] = update, diagnosis

    def _judge_update(self, optimizer: Any, sizes: Sizes, site: Site | None = None) -> None:
        """``site`` is that of the step, if the program has gone on since."""
        number = self.optimizers.index(optimizer)
        update, diagnosis = self._updates.pop(number, (None, None))
        # Weights that an update has made NaN by itself are no sign of growth.
        if update is not None and (diagnosis or not sizes.is_bad):
            self._watch.add(number, update.made(sizes.peaks), diagnosis)
        decision = self._observe(Seen.BAD_UPDATE if sizes.is_bad else Seen.SOUND_UPDATE)
        if decision.action is not None:
            evidence, found = evidences.of_update(self._call, optimizer, site)
            outcome = "The update was applied, and skipping cannot undo it."
            self._report(decision, evidence, lambda: found, outcome)

    def _check_at_end(self, has_result: bool) -> Seen:
        """A call that took no step is judged by its gradients, or else by what it returned."""
        if self.gathers():
            self._check_accumulated([*self._waiting.values()] or self.optimizers)
            return Seen.END_ACCUMULATING
        return Seen.END if self._requests and self.optimizers else super()._check_at_end(has_result)

    def _check_accumulated(self, due: Sequence[Any]) -> None:
        is_curable = any(not each.is_at_floor() for each in self._call.scalers.values())
        if self._is_suspect(() if is_curable else due):
            is_bad = not is_curable and self._has_bad_gradients(due)
            self._check(is_bad, lambda: self._train.gradients(due), None)

    def _fail(self, tensors: Callable[[], Named], stop: int | None) -> None:
        try:
            super()._fail(tensors, stop)
        finally:
            if self._drops():  # Now, since the rest of the call may average the state into a copy.
                self._put_back()

    def _put_back(self) -> None:
        self._train.restore(self._call.snapshot)

    def _drop(self, *, is_skipped: bool) -> tuple[str, bool]:
        if not self.optimizers:
            return super()._drop(is_skipped=is_skipped)
        if self._moved - self._call.snapshot.optimizers.keys():
            return "An update from earlier in this call stands. No other was made.", True
        return f"{'The step was skipped. ' * is_skipped}The weights were not updated.", True

    def _drops(self) -> bool:
        return policy.drops(self._settings, self.state)

    def gathers(self) -> bool:
        return self._is_unchecked and bool(self.optimizers)

    def _has_progressed(self) -> bool:
        return self._has_updated or not self.function.takes_steps

    def _has_stepped(self) -> bool:
        return bool(self._moved) or self._plan.is_moving()

    def _has_bad_gradients(self, optimizers: Sequence[Any]) -> bool:
        is_known = self.state.stage in policy.LOST_EARLIER
        return not is_known and self._train.has_bad_gradients(optimizers)

    def _bad_buffers(self) -> Named:
        return self._train.bad_buffers() if self._call.snapshot.buffers else {}
