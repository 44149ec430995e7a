"""One guarded call: what is checked as it runs, and what is done when it trips."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from .. import nest
from ..checks import scan
from ..errors import quoted
from . import damage, hooks, layers
from .incident import Incident, as_error
from .inquiry import Evidence
from .kit import Undo
from .recording import Buffers, Recording
from .replay import Outcome, Replay
from .scalers import Scaler
from .subject import Named

if TYPE_CHECKING:
    from .keeper import Keeper


class Call(hooks.Listener):
    def __init__(self, keeper: Keeper, step: int, recording: Recording | None) -> None:
        self._keeper, self._subject = keeper, keeper.subject
        self.step, self.recording, self.optimizers = step, recording, keeper.subject.optimizers
        self.incident: Incident | None = None
        self.is_dropped = self.has_updated = False
        self.output_sizes: dict[str, float] = {}
        self.gradient_sizes: dict[str, float] | None = None
        """``None`` unless this call is to be logged."""
        self._buffers = Buffers(self._subject)
        self._scalers = {id(each.scaler): each for each in keeper.scalers if each.is_on()}
        self._bad_losses: Named = {}
        self._losses: list[Any] = []
        self._fingerprint: Hashable = None
        self._reached = 0
        self._stepped: list[Any] = []
        self._undos: dict[int, Undo | None] = {}
        self._is_scaled = self._is_unchecked = self._overflowed = False

    def backward(self, losses: Sequence[Any]) -> None:
        self._is_unchecked = True
        if self._stepped:
            self._keeper.interleaves = True
        if not self._is_scaled:
            self._check_losses(losses)

    def scaled(self, scaler: Scaler, loss: Any) -> None:
        """The loss is looked at before it is scaled, which may well overflow."""
        self._scalers[id(scaler.scaler)], self._is_scaled = scaler, True
        self._check_losses([leaf.value for leaf in nest.walk(loss) if hasattr(leaf.value, "shape")])

    def unscaled(self, scaler: Scaler, gradients: Any, found_inf: Any) -> None:
        self._scalers[id(scaler.scaler)] = scaler
        self._reached += 1
        self._is_unchecked = False

        def named() -> Named:
            return {leaf.name: leaf.value for leaf in nest.walk(gradients, gradients=True)}

        if self._is_open():
            self._check(bool(found_inf) and scaler.is_at_floor(), named, self._reached)
        if found_inf:  # The program skips this step by itself.
            self._overflowed, self._keeper.is_spoiled = True, False

    def reaches_step(self, optimizer: Any) -> None:
        self._reached += 1
        self._keeper.has_seen_a_step = True
        if self._subject.kit and id(optimizer) not in self._undos and self._may_undo(optimizer):
            self._undos[id(optimizer)] = self._subject.kit.save(optimizer)

    def allows(self, optimizer: Any, scaler: Scaler | None) -> bool:
        keeper, subject = self._keeper, self._subject
        self._is_unchecked = False
        self._measure_gradients([optimizer])
        if self._is_open():
            # Where one backward pass serves several optimizers, none steps unless all can.
            together = scaler is None and not keeper.interleaves
            due = [o for o in self.optimizers if o is optimizer or (together and self._waits(o))]
            is_bad = self._has_bad_gradients(due)
            if is_bad and scaler and scaler.will_skip(optimizer) and not scaler.is_at_floor():
                is_bad, self._overflowed = False, True
            self._check(is_bad, lambda: subject.gradients(due), self._reached)
        self._stepped.append(optimizer)
        if keeper.is_spoiled:
            self.is_dropped = keeper.action == "skip"
        if self.is_dropped and subject.kit:
            subject.kit.dropped(optimizer)
        return not self.is_dropped

    def stepped(self, optimizer: Any) -> None:
        keeper, subject, kit = self._keeper, self._subject, self._subject.kit
        self.has_updated |= not self._overflowed
        self._undos.setdefault(id(optimizer), None)
        if kit is None:
            return
        is_bad = bool(subject.bad_parameters(kit.parameters(optimizer)))
        is_bad = is_bad or not subject.are_finite(kit.divisors(optimizer))
        was_ruined, keeper.is_ruined = keeper.is_ruined, keeper.inquiry.on_any_rank(is_bad)
        if keeper.is_ruined and not (was_ruined or keeper.is_spoiled or self.incident):
            found = damage.explain(subject, kit, optimizer, self.step) if is_bad else None
            report, finding = found or (scan({}), None)
            evidence = Evidence(report, suspicion=is_bad)
            outcome = "The update was applied, and skipping cannot undo it."
            self._record(evidence, lambda: Outcome(finding), outcome, fatal=True)

    def finish(self, result: Any, *, has_result: bool) -> None:
        """A call that took no step is judged by its gradients, or else by what it returned."""
        subject = self._subject
        if not self._is_open() or (self._reached and not self._is_unchecked and self.optimizers):
            return
        if self._is_unchecked and self.optimizers:
            self._measure_gradients(self.optimizers)
            due = [each for each in self.optimizers if self._waits(each)] or self.optimizers
            is_curable = any(not scaler.is_at_floor() for scaler in self._scalers.values())
            is_bad = not is_curable and self._has_bad_gradients(due)
            self._check(is_bad, lambda: subject.gradients(due), None)
        else:
            bad = subject.bad_results(result) if has_result and not self._overflowed else {}
            self._check(bool(bad), lambda: bad, None, by_results=True)

    def close(self, *, failed: bool) -> None:
        """Undoes a call that was dropped, and leaves the scalers ready for the next."""
        keeper, kit = self._keeper, self._subject.kit
        if self.is_dropped and kit is not None:
            self._buffers.restore()
            for undo in filter(None, self._undos.values()):
                undo()
            for parameter in self._subject.parameters(self.optimizers):
                kit.zero_gradient(parameter)
        elif (
            failed and keeper.action != "warn" and self._subject.bad_buffers(self._subject.slots())
        ):
            self._buffers.restore()  # The program met the bad value first, and may carry on.
        for scaler in self._scalers.values() if failed and self.incident else ():
            scaler.start_afresh()
        # The gradients that were gathered for the next step are incomplete without this call's.
        is_gathering = self._is_unchecked and bool(self.optimizers) and not failed
        is_bad = keeper.is_spoiled or self.incident is not None
        keeper.is_spoiled = is_bad and (is_gathering or (keeper.is_spoiled and not self._reached))

    def has_stepped_all(self) -> bool:
        return not any(map(self._waits, self.optimizers))

    def _is_open(self) -> bool:
        return self.incident is None

    def _waits(self, optimizer: Any) -> bool:
        return not any(each is optimizer for each in self._stepped)

    def _may_undo(self, optimizer: Any) -> bool:
        """Whether a trip may come after this step has begun, within the call."""
        keeper = self._keeper
        if keeper.action == "warn" or self.is_dropped:
            return False
        if "LBFGS" in type(optimizer).__name__:  # It runs the model again after each move.
            return True
        others_wait = any(o is not optimizer and self._waits(o) for o in self.optimizers)
        return others_wait if keeper.interleaves is None else keeper.interleaves

    def _has_bad_gradients(self, optimizers: Sequence[Any]) -> bool:
        if self._keeper.is_spoiled:  # What is in them has been reported.
            return False
        return not self._subject.are_finite([p.grad for p in self._subject.parameters(optimizers)])

    def _measure_gradients(self, optimizers: Sequence[Any]) -> None:
        if self.gradient_sizes is not None:
            named = self._subject.gradients(optimizers).items()
            self.gradient_sizes |= layers.by_layer((n.removesuffix(".grad"), g) for n, g in named)

    def _check_losses(self, losses: Sequence[Any]) -> None:
        kit = self._subject.kit
        for loss in losses if self._is_open() else ():
            if self._bad_losses:
                return
            self._losses = [loss]
            if not self._subject.are_finite([loss]):
                is_own = kit is not None and isinstance(loss, kit.tensor)
                self._bad_losses["loss"] = kit.copy(loss) if kit and is_own else loss
                # Now, while the graph still holds its tensors.
                self._fingerprint = kit.fingerprint(loss) if kit and is_own else None

    def _check(
        self, is_bad: bool, tensors: Callable[[], Named], stop: int | None, by_results: bool = False
    ) -> None:
        keeper, subject, kit = self._keeper, self._subject, self._subject.kit
        buffers = subject.bad_buffers(subject.slots()) if self._buffers.copies else {}
        if not keeper.inquiry.on_any_rank(bool(is_bad or buffers or self._bad_losses)):
            return
        recording, names = self.recording, subject.names()
        weights = {names[id(p)]: p for p in subject.bad_parameters(subject.all_parameters())}
        before = [*weights, *subject.bad_buffers(self._buffers.copies)]
        given = recording.tensors() if recording else {}
        given = {name: given[name] for name in scan(given).bad}
        report = scan({**given, **self._bad_losses, **weights, **buffers, **tensors()})
        if (
            kit
            and self._losses
            and not self._bad_losses
            and isinstance(self._losses[0], kit.tensor)
        ):
            self._fingerprint = kit.fingerprint(self._losses[0])
        suspicion = 4 * bool(given) + 2 * bool(self._bad_losses) + bool(report.bad)
        evidence = Evidence(report, self._fingerprint, self._obstacle(), suspicion)

        def replay() -> Outcome:
            assert recording is not None
            results = subject.bad_results if by_results else None
            scalers = list(self._scalers.values())
            return Replay(subject, self.step, stop).run(recording, self._buffers, scalers, results)

        self.is_dropped = keeper.action != "warn"
        was_damaged = keeper.inquiry.on_any_rank(bool(before))
        is_too_many = keeper.action == "skip" and keeper.in_a_row >= keeper.max_consecutive
        is_gone = keeper.action == "skip" and recording is not None and recording.is_donated()
        if was_damaged:
            where = quoted(before[0]) if before else "The model on another rank"
            outcome = f"{where} was bad before this step, so skipping it is no cure."
        elif is_too_many:
            outcome = (
                f"The {keeper.in_a_row} steps before it were skipped, which is max_consecutive."
            )
        elif is_gone:
            outcome = "It cannot be skipped either, since the state before it is gone."
        else:
            outcome = self._outcome(by_results)
        try:
            self._record(
                evidence, replay, outcome, was_damaged or is_too_many or is_gone, was_damaged
            )
        finally:
            if self.is_dropped:  # For the rest of the call, which may average them into a copy.
                self._buffers.restore()

    def _obstacle(self) -> str:
        if self.recording is None or not self._keeper.replays:
            return self._keeper.why_no_replay
        obstacle = self.recording.obstacle()
        return obstacle and f"The step was not replayed, because {obstacle}."

    def _outcome(self, by_results: bool) -> str:
        action = self._keeper.action
        if action == "warn":
            return "The step goes ahead, since on_nonfinite is 'warn'."
        if not self.optimizers:
            return "" if action == "raise" else "The step was skipped."
        if None in self._undos.values():
            return "An update from earlier in this call stands. No other was made."
        return f"{'The step was skipped. ' * (action == 'skip')}The weights were not updated."

    def _record(
        self,
        evidence: Evidence,
        replay: Callable[[], Outcome],
        outcome: str,
        fatal: bool,
        was_damaged: bool = False,
    ) -> None:
        keeper = self._keeper
        raises = keeper.action == "raise" or (fatal and keeper.action == "skip")
        # Under "warn", what an earlier fault has damaged goes on tripping the guard.
        is_sequel = was_damaged and keeper.action == "warn" and bool(keeper.in_a_row)
        self.incident = keeper.inquiry.investigate(
            self.step,
            evidence,
            replay,
            self.recording,
            outcome,
            in_a_row=bool(keeper.in_a_row),
            is_sequel=is_sequel,
            printed=not raises,
        )
        keeper.in_a_row += 1
        keeper.total += 1
        if raises:
            raise as_error(self.incident)
