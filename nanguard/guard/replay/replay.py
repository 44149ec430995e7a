"""Runs a recorded call again under the tracer, as far as the point at which it went wrong."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...base import listeners, stack
from ...base.failures import pass_on_signals
from ...base.patching import Undo
from ...base.private import Unsupported
from ...base.ranks import Lockstep
from ...devices.protocol import Stats
from ...tensors import nest
from ...tracing.harm import Harm
from ...tracing.options import Options
from ...tracing.session import Session
from ...training import adapter as adapters
from ...training import attributes
from ...training.recording import Recording
from ...training.scalers import ScalerAdapter
from ...training.state import TrainState
from ...training.values import Named, gradients_in, is_bad
from .outcome import Outcome, replay_raised


class _Arrived(BaseException):
    """Not an Exception, which the program might catch."""


class _Abandoned(BaseException):
    """The ranks cannot go on with the replay together."""


class Replay(listeners.Listener):
    """``stop`` is the number of the step to stop short of. Those before it are passed over."""

    is_replay = True

    def __init__(
        self,
        train: TrainState[Any],
        step: int,
        stop: int | None,
        lockstep: Lockstep,
        bad_arguments: Mapping[str, Stats],
    ) -> None:
        self.optimizers, self._train, self._lockstep = train.optimizers, train, lockstep
        self._stop, self._requests = stop, 0
        self._session = session = Session(train.model, Options.silent())
        session.context.set_step(step)
        session.context.names.arguments = bad_arguments
        session.recorder.before_collective = self._vote
        self._harm: Harm | None = None
        self._is_scaled = self._is_deliberate = False

    def run(
        self,
        undo: Undo,
        recording: Recording,
        snapshot: Any,
        scalers: Mapping[int, ScalerAdapter],
        pick: Callable[[Any], Named],
    ) -> Outcome:
        train, session = self._train, self._session
        try:
            if train.optimizers:
                attributes.keep(undo, (module for _, module in train.modules()))
            train.rewind(undo, snapshot)
            for scaler in scalers.values():
                scaler.set_aside(undo)
            args, kwargs = recording.rewind(undo)
            listeners.listen(undo, self)
            session.start(undo)
            note = self._run(functools.partial(recording.function, *args, **kwargs), pick)
        except Unsupported as error:
            return Outcome(None, f"The step was not replayed: {error}.")
        if self._harm is not None:
            return Outcome(self._harm.finding, "", self._is_deliberate)
        if summary := session.context.gaps.summary():
            note = f"The replay found no culprit, but {summary}."
        return Outcome(None, note or "The fault did not repeat when the step was replayed.")

    def _run(self, function: Callable[[], Any], pick: Callable[[Any], Named]) -> str:
        """Says why it could not finish, if it could not."""
        adapter, session = self._train.adapter, self._session
        own = adapter and session.tracers.get(adapter.name)
        if self._lockstep.is_needed() and not (own and own.sees_ops) and adapter:
            return "The step was not replayed, because its collectives cannot be seen."
        try:
            bad = pick(stack.run_closure(function))
            self._assess(bad, "was returned in {}", at_end=True)
            made = (session.harms.of_tensor(tensor, name, "") for name, tensor in bad.items())
            self._is_deliberate = bool(bad and self._harm) and not any(made)
            self._assess_training(self.optimizers, "reached {}", at_end=True)
        except _Arrived:
            pass
        except (Exception, _Abandoned) as error:
            if adapter is not None and self._train.model is not None:
                adapter.recover(self._train.model)
            if isinstance(error, Unsupported):
                raise
            if isinstance(error, _Abandoned):
                self._harm = self._harm or session.harms.sent
                return f"The replay stopped, because {self._lockstep.why_over}."
            pass_on_signals(error)
            self._harm = self._harm or session.crashes.harm_behind(error)
            return replay_raised(error)
        return ""

    def before_backward(self, losses: Sequence[Any]) -> None:
        if not self._is_scaled:
            self._assess_losses(losses)

    def scaled(self, scaler: Any, loss: Any) -> None:
        self._is_scaled = True
        self._assess_losses([leaf.value for leaf in nest.walk(loss)])

    def unscaled(self, scaler: Any, gradients: Any, found_inf: Any) -> None:
        self._requests += 1
        if self._requests == self._stop:
            self._assess(gradients_in(gradients), f"reached {{}} {_scale_of(scaler)}")
            self._assess_training([], "")
            raise _Arrived

    def step_requested(self, optimizer: Any, *, has_closure: bool) -> None:
        self._requests += 1

    def allows_step(self, optimizer: Any, scaler: Any) -> bool:
        if self._requests != self._stop:
            return False
        how = "at the optimizer's step" if scaler is None else _scale_of(scaler)
        self._assess_training([optimizer, *self.optimizers], f"reached {{}} {how}")
        raise _Arrived

    def before_update(self, optimizer: Any) -> None:
        """An optimizer that the guard was not given must not step twice."""
        adapter = adapters.of(optimizer)
        for parameter in () if optimizer in self.optimizers else adapter.parameters(optimizer):
            adapter.drop_gradient(parameter)

    def _vote(self, collective: str) -> None:
        if not self._lockstep.all_are_at(collective):
            raise _Abandoned

    def _assess_losses(self, losses: Sequence[Any]) -> None:
        for loss in losses:
            self._assess({"loss": loss}, "reached the loss")

    def _assess_training(self, optimizers: Sequence[Any], what: str, at_end: bool = False) -> None:
        self._harm = self._harm or self._session.harms.sent  # What comes back has lost its trail.
        self._assess(self._train.bad_buffers(), "reached the buffer {}", at_end)
        self._assess(self._train.gradients(optimizers), what, at_end)

    def _assess(self, tensors: Named, what: str, at_end: bool = False) -> None:
        for name, tensor in tensors.items():
            if self._harm is None and (is_bad(tensor) or isinstance(tensor, float)):
                harm = self._session.harms.of_tensor(tensor, name, what.format(name), any_inf=True)
                self._harm = harm.ending_at(None) if harm and at_end else harm


def _scale_of(scaler: Any) -> str:
    return f"with the loss scale at {adapters.scaler(scaler).scale():g}"
