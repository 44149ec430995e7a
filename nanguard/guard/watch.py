"""Follows a run from update to update, warns when it blows up, and takes it back."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..checks import scan
from ..report import storage
from ..report.finding import Finding
from ..report.log import log
from ..report.render.document import Line
from ..tensors import frameworks
from ..training.gauges import Number
from ..training.history import History
from ..training.scalers import ScalerAdapter
from ..training.state import TrainState
from ..training.updates import Change, Diagnosis, Update
from .incidents import incident as incidents
from .incidents.incident import Incident
from .incidents.reporter import IncidentReporter
from .journal import Journal
from .settings import Settings
from .snapshots import Kept, Snapshots

_MARGIN = 3
"""Steps. The cause comes before the first sign, so a snapshot just before that may be spoiled."""
_ON_TRIAL = 50
"""Updates. If the run fails again so soon after a rollback, that snapshot is passed over."""


_MOST_PARTS = 256


class Caps(NamedTuple):
    rates: Mapping[int, Sequence[float]] = {}
    """For each parameter group, by the number of the optimizer."""
    reason: str = ""


class Watch:
    """Histories go by the number of the optimizer. A step that returns its state has one, 0."""

    def __init__(
        self, settings: Settings, train: TrainState[Any], reporter: IncidentReporter
    ) -> None:
        self._settings, self._train, self._reporter = settings, train, reporter
        self.histories: dict[int, History] = {}
        self.loss: Number = math.nan
        """The sum of the losses that the next update is of."""
        self.parts: Sequence[tuple[int, Number]] = ()
        self._is_spent = True
        self.clipped_by: Number = 1.0
        self.clips_later = False
        """Gradients are clipped inside the optimizer's step, and so no spike is applied whole."""
        self.arguments: Sequence[str] = ()
        self.scalers: dict[int, ScalerAdapter] = {}
        self.caps, self.used = Caps(), 0
        self.due: Kept | None = None
        """The run goes back to this when the call ends."""
        self._snapshots = Snapshots(train) if settings.rollbacks else None
        self._updates, self._last_target = 0, (0, -_ON_TRIAL)
        self._last_free = -1
        self._outline = train.outline()
        self.first_buffers: Any = None
        """As the first call of the next update found them, in case that is dropped."""
        self._journal = Journal(reporter, settings.log_every)

    def __getstate__(self) -> dict[str, Any]:
        snapshots = self._snapshots and Snapshots(self._train)
        return {
            **vars(self),
            "_snapshots": snapshots,
            "due": None,
            "loss": math.nan,
            "parts": (),
            "first_buffers": None,
            "clipped_by": 1.0,
        }

    def before_call(self, step: int) -> None:
        self.apply_caps()
        if (outline := self._train.outline()) != self._outline:  # A parameter group has been added.
            self._outline, self.histories = outline, {}
            if self._snapshots is not None:
                self._snapshots.forget_after(Kept())
        if (snapshots := self._snapshots) is None or not self._train.has_state():
            return
        if self._updates:
            snapshots.reserve()
        if snapshots.is_due(self._updates) and all(map(History.is_calm, self.histories.values())):
            histories = {key: each.copy() for key, each in self.histories.items()}
            scalers = [(each.scaler, each.scaler.state_dict()) for each in self.scalers.values()]
            snapshots.take(step, self._updates, (histories, scalers))

    def add_loss(self, step: int, loss: Number, buffers: Any) -> None:
        if self._is_spent:
            self.clipped_by, self.first_buffers = 1.0, buffers if self._snapshots else None
        self.parts = [*(() if self._is_spent else self.parts[-_MOST_PARTS:]), (step, loss)]
        self.loss, self._is_spent = loss if self._is_spent else self.loss + loss, False

    def take_numbers(self) -> tuple[Number, Number]:
        """The loss, and what clipping has divided by. Both may serve another optimizer too."""
        self._is_spent = True
        return self.loss, self.clipped_by

    def apply_caps(self) -> None:
        """Before each update, since a scheduler may have written the rates afresh."""
        for number, rates in self.caps.rates.items():
            self._train.cap_rates(number, rates)

    def judge(
        self, number: int, update: Update, *, can_drop: bool
    ) -> tuple[Diagnosis | None, bool]:
        """Before it is made, or after if not ``can_drop``. Says also whether it is given up."""
        self._journal.add(number, update)
        history = self.histories[number]
        if (diagnosis := history.judge(update)) is None:
            return None, False
        if [each.step for each in self._reporter.warnings[-1:]] == [update.step] and number:
            return diagnosis, False  # An earlier optimizer has told of it.
        own, (number, diagnosis) = diagnosis, self._at_fault(number, diagnosis)
        is_alone = diagnosis.is_outlier and len(diagnosis.updates) == 1
        if not self._snapshots:
            cure = "take the run back" + ", and cap the rate" * self._can_cap(number, diagnosis)
            cure = "drop such an update" if is_alone else cure
            outcome = f"Every value is still finite, and the run goes on. rollbacks=3 would {cure}."
        elif is_alone and not history.drop():
            outcome = "So were the three before it. This is taken for new data, and is trained on."
            self._warn(number, diagnosis, update, outcome)
            self.histories[number] = history.afresh()
            return None, False
        elif is_alone and can_drop:
            outcome = "Its update was dropped, and the learning rate is as it was."
            self._warn(number, diagnosis, update, outcome)
            self._journal.dropped(update.step)
            self._reporter.counts.skipped += 1
            return diagnosis, True
        else:
            outcome = self._plan_rollback(number, diagnosis, is_free=is_alone and not can_drop)
        warning = self._warn(number, diagnosis, update, outcome)
        if self._snapshots and not self.due and self._settings.on_nonfinite == "raise":
            history.episode = own
            raise incidents.as_error(warning)
        return own, self.due is not None

    def add(self, number: int, update: Update, diagnosis: Diagnosis | None) -> None:
        self.histories[number].add(update, diagnosis)
        self._updates += 1
        self._reporter.counts.latest[number] = update._replace(parts=()) if update.parts else update

    def can_roll_back(self) -> bool:
        return self.used < self._settings.rollbacks

    def suspect(self) -> tuple[int, Diagnosis] | None:
        """What a fault may be a symptom of."""
        found = ((number, each.behind_fault()) for number, each in self.histories.items())
        return next((self._at_fault(number, each) for number, each in found if each), None)

    def _at_fault(self, number: int, diagnosis: Diagnosis) -> tuple[int, Diagnosis]:
        """The weights that one optimizer ruins spoil the gradients of all."""
        if diagnosis.argument is None and diagnosis.change in (Change.NONE, Change.ROSE):
            for other, history in self.histories.items():
                if other != number and (found := history.wild_rate()):
                    return other, found
        return number, diagnosis

    def reframe(self, incident: Incident, *, may_roll_back: bool) -> Incident:
        """Gives it its real cause, if that lies in the run."""
        from ..tracing.causes import runs

        self._journal.flush()
        if (suspect := self.suspect()) is None or not runs.may_be_symptom(incident.finding):
            return incident
        finding, outcome = (
            self._finding(*suspect, incident.step, incident.finding),
            incident.outcome,
        )
        if self._snapshots and may_roll_back:
            skip, self.due = self.due, None
            planned = self._plan_rollback(*suspect, is_free=False)
            outcome = planned if self.due else f"{planned} {outcome}"
            self._journal.went_back(incident.step, self.due)
            self.due = self.due or skip
        return dataclasses.replace(incident, finding=finding, outcome=outcome)

    def last_snapshot(self) -> Kept | None:
        return next(reversed(self._snapshots.kept()), None) if self._snapshots else None

    def plan_skip(self, step: int) -> str | None:
        """For a bad update that only the last snapshot can undo. ``None`` if it may not be used."""
        if (last := self.last_snapshot()) is None:
            return None
        # If the run is at fault, the rollback that follows will be counted.
        is_free = last.step != self._last_free or (self.can_roll_back() and bool(self.suspect()))
        if not (is_free or self.can_roll_back()):
            return None
        self.due, self._last_free, self.used = last, last.step, self.used + (not is_free)
        self._reporter.counts.rollbacks += not is_free
        self._journal.went_back(step, last)
        count = "" if is_free else f" (rollback {self.used} of {self._settings.rollbacks})"
        return f"The state before it was donated, so the run went back to step {last.step}{count}."

    def roll_back(self) -> Any:
        """Gives the old state, for a step that returns its own."""
        assert self.due is not None
        assert self._snapshots is not None
        state, (histories, scalers) = self.due.restore(), self.due.extra
        for scaler, saved in scalers:
            scaler.load_state_dict(saved)
        self.histories = {
            key: each.copy(self.histories.get(key)) for key, each in histories.items()
        }
        self._snapshots.forget_after(self.due)
        self._updates, self._is_spent, self.due = self.due.updates, True, None
        self.apply_caps()
        return state

    def _plan_rollback(self, number: int, diagnosis: Diagnosis, *, is_free: bool) -> str:
        assert self._snapshots is not None
        allowed, kept = self._settings.rollbacks, self._snapshots.kept()
        # Outliers that come more often than snapshots would otherwise undo all training for ever.
        is_free &= bool(kept) and kept[-1].step != self._last_free
        self._last_free = kept[-1].step if is_free else self._last_free
        if not (self.can_roll_back() or is_free):
            return f"No rollback is left, of {allowed}, so on_nonfinite applies."
        if not kept:
            return "There is no snapshot to go back to, so on_nonfinite applies."
        margin = 0 if diagnosis.is_outlier else _MARGIN
        early = [each for each in kept if each.step <= diagnosis.since - margin]
        failed, when = self._last_target
        if self._updates - when < _ON_TRIAL and not diagnosis.is_outlier:
            early = [each for each in early if each.step < failed]
        self.due = target = early[-1] if early else kept[0]
        self.used, self._last_target = self.used + (not is_free), (target.step, target.updates)
        self._reporter.counts.rollbacks += not is_free
        if diagnosis.is_outlier:
            rate = "left the learning rate as it was"
        elif self._can_cap(number, diagnosis):
            rate = f"capped the learning rate at {max(self._cap(number, diagnosis)):.2g}"
            if diagnosis.change is Change.NEGATIVE:
                rate = "holds the learning rate at 0, and so learns nothing, while it is negative"
        else:
            rate = "cannot reach the learning rate, so lower that yourself"
        count = "" if is_free else f" (rollback {self.used} of {allowed})"
        return f"Went back to step {target.step}, and {rate}{count}."

    def _can_cap(self, number: int, diagnosis: Diagnosis) -> bool:
        are_known = bool(diagnosis.caps) and all(map(math.isfinite, diagnosis.caps))
        return are_known and self._train.can_cap_rates(number)

    def _cap(self, number: int, diagnosis: Diagnosis) -> Sequence[float]:
        """One that has failed is lowered, whatever the history says."""
        earlier = self.caps.rates.get(number, ())
        rates = [min(new, old / 3) for new, old in zip(diagnosis.caps, earlier, strict=False)]
        rates += diagnosis.caps[len(rates) :]
        rates = [rate or max(rates) for rate in rates]  # A group may have yet to start.
        reason = f"the run diverged from step {diagnosis.since}"
        self.caps = Caps({**self.caps.rates, number: rates}, reason)
        return rates

    def _finding(
        self, number: int, diagnosis: Diagnosis, step: int, symptom: Finding | None
    ) -> Finding:
        from ..tracing.causes import runs

        layers, (first, *later) = self._train.layers(number), diagnosis.updates
        if diagnosis.is_outlier and first.parts and not self._reporter.ranks.are_several():
            worst, _ = max(first.parts, key=lambda part: abs(float(part[1])))
            diagnosis = diagnosis._replace(updates=[first._replace(step=worst), *later])
        return runs.finding_of(diagnosis, step, layers, self.arguments, symptom)

    def _warn(self, number: int, diagnosis: Diagnosis, update: Update, outcome: str) -> Incident:
        finding = self._finding(number, diagnosis, update.step, None)
        self._reporter.warn(warning := Incident(update.step, scan({}), finding, outcome))
        self._journal.warned(warning)
        self._journal.went_back(update.step, self.due)
        return warning

    def caps_as_data(self) -> dict[str, Any]:
        rates = [list(self.caps.rates.get(n, ())) for n in range(len(self._train.optimizers))]
        own = {"rate_caps": rates, "cap_reason": self.caps.reason, "rollbacks": self.used}
        return own if self.caps.rates else {}

    def caps_in(self, state: Mapping[str, Any]) -> tuple[Caps, int]:
        if "rate_caps" not in state:
            return Caps(), 0
        rates = storage.field(state, "rate_caps", list)
        is_nested = all(isinstance(own, list) for own in rates)
        if not is_nested or not all(
            type(x) in (int, float) and x >= 0 for own in rates for x in own
        ):
            raise ValueError("its 'rate_caps' are not lists of rates")
        if len(rates) != len(self._train.optimizers):
            raise ValueError(f"it has caps for {len(rates)} optimizers")
        by_number = {number: own for number, own in enumerate(rates) if own}
        reason, used = (
            storage.field(state, "cap_reason", str),
            storage.field(state, "rollbacks", int),
        )
        return Caps(by_number, reason), used

    def load_caps(self, caps: Caps, used: int) -> None:
        self.caps, self.used = caps, used
        self._reporter.counts.rollbacks = used
        if caps.rates and not frameworks.rank():
            most = max(rate for rates in caps.rates.values() for rate in rates)
            log([Line(f"The learning rate stays capped at {most:.2g}, because {caps.reason}.")])
