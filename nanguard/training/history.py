"""A run's recent updates, and whether they show it blowing up. It is arithmetic on numbers alone.

A loss may be negative or near 0, so it has no scale of its own. The gradients' size has one, but a
change of data moves both. So a run has diverged only if the rate or the weights are implicated too.
"""

from __future__ import annotations

import collections
import copy
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .updates import Change, Diagnosis, Recent, Update

_KEPT, _WINDOW = 256, 128
_LAG = 10
"""An update joins the reference only so many steps later, or a steady climb would raise it."""
_RAISED, _SPIKE, _LONE_SPIKE = 2.0, 20.0, 50.0
"""Times the largest gradient in the reference. Rough but healthy runs reach about 7."""
_OUT_OF_SCALE, _JUMP = 10.0, 3.0
_LEAP = 0.15
"""The share by which one update changes the weights' sizes."""
_CALM_AGAIN, _NEW_NORMAL, _SETTLING_IN = 20, 50, 20
_MOST_OUTLIERS_IN_A_ROW = 3


class History:
    def __init__(self, weights: Sequence[float]) -> None:
        """``weights`` are their sizes before the first update."""
        self.updates = Recent(_KEPT)
        self._first_weights = weights
        self._reference = Recent(_WINDOW)
        self._gradients: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        self._losses: collections.deque[float] = collections.deque(maxlen=_WINDOW)
        """These two are the reference's, kept apart to be quick."""
        self._maturing: collections.deque[tuple[bytes, Any, float, float]] = collections.deque()
        """Each update's row, parts, gradient and loss."""
        self._count = self._raised_for = self._calm_for = self._outliers = 0
        self._slipping_for = 0
        """Updates for which a rising rate has cost much of what the run had learned."""
        self._top_gradient = self._top_rate = 0.0
        self._first_loss = self._mean_loss = math.nan
        self._best = math.inf, math.nan
        """The least that the loss's running mean has been, and the rate then."""
        self._jump: tuple[int, Update] | None = None
        """When the rate last leapt beyond any before it, and the update before that."""
        self.episode: Diagnosis | None = None

    def copy(self, later: History | None = None) -> History:
        """The outliers in a row that a ``later`` one has met still count."""
        other = copy.copy(self)
        other._outliers = (later or self)._outliers
        queues = (
            (k, v) for k, v in vars(self).items() if isinstance(v, (collections.deque, Recent))
        )
        vars(other).update({name: queue.copy() for name, queue in queues})
        return other

    def is_calm(self) -> bool:
        return not (self._raised_for or self._slipping_for or self.episode)

    def judge(self, update: Update) -> Diagnosis | None:
        """Before it is made. It gives one diagnosis for each episode."""
        if self.episode or not self._gradients:
            return None
        if self._is_spike(update, _SPIKE):
            return self._of_spike(update)
        if self._is_ruined(update):
            return self._diagnosis(update)
        return None

    def drop(self) -> bool:
        """Whether an outlier's update may be left out. Several in a row are the new data."""
        self._outliers += 1
        return self._outliers <= _MOST_OUTLIERS_IN_A_ROW

    def afresh(self) -> History:
        """For new data, of which the past says nothing."""
        return History(self.updates[-1].weights)

    def add(self, update: Update, diagnosis: Diagnosis | None) -> None:
        """Once it has been made, with what ``judge`` said of it."""
        self.episode, self._outliers = diagnosis or self.episode, 0
        rate, loss, row = update.rate, update.loss, update.row()
        if rate > _JUMP * self._top_rate > 0 and self._count > 4:  # A warm-up starts so.
            self._jump = self._count, self.updates[-1]
        if rate > self._top_rate:
            self._top_rate = rate
        if self._gradients and self._is_raised(update):
            self._raised_for, self._calm_for = self._raised_for + 1, 0
        else:
            self._raised_for, self._calm_for = 0, self._calm_for + 1
            self._maturing.append((row, update.parts, update.gradient, loss))
        self.updates.append(row, update.parts)
        self._count += 1
        if self._raised_for >= (_KEPT - 1 if self.episode else _NEW_NORMAL):
            raised = self._last(self._raised_for)
            self._maturing.extend((x.row(), x.parts, x.gradient, x.loss) for x in raised)
            self._raised_for = 0
        # A slow slide raises the reference with it, and so looks calm from step to step.
        if diagnosis or (self.episode and not self.episode.is_outlier and self._is_unwell(update)):
            self._calm_for = 0
        if self._calm_for >= _CALM_AGAIN:
            self.episode = None
        while len(self._maturing) > _LAG or len(self._maturing) > self._count // 2:
            self._mature(*self._maturing.popleft())
        if math.isfinite(loss):
            if math.isnan(self._first_loss):
                self._first_loss = self._mean_loss = loss
            self._mean_loss += 0.2 * (loss - self._mean_loss)
            if self._mean_loss < self._best[0]:
                self._best = self._mean_loss, rate
            best, rate_then = self._best
            has_slipped = self._mean_loss - best > (self._first_loss - best) / 4 > 0
            is_slipping = has_slipped and rate >= self._top_rate > 1.2 * rate_then
            self._slipping_for = self._slipping_for + 1 if is_slipping else 0

    def wild_rate(self) -> Diagnosis | None:
        """For trouble that another optimizer's history shows first."""
        is_wild = self.updates and self._has_wild_rate(self.updates[-1])
        return self._diagnosis(None)._replace(is_outlier=False) if is_wild else None

    def behind_fault(self) -> Diagnosis | None:
        """Whether the updates so far account for an overflow that has come after them."""
        if not self.updates:
            return None
        last = self.updates[-1]
        if self.episode and (self._raised_for or last.step == self.episode.updates[-1].step):
            return self.episode._replace(
                updates=[each for each in self.updates if each.step >= self.episode.since]
            )
        oldest = max(each.gradient for each in itertools.islice(self.updates, _LAG))
        has_climbed = last.gradient > 100 * oldest > 0 and self._growth(len(self.updates)) > 2
        is_steep = self._raised_for > 1 and self._has_run_away()
        if has_climbed or is_steep or self._growth(1) > _OUT_OF_SCALE:
            return self._diagnosis(None)
        return None

    def _is_unwell(self, update: Update) -> bool:
        is_slipping = bool(self._slipping_for) or update.rate < 0
        return is_slipping or self._is_worse_than_at_first(update.loss)

    def _mature(self, row: bytes, parts: Any, gradient: float, loss: float) -> None:
        self._reference.append(row, parts)
        self._gradients.append(gradient)
        if gradient > self._top_gradient:
            self._top_gradient = gradient
        if math.isfinite(loss):
            self._losses.append(loss)

    def _last(self, count: int) -> list[Update]:
        return [
            self.updates[n] for n in range(max(len(self.updates) - count, 0), len(self.updates))
        ]

    def _is_raised(self, update: Update) -> bool:
        """Gradients that grow while the loss falls are a run that is getting under way."""
        gradient, usual = update.gradient, self._gradients
        # Here and below, the latest in the reference mostly spares a pass over all of it.
        has_grown = not gradient <= _RAISED * usual[-1] and gradient > _RAISED * max(usual) > 0
        return (has_grown and not update.loss < self._mean_loss) or self._is_high(update.loss)

    def _is_high(self, loss: float, times: float = 1.0) -> bool:
        """``times`` is at least 1."""
        if not self._losses or loss <= (latest := self._losses[-1]) + abs(latest) / 2:
            return False
        most = max(self._losses)
        return loss > most + times * max(most - min(self._losses), abs(most) / 2)

    def _is_spike(self, update: Update, times: float) -> bool:
        if math.isnan(update.gradient):  # The loss must do, where the gradients are not seen.
            return self._is_high(update.loss, times) and self._is_worse_than_at_first(update.loss)
        # Gradients that have died away come back with no harm done.
        if not update.gradient > 3 * self._top_gradient > 0:
            return False
        if update.gradient <= times * max(self._gradients):
            return False
        if math.isnan(update.loss) or not self._losses:
            return True
        return self._is_high(update.loss) or -update.loss > times * max(map(abs, self._losses))

    def _is_worse_than_at_first(self, loss: float, by: float = 0.5) -> bool:
        first = self._first_loss
        return loss > first + by * max(abs(first), first - self._best[0])

    def _of_spike(self, update: Update) -> Diagnosis | None:
        usual = max(each.applied for each in self._reference)
        found = self._diagnosis(update)
        if found.is_outlier and found.updates[0] is update:
            times = _SPIKE if found.argument else _LONE_SPIKE
            is_ruinous = not update.applied <= times * usual and self._is_spike(update, times)
            return found if is_ruinous else None
        is_unchecked = not (update.applied <= _SPIKE * usual or found.is_outlier)
        if self._has_wild_rate(update):
            by = 2.0
        elif self._has_run_away() or (is_unchecked and self._is_still_growing(update)):
            by = 30.0 if self._count < _SETTLING_IN else 5.0
        else:
            return None
        has_no_sign = not update.loss > self._best[0]
        return found if has_no_sign or self._is_worse_than_at_first(update.loss, by) else None

    def _is_still_growing(self, update: Update) -> bool:
        """After a change of data, the first step is about the worst."""
        if not self._raised_for:
            return False
        first = self._last(self._raised_for)[0]
        return update.gradient > 5 * first.gradient or update.loss > 5 * abs(first.loss)

    def _has_run_away(self) -> bool:
        """The weights have grown by leaps since the loss or the gradients rose."""
        steps = self._raised_for + 1
        return self._growth(steps) > 1.5 and max(map(self._stride, range(min(steps, _LAG)))) > _LEAP

    def _is_ruined(self, update: Update) -> bool:
        """An optimizer such as Adam, or clipping, keeps a ruined run's gradients in bounds."""
        best, rate_then = self._best
        if update.rate < 0 < self._top_rate and self.updates[-1].rate < 0:
            return self._mean_loss - best > max(abs(best) / 2, (self._first_loss - best) / 100)
        if not self._is_worse_than_at_first(update.loss):
            return False

        def has_lasted(steps: int, by: float) -> bool:
            losses = [each.loss for each in (*self._last(steps - 1), update)]
            return len(losses) == steps and self._is_worse_than_at_first(min(losses), by)

        if self._has_wild_rate(update) and has_lasted(2, 0.5):
            return self._is_high(update.loss) or update.rate < 0
        has_learned = best < self._first_loss - 0.2 * abs(self._first_loss)
        if has_learned and update.rate >= max(self._top_rate, _JUMP * rate_then) > 0:
            return has_lasted(5, 0.5)
        # Many a run spikes at its start, and comes down within a few steps.
        steps = 8 if self._count < _SETTLING_IN else 4
        is_lasting = self._raised_for >= steps - 1 and has_lasted(steps, 1.0)
        worst = max(each.loss for each in (*self._last(self._raised_for), update))
        return is_lasting and self._is_worse_than_at_first(worst, 4) and self._has_run_away()

    def _has_wild_rate(self, update: Update) -> bool:
        has_jumped = self._jump is not None and self._count - self._jump[0] <= _NEW_NORMAL
        return has_jumped or update.rate < 0

    def _weights_before(self, steps: int) -> Sequence[float]:
        """As they were that many updates ago, or as long ago as is known."""
        if steps < len(self.updates):
            return self.updates[-steps - 1].weights
        return self._first_weights if self._count <= _KEPT else self.updates[0].weights

    def _growth(self, steps: int) -> float:
        """By what factor the weights have grown in so many updates, taking a middling tensor."""
        ratios = _ratios(self.updates[-1].weights, self._weights_before(steps))
        return float(np.quantile(ratios[ratios > 0], 0.75)) if ratios.any() else 1.0

    def _stride(self, steps_ago: int) -> float:
        """How far that update moved the weights' sizes, as a share of them."""
        ratios = _ratios(self._weights_before(steps_ago), self._weights_before(steps_ago + 1))
        return float(np.abs(ratios[ratios > 0] - 1).mean()) if ratios.any() else 0.0

    def _diagnosis(self, update: Update | None) -> Diagnosis:
        """``update`` is the one that is about to be made, if any is."""
        updates = [*self.updates, *([update] if update else [])]
        first = max(len(self.updates) - max(self._raised_for, update is None), 0)
        change, earlier, caps, onset = self._rate_change(updates, first)
        argument = self._odd_argument(updates, first)
        if argument is None and update and change is Change.NONE and not self._has_run_away():
            argument = self._odd_argument(updates, len(updates))  # What rose before it was noise.
        is_outlier = argument is not None or (
            change is not Change.JUMPED and self._is_lone(updates, first)
        )
        if is_outlier:
            onset = argument[0] if argument else first
        before = updates[max(onset - 1, 0)]
        return Diagnosis(
            is_outlier,
            before,
            updates[onset:],
            max(self._gradients, default=math.nan),
            change,
            earlier,
            caps,
            self._first_to_grow(before, updates[onset:]),
            argument and argument[1:],
        )

    def _rate_change(
        self, updates: list[Update], first: int
    ) -> tuple[Change, float, tuple[float, ...], int]:
        """Also the rate before it, safe rates, and where in ``updates`` the trouble began."""
        rates = [each.rate for each in updates]
        if rates[-1] < 0:
            onset = next(n for n, rate in enumerate(rates) if rate < 0)
            caps = tuple(map(max, zip(*(each.rates for each in updates), strict=False)))
            return Change.NEGATIVE, self._top_rate, tuple(max(0.0, cap) for cap in caps), onset
        for onset in range(min(first, len(rates) - 1), max(first - _NEW_NORMAL, 0), -1):
            is_early = self._count - len(self.updates) + onset <= 4
            if rates[onset] > _JUMP * rates[onset - 1] > 0 and not is_early:
                return Change.JUMPED, rates[onset - 1], updates[onset - 1].rates, onset
        first = max(min(first, len(self.updates) - self._slipping_for), 0)
        at_onset = updates[min(first, len(updates) - 1)]
        earlier = min(rates[max(first - _WINDOW, 0) : first + 1])
        if at_onset.rate > 1.2 * earlier:
            lowest = (
                min(at_onset.rate, _JUMP * self._best[1]) if self._best[1] > 0 else at_onset.rate
            )
            share = 0.2 * lowest / at_onset.rate
            return Change.ROSE, earlier, tuple(share * rate for rate in at_onset.rates), first
        # A rate that no longer explodes may still kill the units. So its steps must be small too.
        stride = self._stride(max(len(self.updates) - max(first, 1), 0))
        share = max(min(0.1, 0.02 / stride if stride else 1.0), 0.02)
        return Change.NONE, earlier, tuple(share * rate for rate in at_onset.rates), first

    def _odd_argument(self, updates: list[Update], first: int) -> tuple[int, int, float] | None:
        """Where in ``updates`` it came, its number, and how many times too large it was."""
        for place in range(max(first - 1, 0), min(first + 1, len(updates))):
            step = updates[place].step
            others = [each for each in self._reference if each.step != step] or updates[place + 1 :]
            times = _OUT_OF_SCALE / 2 if len(others) >= _LAG else _OUT_OF_SCALE
            for number, size in enumerate(updates[place].arguments):
                usual = max(
                    (x.arguments[number] for x in others if x.arguments[number:]), default=0
                )
                if size > times * usual > 0:
                    return place, number, size / usual
        return None

    def _is_lone(self, updates: list[Update], first: int) -> bool:
        """It came out of the blue, after an update that was like any other."""
        if first < 5 or first >= len(updates) or self._outliers:
            return False
        own, before = updates[first], updates[first - 1]
        is_rising = own.rate > before.rate >= max(each.rate for each in updates[:first])
        if is_rising or not (math.isnan(own.loss) or self._is_high(own.loss, _OUT_OF_SCALE)):
            return False
        ago = len(self.updates) - first
        strides = [self._stride(ago + each) for each in range(min(first, _SETTLING_IN))]
        is_usual = max(strides[:2]) <= 3 * max(strides[2:]) and strides[0] < 0.1
        has_usual_batch = any(own.arguments) and not own.parts
        return is_usual and self._is_spike(own, _SPIKE**2 if has_usual_batch else _SPIKE)

    def _first_to_grow(self, before: Update, updates: Sequence[Update]) -> int | None:
        calm = [each.gradients for each in self._reference if len(each.gradients)]
        usual = np.max(calm, 0) if len(set(map(len, calm))) == 1 else ()
        pairs = [(each.gradients, usual) for each in updates]
        for now, then in pairs + [(each.weights, before.weights) for each in updates]:
            if (ratios := _ratios(now, then)).any() and ratios.max() > _RAISED:
                return int(ratios.argmax())
        last = _ratios(self.updates[-1].weights, self._weights_before(len(updates)))
        return int(last.argmax()) if last.any() else None


def _ratios(now: Sequence[float], then: Sequence[float]) -> np.ndarray:
    """A tensor that began at or near 0, as a bias does, is measured against the others."""
    with np.errstate(over="ignore"):
        new, old = (np.nan_to_num(np.asarray(x, np.float32)).astype(float) for x in (now, then))
    if new.shape != old.shape or not (old > 0).any():
        return np.zeros(0)
    floor = np.median(old[old > 0]) / 4
    return np.where((new > 0) | (old > 0), np.maximum(new, floor) / np.maximum(old, floor), 0)
