"""One call under ``sync=False``. The device skips a bad update, and the policy hears later."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..base import stack
from ..base.errors import warn_safely
from ..base.failures import optional
from ..base.patching import Undo
from ..report import NonFiniteError
from ..training import adapter as adapters
from ..training.adapter import TrainingAdapter
from ..training.flags import Flag, Flags
from ..training.scalers import ScalerAdapter
from ..training.state import Damage
from . import policy
from .incidents import evidence as evidences
from .incidents.incident import Incident
from .model_step import ModelStep
from .pending import PendingUpdate
from .policy import Seen, Stage
from .replay import Outcome, not_replayed
from .step import Step


class _Check(NamedTuple):
    """One whose verdict is still on the device."""

    is_bad: Flag
    overflows: Flag
    stop: int | None
    """The number of the step at which it was made."""
    hear: Callable[[bool, bool], None]


class LateStep(ModelStep):
    """While an earlier incident is being dealt with, it waits as any other step does."""

    def __init__(self, unsettled: list[LateStep], catch_up: Callable[[], None], *args: Any) -> None:
        """``catch_up`` settles those, and raises what came of them. This joins them at its end."""
        super().__init__(*args)
        assert self._train.adapter.flags is not None
        self._flags: Flags = self._train.adapter.flags
        self._unsettled, self._catch_up, self._checks = unsettled, catch_up, list[_Check]()
        self._is_bad: Flag = None
        """Whether any check so far has failed. Every later update of the call is then skipped."""
        self._backs_off: Flag = None
        self._protects = self._settings.on_nonfinite != "warn"
        self._skip = Undo()
        self._scaler: ScalerAdapter | None = None
        self._buffer_versions: list[int] = []
        self._unrestored: list[Any] = []
        self._read: Callable[[], list[bool]] | None = None
        self.is_cleared = False
        """Since its end, the program has taken or given up the update that it was gathering for."""
        self._preview: Incident | None = None

    # During the call

    def catch_up(self) -> None:
        try:
            self._catch_up()
        except NonFiniteError:  # This call is given up, as the one that failed would have been.
            self._train.restore(self._call.snapshot)
            self._observe(Seen.CLEAR)
            self._is_given_up = True
            raise

    def cleared(self, owner: Any) -> None:
        super().cleared(owner)
        for step in self._unsettled if self._owns(owner) else ():
            step.is_cleared = True

    def unscaled(self, scaler: Any, gradients: Any, found_inf: Any) -> None:
        """The program itself waits for a LossScaler's verdict."""
        self.catch_up()
        super().unscaled(scaler, gradients, found_inf)

    def step_requested(self, optimizer: Any, *, has_closure: bool) -> None:
        """No weights are copied: to put them back without waiting would cost a pass each time."""
        self._count_request()

    def _check_step(self, optimizer: Any, scaler: ScalerAdapter | None) -> None:
        self.catch_up()
        if self.state.stage is not Stage.HEALTHY:
            return super()._check_step(optimizer, scaler)
        if scaler is None:
            self._start_check(self._due(optimizer), self._requests)
        else:
            floor, skips = self._flag(scaler.floor_verdict()), scaler.skip_verdict(optimizer)
            self._start_check([optimizer], self._requests, floor, ~floor & self._flag(skips))
        self.skip(optimizer, scaler)

    def skip(self, optimizer: Any, scaler: ScalerAdapter | None) -> None:
        """Has the step that comes next left out, if a check has failed."""
        self._skip.close()
        if self._protects:
            self._scaler = scaler
            cleanup = self._flags.skip_if(self._skip, self._is_bad, optimizer, scaler)
            self._checks[-1] = _then(self._checks[-1], cleanup)

    def after_skip(self, optimizer: Any) -> None:
        self._skip.close()
        if (scaler := self._scaler) is not None:  # Bad batches would wear the scale down.
            self._scaler = None
            scaler.forgo_if(self._is_bad, optimizer, backs_off=self._backs_off)

    def step_taken(self, optimizer: Any) -> None:
        if self._is_bad is None:
            return super().step_taken(optimizer)
        self.after_skip(optimizer)
        self._moved.add(id(optimizer))
        (is_bad,) = self._agreed(self._flag(self._train.check_update(optimizer)))
        hear = functools.partial(self._hear_update, optimizer, stack.here(""))
        self._checks.append(_Check(is_bad, is_bad, self._requests, hear))

    def _check_at_end(self, has_result: bool) -> Seen:
        self.catch_up()
        return super()._check_at_end(has_result)

    def _check_accumulated(self, due: Sequence[Any]) -> None:
        if self.state.stage is not Stage.HEALTHY:
            return super()._check_accumulated(due)
        floors = [self._flag(each.floor_verdict()) for each in self._call.scalers.values()]
        floor = functools.reduce(operator.and_, floors) if floors else None
        self._start_check(due, None, floor, None if floor is None else ~floor)

    def _start_check(
        self,
        due: Sequence[Any],
        stop: int | None,
        is_at_floor: Flag = None,
        is_curable: Flag = None,
    ) -> None:
        """The last two are a scaler's. Bad gradients that it can cure are only an overflow."""
        train, loss = self._train, self._loss
        train.expect_masks()
        if is_curable is None:
            is_bad = self._flag(loss.is_known_bad or self._screen(due))
            overflows = backs_off = self._flag(False)
        else:
            others = self._flag(loss.is_known_bad or self._screen(()))
            gradients = self._flag(train.screen([], due, buffers=False))
            is_bad, overflows = others | (gradients & ~is_curable), gradients & is_curable
            backs_off = gradients & is_at_floor & ~others
        is_bad, self._backs_off = self._agreed(is_bad, backs_off)
        self._is_bad = is_bad if self._is_bad is None else is_bad | self._is_bad
        hear = functools.partial(self._hear, stop)
        self._checks.append(_Check(self._is_bad, overflows, stop, hear))
        self._put_back_buffers()

    def _flag(self, verdict: Any) -> Flag:
        return self._flags.of(verdict, next(self._train.near()))

    def _agreed(self, *flags: Flag) -> Sequence[Flag]:
        if not self._ranks.are_several():
            return flags
        return list(map(self._flag, self._flags.on_any_rank(flags, self._ranks.group)))

    def _put_back_buffers(self) -> None:
        """At each check, since the rest of the call may average them into a copy."""
        if self._protects and (buffers := self._call.snapshot.buffers):
            put_back, flag = self._flags.put_back_if, self._is_bad
            self._unrestored = [each for each in buffers if not put_back(flag, *each)]
            self._buffer_versions = self._train.buffer_versions()

    def _has_progressed(self) -> bool:
        return not self._checks and super()._has_progressed()

    def close(self) -> None:
        self._skip.close()
        super().close()
        if self._checks and self._read is None:
            if self._buffer_versions and self._buffer_versions != self._train.buffer_versions():
                self._put_back_buffers()
            self._modes = self._train.training_modes()
            self._loss.drop_graph()
            self._result = None
            flags = [flag for check in self._checks for flag in check[:2]]
            self._read = read = self._flags.fetch(flags)
            self._farewell = weakref.finalize(self, _tell_if_bad, read, self._call.step)
            self._unsettled.append(self)

    # After it

    def awaits_step(self) -> bool:
        return self.ending is Seen.END_ACCUMULATING and not self.is_cleared

    def has_failed(self) -> bool:
        """It waits for the call's own work on the device."""
        assert self._read is not None
        return any(self._read()[::2])

    def settle(self, running: Undo, state: policy.State) -> NonFiniteError | None:
        """Tells the policy all that the call would have told it, had it waited."""
        assert self._read is not None
        self._farewell.detach()
        verdicts, checks, error = self._read(), self._checks, None
        self.state, self._checks, self._read = state, [], None
        self._skip.close()
        with running.part() as undo:
            if any(verdicts[::2]):
                self._look_back(undo)
            self._moved = set()
            for check, *own in zip(checks, verdicts[::2], verdicts[1::2], strict=True):
                try:
                    check.hear(*own)
                except NonFiniteError as raised:
                    error = raised
        if self._drops() and self.awaits_step():
            self._train.zero_gradients()
        if self.ending and self._has_progressed():
            self._observe(Seen.PROGRESS)
        self._observe(self.ending or Seen.END)
        if self.is_cleared:
            self._observe(Seen.CLEAR)
        return error

    def preview(self, running: Undo) -> Incident:
        """What this rank can tell by itself, while the others may not be looking."""
        if self._preview is None:
            self._farewell.detach()
            assert self._read is not None
            stop = self._checks[self._read()[::2].index(True)].stop
            with running.part() as undo:
                self._look_back(undo)
                evidence = evidences.gather(self._call, self._loss, dict, Damage())
                found = Outcome(None) if evidence.obstacle else self._call.replay_solo(stop)
            self._preview = self._reporter.preview(self._call, evidence, found)
        return self._preview

    def _look_back(self, undo: Undo) -> None:
        call = self._call
        call.undo, call.is_late = undo, True
        self._train.enter_training_modes(undo, self._modes)
        if self._moved and not self._protects:
            reason = "with sync=False and on_nonfinite='warn', its update has been made already"
            call.forbidden = lambda: not_replayed(reason)

    def _hear(self, stop: int | None, is_bad: bool, overflows: bool) -> None:
        if is_bad and self.state.stage not in policy.HAS_INCIDENT:
            if self._protects:
                self._train.restore(self._call.snapshot._replace(buffers=self._unrestored))
            Step._fail(self, dict, stop)  # The device has put back the rest.
        elif overflows:
            self._observe(Seen.OVERFLOW)

    def _hear_update(self, optimizer: Any, site: stack.Site, is_bad: bool, _: bool) -> None:
        if not self._drops():
            self._note_update(optimizer)
            self._judge_update(optimizer, is_bad, site)

    def _damage(self) -> Damage:
        """Under "warn", the weights are bad by now in any case."""
        is_own_doing = self._call.is_late and not (self._protects or self.state.weights_are_bad)
        return Damage() if is_own_doing else super()._damage()


class UnreadUpdate(PendingUpdate):
    """For a step outside the guarded function, when only the device knows whether to drop it."""

    def __init__(self, adapter: TrainingAdapter, step: LateStep) -> None:
        super().__init__(adapter, step.optimizers, drops=False)
        self._step = step

    def allows_step(self, optimizer: Any, scaler: Any) -> bool:
        self._step.skip(optimizer, None if scaler is None else adapters.scaler(scaler))
        return super().allows_step(optimizer, scaler)

    def step_taken(self, optimizer: Any) -> None:
        self._step.after_skip(optimizer)


def _then(check: _Check, cleanup: Callable[[], None]) -> _Check:
    def hear(is_bad: bool, overflows: bool) -> None:
        if is_bad:
            cleanup()
        check.hear(is_bad, overflows)

    return check._replace(hear=hear)


def _tell_if_bad(read: Callable[[], list[bool]], step: int) -> None:
    with optional(f"the verdict on step {step} could not be read"):
        if any(read()[::2]):
            warn_safely(
                f"step {step}, the guard's last, had NaN or Inf. With sync=False, read "
                "guard.incidents after the last step to learn why"
            )
