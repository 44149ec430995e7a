"""A call that has ended, and whose verdicts the policy has yet to hear."""

from __future__ import annotations

import threading
from typing import Any

from ...base.patching import Undo
from ...report import NonFiniteError
from ...training.gauges import Sizes
from ...training.state import Damage
from .. import policy
from ..incidents import evidence as evidences
from ..incidents.evidence import Loss
from ..incidents.incident import Incident
from ..model_step import ModelStep
from ..policy import Seen
from ..replay import Outcome, not_replayed
from .verdicts import Check, Verdicts


class PastStep(ModelStep):
    def __init__(self, verdicts: Verdicts, loss: Loss, ending: Seen | None, *args: Any) -> None:
        super().__init__(*args)
        self.verdicts, self._loss, self.ending = verdicts, loss, ending
        self._is_unchecked = ending is Seen.END_ACCUMULATING
        self._thread, self._modes = threading.current_thread(), self._train.training_modes()
        self._preview: Incident | None = None
        self._call.is_late = True
        loss.drop_graph()

    def awaits_step(self) -> bool:
        return self._is_unchecked and not self.verdicts.is_cleared

    def has_failed(self) -> bool:
        return any(check.is_bad for check in self.verdicts.read())

    def is_another_threads(self) -> bool:
        return self._thread is not threading.current_thread() and self._thread.is_alive()

    def lost_an_argument(self) -> bool:
        return self._call.has_other_arguments()

    def settle(
        self, running: Undo, state: policy.State, *, amid_gathering: bool
    ) -> NonFiniteError | None:
        """Tells the policy all that the call would have told it, had it waited.

        It is ``amid_gathering`` in a later call that leaves its gradients for a later step.
        """
        checks, self.state, error = self.verdicts.read(), state, None
        self.verdicts.farewell.detach()
        self.verdicts.clean_up(checks)
        with running.part() as undo:
            if any(check.is_bad for check in checks):
                self._look_back(undo, amid_gathering and not self.awaits_step())
            for check in checks:
                try:
                    self._hear(check)
                except NonFiniteError as raised:
                    error = raised
        if self._drops() and self.awaits_step():
            self._train.zero_gradients()
        if self.ending and self._has_progressed():
            self._observe(Seen.PROGRESS)
        self._observe(self.ending or Seen.END)
        if self.verdicts.is_cleared:
            self._observe(Seen.CLEAR)
        return error

    def preview(self, running: Undo | None) -> Incident:
        """What can be told with no other rank and, without ``running``, with no replay."""
        if self._preview is not None:
            return self._preview
        self.verdicts.farewell.detach()
        if running is None:
            return Incident(self._call.step, evidences.of_nothing(), None, _NOT_YET)
        stop = next(check.stop for check in self.verdicts.read() if check.is_bad)
        with running.part() as undo:
            self._look_back(undo, amid_gathering=False)
            evidence = evidences.gather(self._call, self._loss, dict, Damage())
            found = Outcome(None) if evidence.obstacle else self._call.replay_solo(stop)
        self._preview = self._reporter.preview(self._call, evidence, found, _NOT_YET)
        return self._preview

    def _look_back(self, undo: Undo, amid_gathering: bool) -> None:
        call, train = self._call, self._train
        call.undo, earlier = undo, call.forbidden
        train.enter_training_modes(undo, self._modes)
        reason = train.why_no_late_replay(amid_gathering=amid_gathering)
        if not self.verdicts.protects and (
            not self.awaits_step() or train.bad_parameters(train.all_parameters())
        ):
            reason = "with sync=False and on_nonfinite='warn', its update has been made already"
        undo.add(setattr, call, "forbidden", earlier)
        call.forbidden = lambda: earlier() or not_replayed(reason)

    def _hear(self, check: Check) -> None:
        gauge = check.gauge
        sizes = gauge and Sizes.of(gauge.vector, gauge.count_of_numbers)
        if gauge and sizes and check.site is not None:
            if not self._drops():
                self._note_update(gauge.optimizer)
                self._judge_update(gauge.optimizer, sizes, check.site)
        elif check.is_bad:
            if self.state.stage not in policy.HAS_INCIDENT and not self._watch.due:
                self._fail(dict, check.stop)
        elif check.overflows:
            self._observe(Seen.OVERFLOW)
        elif gauge and sizes and not self._watch.due:
            self._judge_sizes(gauge.optimizer, sizes, gauge.rates)

    def _put_back(self) -> None:
        """The device has done it."""

    def _damage(self) -> Damage:
        """Under "warn", the weights are bad by now in any case."""
        is_own_doing = not (self.verdicts.protects or self.state.weights_are_bad)
        return Damage() if is_own_doing else super()._damage()


_NOT_YET = "The guard will report this step in full in its next call."
