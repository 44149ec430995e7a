"""One guarded call: what is checked as it runs, and how it is undone."""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from ..checks import scan
from ..tensors import nest
from ..training import events
from ..training.adapter import Undo
from ..training.model_state import Named
from ..training.recording import Buffers, Recording
from ..training.scalers import Scaler
from . import layers, policy
from .incidents.incident import Incident
from .replay.replay import Outcome, Replay, excuse

if TYPE_CHECKING:
    from .state import Keeper, Streak

_COMPLAINT = re.compile(r"\bnan\b|\binf\b|finite|between 0 and 1|invalid value", re.IGNORECASE)


class Call(events.Listener):
    def __init__(
        self, keeper: Keeper, step: int, streak: Streak, recording: Recording | None
    ) -> None:
        self.keeper, self.subject, self.optimizers = (
            keeper,
            keeper.subject,
            keeper.subject.optimizers,
        )
        self.step, self.streak, self.recording = step, streak, recording
        self.buffers = Buffers(self.subject)
        self.scalers = {id(each.scaler): each for each in keeper.scalers if each.is_on()}
        self.incident: Incident | None = None
        self.is_dropped = False
        self.result: Any = None
        self.loss: Any = None
        """The last, or a copy of the first that was bad."""
        self.has_bad_loss = False
        self.fingerprint: Hashable = None
        self.undos: dict[int, Undo | None] = {}
        """For each optimizer that has stepped, how to take that back, if it can be."""
        self.output_sizes: dict[str, float] = {}
        self.gradient_sizes: dict[str, float] | None = None
        """``None`` unless this call is to be logged."""
        self._reached = 0
        self._stepped: list[Any] = []
        self._is_scaled = self._is_unchecked = self._overflowed = self._has_updated = False
        self._is_incurable = False

    def backward(self, losses: Sequence[Any]) -> None:
        self._is_unchecked = True
        if self._stepped:
            self.keeper.interleaves = True
        if not self._is_scaled:
            self._check_losses(losses)

    def scaled(self, scaler: Scaler, loss: Any) -> None:
        """The loss is looked at before it is scaled, which may well overflow."""
        self.scalers[id(scaler.scaler)], self._is_scaled = scaler, True
        self._check_losses([leaf.value for leaf in nest.walk(loss) if hasattr(leaf.value, "shape")])

    def unscaled(self, scaler: Scaler, gradients: Any, found_inf: Any) -> None:
        self.scalers[id(scaler.scaler)] = scaler
        self._reached += 1
        self._is_unchecked, self.streak.takes_steps = False, bool(self.optimizers)

        def named() -> Named:
            return {leaf.name: leaf.value for leaf in nest.walk(gradients, gradients=True)}

        if self.incident is None:
            self._check(bool(found_inf) and scaler.is_at_floor(), named, self._reached)
        if found_inf:  # The program skips this step by itself.
            self._overflowed, self.keeper.is_spoiled = True, False

    def reaches_step(self, optimizer: Any) -> None:
        self._reached += 1
        self.streak.takes_steps = True
        if self.subject.kit and id(optimizer) not in self.undos and self._may_undo(optimizer):
            self.undos[id(optimizer)] = self.subject.kit.save(optimizer)

    def allows(self, optimizer: Any, scaler: Scaler | None) -> bool:
        keeper, subject = self.keeper, self.subject
        self._is_unchecked = False
        self._measure_gradients([optimizer])
        if self.incident is None:
            is_curable = scaler is not None and not scaler.is_at_floor()
            # Where one backward pass serves several optimizers, none steps unless all can.
            together = not (keeper.interleaves or is_curable)
            due = [o for o in self.optimizers if o is optimizer or (together and self._waits(o))]
            is_bad = self._has_bad_gradients(due)
            if is_bad and is_curable and scaler and scaler.will_skip(optimizer):
                is_bad, self._overflowed = False, True
            self._is_incurable = is_bad and not (is_curable or self.has_bad_loss)
            self._check(is_bad, lambda: subject.gradients(due), self._reached)
        self._stepped.append(optimizer)
        if keeper.is_spoiled:
            self.is_dropped = keeper.action == "skip"
        if self.is_dropped and subject.kit:
            subject.kit.dropped(optimizer)
            if scaler is not None:  # Bad batches would otherwise wear the scale down to nothing.
                backs_off = keeper.inquiry.on_any_rank(self._is_incurable)
                scaler.forgo(optimizer, backs_off=backs_off)
        return not self.is_dropped

    def stepped(self, optimizer: Any) -> None:
        keeper, subject, kit = self.keeper, self.subject, self.subject.kit
        self._has_updated |= not self._overflowed
        self.undos.setdefault(id(optimizer), None)
        if kit is None:
            return
        is_bad = not subject.is_sound(kit.parameters(optimizer), kit.divisors(optimizer))
        was_ruined, keeper.is_ruined = keeper.is_ruined, keeper.inquiry.on_any_rank(is_bad)
        if keeper.is_ruined and not (was_ruined or keeper.is_spoiled or self.incident):
            policy.after_update(self, kit, optimizer, is_here=is_bad)

    def finish(self, result: Any, *, has_result: bool) -> Any:
        """A call that took no step is judged by its gradients, or else by what it returned."""
        subject, self.result = self.subject, result
        if self.incident or (self._reached and not self._is_unchecked and self.optimizers):
            return result
        if self._is_unchecked and self.optimizers:
            self._measure_gradients(self.optimizers)
            due = [each for each in self.optimizers if self._waits(each)] or self.optimizers
            is_curable = any(not scaler.is_at_floor() for scaler in self.scalers.values())
            is_bad = not is_curable and self._has_bad_gradients(due)
            self._check(is_bad, lambda: subject.gradients(due), None)
        else:
            bad = self._bad_results(result) if has_result and not self._overflowed else {}
            self._check(bool(bad), lambda: bad, None, by_results=True)
        if subject.kit is None and self.keeper.action == "skip":
            self.streak.last_result = self.result
        return self.result

    def crashed(self, error: Exception) -> None:
        """The program may have met a bad value before the guard did."""
        is_complaint = isinstance(
            error, (ValueError, RuntimeError, AssertionError, ArithmeticError)
        )
        if is_complaint and not (self.incident or self.keeper.inquiry.has_ranks()):
            is_bad = self.has_bad_loss or self.bad_arguments()
            if (is_bad or _COMPLAINT.search(str(error))) and not self.undos:
                policy.after_crash(self, error)

    def close(self, *, failed: bool) -> None:
        """Undoes a call that was dropped, and leaves the scalers ready for the next."""
        keeper, subject, kit = self.keeper, self.subject, self.subject.kit
        if self.is_dropped and kit is not None:
            self.buffers.restore()
            for undo in filter(None, self.undos.values()):
                undo()
            for parameter in subject.parameters(self.optimizers):
                kit.zero_gradient(parameter)
        elif failed and keeper.action != "warn" and subject.bad_buffers(subject.slots()):
            self.buffers.restore()  # The program may catch its error, and carry on.
        for scaler in self.scalers.values() if failed and self.incident else ():
            scaler.abandon_step()
        # The gradients that were gathered for the next step are incomplete without this call's.
        is_gathering = self._is_unchecked and bool(self.optimizers) and not failed
        is_bad = keeper.is_spoiled or self.incident is not None
        keeper.is_spoiled = is_bad and (is_gathering or (keeper.is_spoiled and not self._reached))
        if not (failed or is_bad) and (self._has_updated or not self.streak.takes_steps):
            self.streak.in_a_row = 0

    def has_stepped_all(self) -> bool:
        return not any(map(self._waits, self.optimizers))

    def bad_arguments(self) -> Named:
        given = self.recording.tensors() if self.recording else {}
        constants = self.streak.constants.arguments
        bad = (n for n, s in scan(given).bad.items() if s.num_nan or n not in constants)
        return {name: given[name] for name in bad}

    def replay(self, stop: int | None, results: Container[str] | None = None) -> Outcome:
        """``results`` names those that were bad, for a call that is judged by them."""
        assert self.recording is not None

        def pick(result: Any) -> Named:
            bad = self.subject.bad_results(result)
            return {name: value for name, value in bad.items() if name in (results or ())}

        again = Replay(self.subject, self.step, stop)
        return again.run(
            self.recording,
            self.buffers,
            list(self.scalers.values()),
            None if results is None else pick,
        )

    def _waits(self, optimizer: Any) -> bool:
        return not any(each is optimizer for each in self._stepped)

    def _may_undo(self, optimizer: Any) -> bool:
        """Whether a trip may come after this step has begun, within the call."""
        keeper = self.keeper
        if keeper.action == "warn" or self.is_dropped:
            return False
        if "LBFGS" in type(optimizer).__name__:  # It runs the model again after each move.
            return True
        others_wait = any(o is not optimizer and self._waits(o) for o in self.optimizers)
        return others_wait if keeper.interleaves is None else keeper.interleaves

    def _has_bad_gradients(self, optimizers: Sequence[Any]) -> bool:
        if self.keeper.is_spoiled:  # What is in them has been reported.
            return False
        return not self.subject.are_finite([p.grad for p in self.subject.parameters(optimizers)])

    def _bad_results(self, result: Any) -> Named:
        keeper, recording, constants = self.keeper, self.recording, self.streak.constants
        bad = self.subject.bad_results(result, constants.results)
        if recording is None:
            return bad
        may_replay = keeper.replays and not keeper.inquiry.has_ranks()

        def rerun(changed: Recording) -> Any:
            results: list[Any] = []

            def keep(result: Any) -> Named:
                results.append(result)
                return {}

            if may_replay and not recording.obstacle():
                scalers = list(self.scalers.values())
                Replay(self.subject, self.step).run(changed, self.buffers, scalers, keep)
            return next(iter(results), None)

        if self.subject.kit is None:
            bad = constants.removed_from(bad, result, recording, rerun)
        again = lambda: self.replay(None, bad)  # noqa: E731
        return {} if bad and may_replay and excuse(bad, recording, again, keeper.excused) else bad

    def _measure_gradients(self, optimizers: Sequence[Any]) -> None:
        if self.gradient_sizes is not None:
            named = self.subject.gradients(optimizers).items()
            self.gradient_sizes |= layers.by_layer((n.removesuffix(".grad"), g) for n, g in named)

    def _check_losses(self, losses: Sequence[Any]) -> None:
        kit = self.subject.kit
        for loss in losses:
            if self.incident or self.has_bad_loss:
                return
            self.loss, self.has_bad_loss = loss, not self.subject.are_finite([loss])
            if self.has_bad_loss and kit is not None and isinstance(loss, kit.tensor):
                # Now, while the graph still holds its tensors.
                self.loss, self.fingerprint = kit.copy(loss), kit.fingerprint(loss)

    def _check(
        self, is_bad: bool, tensors: Callable[[], Named], stop: int | None, by_results: bool = False
    ) -> None:
        subject = self.subject
        buffers = subject.bad_buffers(subject.slots()) if self.buffers.copies else {}
        if self.keeper.inquiry.on_any_rank(bool(is_bad or buffers or self.has_bad_loss)):
            self.is_dropped = self.keeper.action != "warn"
            try:
                bad = {**buffers, **tensors()}
                policy.before_update(
                    self, bad, lambda: self.replay(stop, bad if by_results else None)
                )
            finally:
                if self.is_dropped:  # For the rest of the call, which may average them into a copy.
                    self.buffers.restore()
