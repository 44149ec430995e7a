"""Runs a recorded call again under the tracer, as far as the point at which it went wrong."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...base import stack as places
from ...base.errors import printable, quoted
from ...base.private import Unsupported
from ...checks import scan
from ...report.finding import Finding
from ...tensors import nest
from ...tracing.training import is_bad
from ...training import events, randomness
from ...training.model_state import Named, Subject, bad_tally
from ...training.recording import Buffers, Recording
from ...training.scalers import Scaler

if TYPE_CHECKING:
    from ...tracing.session import Harm


class Outcome(NamedTuple):
    finding: Finding | None
    note: str = ""
    is_deliberate: bool = False
    """The value is an Inf that the program wrote as such."""


class _Arrived(BaseException):
    """Not an Exception, which the program might catch."""


class Replay(events.Listener):
    """``stop`` is the number of the step to stop short of. Those before it are passed over."""

    is_replay = True

    def __init__(self, subject: Subject, step: int, stop: int | None = None) -> None:
        from ...tracing.options import Options
        from ...tracing.session import Session

        self.optimizers, self._subject = subject.optimizers, subject
        self._stop, self._reached = stop, 0
        self._session = Session(subject.model, Options.silent())
        self._session.set_step(step)
        self._harm: Harm | None = None
        self._is_scaled = self._is_deliberate = False

    def run(
        self,
        recording: Recording,
        buffers: Buffers,
        scalers: Sequence[Scaler] = (),
        results: Callable[[Any], Named] | None = None,
    ) -> Outcome:
        """Leaves all as it was. ``results`` picks the bad values from what the call returns."""
        try:
            outcome = self._run(recording, buffers, scalers, results)
        except Unsupported as error:
            return Outcome(None, f"The step was not replayed: {error}.")
        if outcome.finding is None and (summary := self._session.gaps.summary()):
            return Outcome(None, f"The replay found no culprit, but {summary}.")
        return outcome

    def _run(
        self,
        recording: Recording,
        buffers: Buffers,
        scalers: Sequence[Scaler],
        results: Callable[[Any], Named] | None,
    ) -> Outcome:
        from ...tracing.attach import attached

        subject, session = self._subject, self._session
        args, kwargs = recording.arguments()
        with contextlib.ExitStack() as stack:
            stack.callback(randomness.restore, randomness.capture(subject.kit))
            stack.callback(Buffers(subject).restore)
            if subject.kit is not None:
                parameters = subject.all_parameters()
                stack.enter_context(subject.kit.replaying(parameters, subject.optimizers))
            for context in (recording.modes(), *(scaler.set_aside() for scaler in scalers)):
                stack.enter_context(context)
            buffers.restore()
            randomness.restore(recording.random)
            stack.enter_context(self)
            stack.enter_context(contextlib.closing(session))
            stack.enter_context(attached(session))
            try:
                result = places.run_closure(lambda: recording.function(*args, **kwargs))
                if results is not None:
                    bad = results(result)
                    self._assess(bad, "was returned in {}", at_end=True)
                    made = (session.assess(tensor, name, "") for name, tensor in bad.items())
                    self._is_deliberate = bool(self._harm) and not any(made)
                self._assess_training(self.optimizers, "reached {}", at_end=True)
            except _Arrived:
                pass
            except Unsupported:
                raise
            except Exception as error:
                self._harm = self._harm or session.crashes.harm_behind(error)
                if self._harm is None:
                    problem = printable(f"{type(error).__name__}: {error}"[:200])
                    return Outcome(None, f"The replay raised {problem}")
        if self._harm is None:
            return Outcome(None, "The fault did not repeat when the step was replayed.")
        return Outcome(_with_argument_named(self._harm.finding, recording), "", self._is_deliberate)

    def backward(self, losses: Sequence[Any]) -> None:
        if not self._is_scaled:
            self._assess_losses(losses)

    def scaled(self, scaler: Scaler, loss: Any) -> None:
        self._is_scaled = True
        self._assess_losses([leaf.value for leaf in nest.walk(loss)])

    def unscaled(self, scaler: Scaler, gradients: Any, found_inf: Any) -> None:
        if self._reach():
            named = {leaf.name: leaf.value for leaf in nest.walk(gradients, gradients=True)}
            self._assess(named, f"reached {{}} with the loss scale at {scaler.scale():g}")
            self._assess_training([], "")
            raise _Arrived

    def reaches_step(self, optimizer: Any) -> None:
        self._reach()

    def allows(self, optimizer: Any, scaler: Scaler | None) -> bool:
        if self._reached != self._stop:
            return False
        how = f"with the loss scale at {scaler.scale():g}" if scaler else "at the optimizer's step"
        self._assess_training([optimizer, *self.optimizers], f"reached {{}} {how}")
        raise _Arrived

    def _reach(self) -> bool:
        self._reached += 1
        return self._reached == self._stop

    def _assess_losses(self, losses: Sequence[Any]) -> None:
        for loss in losses:
            self._assess({"loss": loss}, "reached the loss")

    def _assess_training(self, optimizers: Sequence[Any], what: str, at_end: bool = False) -> None:
        subject = self._subject
        self._harm = self._harm or self._session.sent  # What comes back has lost its trail.
        self._assess(subject.bad_buffers(subject.slots()), "reached the buffer {}", at_end)
        self._assess(subject.gradients(optimizers), what, at_end)

    def _assess(self, tensors: Named, what: str, at_end: bool = False) -> None:
        for name, tensor in tensors.items():
            if self._harm is None and (is_bad(tensor) or isinstance(tensor, float)):
                harm = self._session.assess(tensor, name, what.format(name), any_inf=True)
                self._harm = harm.ending_at(None) if harm and at_end else harm


def _with_argument_named(finding: Finding, recording: Recording) -> Finding:
    """The tracer does not know the function's arguments."""
    from ...tracing.causes.rules import UNTRACED

    if UNTRACED not in finding.cause:
        return finding
    names = [
        name for name, stats in scan(recording.tensors()).bad.items() if stats == finding.output
    ]
    if len(names) != 1:
        return finding
    cause = finding.cause.replace(UNTRACED, f"the argument {quoted(names[0])}")
    return dataclasses.replace(finding, cause=cause)


def excuse(
    bad: Named, recording: Recording, replay: Callable[[], Outcome], excused: set[Hashable]
) -> bool:
    """Whether results hold only the -Inf by which a model rules out classes. It replays once."""
    if not bad or recording.obstacle() or not all(map(_is_partly_minus_inf, bad.values())):
        return False
    if any(s.min or s.max or s.num_nan for s in scan(recording.tensors()).bad.values()):
        return False  # An argument is bad, and is no mask.
    if (key := frozenset(bad)) not in excused and replay().is_deliberate:
        excused.add(key)
    return key in excused


def _is_partly_minus_inf(tensor: Any) -> bool:
    tally = bad_tally(tensor)
    return tally is not None and 0 < tally.finite == tally.numel - tally.neg_inf
