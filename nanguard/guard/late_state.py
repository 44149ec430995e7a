"""What a guard with ``sync=False`` also keeps: the calls whose verdicts it has yet to read."""

from __future__ import annotations

import functools
import threading
from typing import Any

from ..base import listeners
from ..report import NonFiniteError
from ..report.log import log
from ..report.render.document import Line
from ..training.model_state import ModelState
from .incidents.incident import Incident
from .late_step import LateStep, UnreadUpdate
from .pending import PendingUpdate
from .policy import Seen
from .settings import Settings
from .state import GuardState, Running
from .step import Step


def state_for(settings: Settings, model: Any, optimizer: Any, scaler: Any) -> GuardState:
    return (GuardState if settings.sync else LateState)(settings, model, optimizer, scaler)


class LateState(GuardState):
    _model: ModelState

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._require_skipping()
        self._model.expect_masks()
        self._unsettled: list[LateStep] = []
        self._error: NonFiniteError | None = None
        """One that came to light between calls, for the next to raise."""

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_unsettled": []}

    def settle(self) -> list[Incident]:
        """Often only one rank asks, to log or to save. So ranks report in the next call."""
        if not self._unsettled or listeners.is_replaying():
            return []
        with Running() as own:
            running = self._call_for(own)
            failed = [step for step in self._unsettled if step.has_failed()]
            if failed and self.reporter.ranks.are_several():
                return [step.preview(running) for step in failed]
            self._settle(running)
        if self._error is not None:
            log([Line(f"{self._error} The guard's next call will raise this.")])
        return []

    def release(self, *, has_failed: bool) -> None:
        try:
            if has_failed:
                self.settle()
            elif self._unsettled or self._error:
                with Running() as own:
                    self._catch_up(self._call_for(own))
        finally:
            super().release(has_failed=has_failed)

    def _call_for(self, own: Running) -> Running:
        """A replay needs what a call sets up. The program may have asked from within one."""
        if self.is_in_a_call():
            return self._running[threading.get_ident()]
        self._enter(own)
        self._end_pending()
        self._hook(own, listeners.Listener())
        return own

    def _new_step(self, running: Running, *parts: Any) -> Step:
        self._raise_held()
        self._require_skipping()  # A checkpoint that is loaded says whether it is fused.
        if any(map(LateStep.awaits_step, self._unsettled)):
            self._source.hear_clears(running, self._model.optimizers)
        catch_up = functools.partial(self._catch_up, running)
        return LateStep(self._unsettled, catch_up, self._plan, *parts)

    def _catch_up(self, running: Running) -> None:
        self._settle(running)
        self._raise_held()

    def _settle(self, running: Running) -> None:
        for step in self._unsettled.copy():
            step.has_failed()  # The wait comes first, so that a Ctrl-C in it loses nothing.
            try:
                self._unsettled.remove(step)
            except ValueError:  # Another thread has it.
                continue
            error = step.settle(running, self._state_for(step.function))
            self._error, self._carried = self._error or error, step.state
            step.function.in_a_row = step.state.in_a_row
            if (present := getattr(running, "step", None)) is not None:
                present.state = self._state_for(present.function)

    def _raise_held(self) -> None:
        if (error := self._error) is not None:
            self._error, self._carried = None, self._decide(self._carried, Seen.CLEAR).state
            self._model.zero_gradients()
            raise error

    def _new_pending(self) -> PendingUpdate | None:
        if self._unsettled and self._unsettled[-1].awaits_step():
            return UnreadUpdate(self._model.adapter, self._unsettled[-1])
        return super()._new_pending()

    def _end_pending(self) -> None:
        if self._pending is not None and self._pending.is_settled:
            for step in self._unsettled:
                step.is_cleared = True
        super()._end_pending()

    def _require_skipping(self) -> None:
        train = self._model
        if train is None or not train.optimizers or train.adapter.flags is None:
            raise ValueError(
                "sync=False needs a torch optimizer that can skip an update by itself, such as "
                "AdamW(..., fused=True)"
            )
        for optimizer in train.optimizers:
            train.adapter.flags.require_skipping(optimizer)
