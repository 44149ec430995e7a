"""A guard whose calls are begun and ended by a trainer's hooks."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ..base.patching import Undo
from ..training import discovery
from ..training.batches import Batches
from ..training.model_state import several
from .counts import Counts
from .incidents.incident import Incident
from .late import state_for
from .settings import PathLike, Settings
from .state import GuardState, Running
from .step import FunctionRecord


class TrainerGuard:
    """The options are those of ``nanguard.Guard``."""

    _state: GuardState | None = None
    _running: Running | None = None
    _listening: Undo | None = None

    def __init__(
        self,
        on_nonfinite: str = "raise",
        *,
        replay: bool = True,
        max_consecutive: int = 10,
        dump_dir: PathLike | None = None,
        log: PathLike | None = None,
        log_every: int = 100,
        sync: bool = True,
        rollbacks: int = 0,
        trials: bool = False,
        dump_weights: bool = False,
        on_incident: Callable[[Incident], object] | None = None,
    ) -> None:
        super().__init__()
        self._settings = Settings(
            on_nonfinite=on_nonfinite,
            replay=replay,
            max_consecutive=max_consecutive,
            dump_dir=dump_dir,
            log=log,
            log_every=log_every,
            sync=sync,
            rollbacks=rollbacks,
            trials=trials,
            dump_weights=dump_weights,
            on_incident=on_incident,
        )
        if not sync and (reason := self._why_it_waits()):
            raise ValueError(f"sync=False cannot be used here: {reason}")

    @property
    def incidents(self) -> list[Incident]:
        """As ``Guard.incidents``, for the present or the last run of the trainer."""
        return self._state.incidents() if self._state else []

    @property
    def warnings(self) -> list[Incident]:
        """As ``Guard.warnings``: signs that the run is blowing up, before any NaN or Inf."""
        return self._state.warnings() if self._state else []

    def metrics(self) -> dict[str, float]:
        """As ``Guard.metrics``. The trainer's loggers are given them too."""
        return self._state.metrics() if self._state else Counts().metrics()

    def __getstate__(self) -> dict[str, Any]:
        """A trainer pickles its callbacks to start other processes."""
        return {**vars(self), "_state": None, "_running": None, "_listening": None, "_owners": ()}

    def _why_it_waits(self) -> str:
        """Why ``sync=False`` cannot work with this trainer, if it cannot."""
        return ""

    def _start(
        self,
        model: Any,
        optimizers: Any,
        scaler: Any,
        owners: Sequence[Any],
        why_unprotected: str = "",
    ) -> GuardState:
        """A replay leaves the attributes of the ``owners`` as they were."""
        self._stop(goes_on=True)
        self._listen()
        self._function, self._owners, self._last_step = FunctionRecord(), owners, -1
        every = several(optimizers).values()
        reasons = [(x, why) for x in every if (why := discovery.why_unprotected(None, x))]
        reasons += [(model, why_unprotected)] if why_unprotected else []
        if reasons:  # A state with nothing to guard can still say so.
            self._state = state_for(
                dataclasses.replace(self._settings, sync=True), None, None, None
            )
            for each, reason in reasons:
                own = each if each is model else getattr(each, "optimizer", each)
                self._state.reporter.cannot_protect(own, reason)
        else:
            self._state = state_for(self._settings, model, optimizers, scaler)
        self._state.reporter.batches = self._batches
        return self._state

    def _listen(self) -> None:
        """To data loaders, whose workers are given their first indices as soon as they start."""
        if self._listening is None:
            self._listening, self._batches = Undo(), Batches()
            self._batches.watch(self._listening)
            weakref.finalize(self, self._listening.close).atexit = False

    def _begin(self, step: int, again: Callable[..., Any] | None, *args: Any) -> None:
        self._close()  # A trainer may leave a batch without a word.
        if (state := self._state) is not None and state.train_state().optimizers:
            self._running = running = Running()
            state.reporter.counts.steps += step != self._last_step
            self._last_step = step
            train, function = state.train_state(), self._function
            state.begin(running, step, function, train, again, (args, {}), self._owners)

    def _end(self, result: Any = None) -> None:
        try:
            if self._state is not None and self._running is not None:
                self._state.finish(self._running, result, has_result=bool(result))
        finally:
            self._close()

    def _stop(self, error: BaseException | None = None, *, goes_on: bool = False) -> None:
        try:
            if isinstance(error, Exception) and (step := getattr(self._running, "step", None)):
                step.crashed(error)
        finally:
            with Undo() as undo:
                if self._listening is not None and not goes_on:
                    undo.add(self._listening.close)
                    self._listening = None
                self._close()
                if self._state is not None:
                    self._state.release(has_failed=error is not None)
                    self._state.reporter.counts.tell()

    def _for_loggers(self) -> dict[str, float]:
        """Without settling the last step, which under ``sync=False`` would wait for it."""
        if (state := self._state) is None or not state.train_state().optimizers:
            return {}
        metrics = state.reporter.counts.metrics()
        return {f"nanguard/{name}": value for name, value in metrics.items()}

    def _close(self) -> None:
        if self._running is not None:
            self._running.close()
            self._running = None
