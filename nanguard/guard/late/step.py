"""One call that leaves its verdicts on the device."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ...base import stack
from ...report import NonFiniteError
from ...training.flags import Flag, Flags
from ...training.scalers import ScalerAdapter
from ..model_step import ModelStep
from ..policy import Seen, Stage
from .past import PastStep
from .verdicts import Check, Gauge, Verdicts


class LateStep(ModelStep):
    """While an earlier incident is being dealt with, it waits as any other step does."""

    def __init__(self, past: list[PastStep], catch_up: Callable[[], None], *args: Any) -> None:
        """``catch_up`` settles the ``past`` calls, and raises what came of them."""
        super().__init__(*args)
        assert self._train.adapter.flags is not None
        self._flags: Flags = self._train.adapter.flags
        self._past, self._catch_up, self._args = past, catch_up, args
        self._verdicts = Verdicts(self._flags, protects=self._settings.on_nonfinite != "warn")
        self._at_start = self._put_back_at = self._train.buffer_stamps()

    def cleared(self, owner: Any) -> None:
        super().cleared(owner)
        for step in self._past if self._owns(owner) else ():
            step.verdicts.is_cleared = True

    def unscaled(self, scaler: Any, gradients: Any, found_inf: Any) -> None:
        """The program itself waits for a LossScaler's verdict."""
        self._settle_past()
        super().unscaled(scaler, gradients, found_inf)

    def step_requested(self, optimizer: Any, *, has_closure: bool) -> None:
        """No weights are copied: to put them back without waiting would cost a pass each time."""
        self._count_request(optimizer)

    def step_taken(self, optimizer: Any) -> None:
        if not self._verdicts.checks:
            return super().step_taken(optimizer)
        self._verdicts.after_step(optimizer)
        self._note_update(optimizer)
        weights, verdict = self._train.weights_of(optimizer)
        is_bad, gauge = self._gauge(optimizer, verdict, (), weights)
        self._verdicts.checks.append(Check(is_bad, is_bad, self._requests, gauge, stack.here("")))

    def abandon(self) -> None:
        self._settle_past()
        super().abandon()

    def close(self) -> None:
        verdicts = self._verdicts
        verdicts.disarm(self.optimizers)
        super().close()
        if verdicts.checks and not verdicts.is_sent():
            if self._put_back_at != self._train.buffer_stamps():
                self._put_back_on_device()
            verdicts.send(self._call.step)
            past = PastStep(verdicts, self._loss, self.ending, *self._args)
            past.function = self.function
            self._past.append(past)

    def _settle_past(self) -> None:
        try:
            self._catch_up()
        except NonFiniteError:  # This call is given up, as the one that failed would have been.
            self._put_back()
            self._observe(Seen.CLEAR)
            self._is_given_up = True
            raise

    def _check_step(self, optimizer: Any, scaler: ScalerAdapter | None) -> None:
        self._settle_past()
        if self.state.stage is not Stage.HEALTHY:
            return super()._check_step(optimizer, scaler)
        self._train.expect_masks()
        due, measured = self._due(optimizer), self._to_gauge(optimizer, scaler)
        if scaler is None:
            verdict = self._loss.is_known_bad or self._screen(due, optimizer)
            is_bad, gauge = self._gauge(optimizer, verdict, *measured)
            self._add(is_bad, no := self._flag(False), no, self._requests, gauge)
        else:
            floor, skips = self._flag(scaler.floor_verdict()), scaler.skip_verdict(optimizer)
            gradients, gauge = self._gauge(optimizer, False, *measured)
            self._add_scaled(gradients, floor, ~floor & self._flag(skips), self._requests, gauge)
        self._verdicts.arm(optimizer, scaler)

    def _check_at_end(self, has_result: bool) -> Seen:
        self._settle_past()
        return super()._check_at_end(has_result)

    def _check_accumulated(self, due: Sequence[Any]) -> None:
        if self.state.stage is not Stage.HEALTHY:
            return super()._check_accumulated(due)
        floors = [self._flag(each.floor_verdict()) for each in self._call.scalers.values()]
        self._train.expect_masks()
        if floors:
            floor = functools.reduce(operator.and_, floors)
            gradients = self._flag(self._train.screen([], due, buffers=False))
            self._add_scaled(gradients, floor, ~floor, None, None)
        else:
            (is_bad,) = self._agreed(self._flag(self._loss.is_known_bad or self._screen(due)))
            self._add(is_bad, no := self._flag(False), no, None, None)

    def _gauge(
        self, optimizer: Any, verdict: Any, numbers: Sequence[Any], tensors: list[Any]
    ) -> tuple[Flag, Gauge]:
        vector = self._flags.gauge(verdict, numbers, tensors, self._train.near()[0], self._ranks)
        rates = self._train.adapter.rates(optimizer)
        return self._flag(vector[0] != 0), Gauge(optimizer, rates, len(numbers), vector)

    def _add_scaled(
        self,
        gradients: Flag,
        at_floor: Flag,
        is_curable: Flag,
        stop: int | None,
        gauge: Gauge | None,
    ) -> None:
        """Bad gradients that a scaler can cure are only an overflow."""
        others = self._flag(self._loss.is_known_bad or self._screen(()))
        is_bad, backs_off = others | (gradients & ~is_curable), gradients & at_floor & ~others
        is_bad, backs_off = self._agreed(is_bad, backs_off)
        self._add(is_bad, gradients & is_curable, backs_off, stop, gauge)

    def _add(
        self, is_bad: Flag, overflows: Flag, backs_off: Flag, stop: int | None, gauge: Gauge | None
    ) -> None:
        self._verdicts.add(Check(is_bad, overflows, stop, gauge), backs_off)
        self._put_back_on_device()  # Now, since the rest of the call may average them into a copy.

    def _put_back_on_device(self) -> None:
        """A buffer that has changed, and that only the host can put back, costs a wait."""
        snapshot, flag = self._call.snapshot, self._verdicts.has_failed
        if not (self._verdicts.protects and snapshot.buffers):
            return
        if left := [each for each in snapshot.buffers if not self._flags.put_back_if(flag, *each)]:
            now, before = self._train.buffer_stamps(), self._at_start
            if any(now.get(s.identity()) != before.get(s.identity()) for s, _ in left) and flag:
                self._train.restore(snapshot._replace(buffers=left))
        self._put_back_at = self._train.buffer_stamps()

    def _flag(self, verdict: Any) -> Flag:
        return self._flags.of(verdict, self._train.near()[0])

    def _agreed(self, *flags: Flag) -> Sequence[Flag]:
        if not self._ranks.are_several():
            return flags
        return list(map(self._flag, self._flags.on_any_rank(flags, self._ranks.group)))

    def _has_progressed(self) -> bool:
        return not self._verdicts.checks and super()._has_progressed()
