"""A guard whose calls are begun and ended by a trainer's hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from .incident import Incident
from .keeper import Keeper, PathLike, Settings, Streak
from .subject import Subject


class TrainerGuard:
    """The options are those of ``nanguard.Guard``."""

    def __init__(
        self,
        on_nonfinite: str = "raise",
        *,
        replay: bool = True,
        max_consecutive: int = 10,
        dump_dir: PathLike | None = None,
        log: PathLike | None = None,
        log_every: int = 100,
    ) -> None:
        self._settings = Settings(
            on_nonfinite=on_nonfinite,
            replay=replay,
            max_consecutive=max_consecutive,
            dump_dir=dump_dir,
            log=log,
            log_every=log_every,
        )
        self._keeper: Keeper | None = None
        self._running: contextlib.ExitStack | None = None

    @property
    def incidents(self) -> list[Incident]:
        """As ``Guard.incidents``, for the present or the last run of the trainer."""
        return list(self._keeper.inquiry.history.incidents) if self._keeper else []

    def __getstate__(self) -> dict[str, Any]:
        """A trainer pickles its callbacks to start other processes."""
        return {**vars(self), "_keeper": None, "_running": None}

    def _start(self, model: Any, optimizers: Any, scaler: Any) -> Keeper:
        self._abandon()
        self._streak = Streak()
        subject = Subject(model, optimizers)
        self._keeper = Keeper(subject, self._settings, subject.adapt(scaler))
        return self._keeper

    def _begin(self, step: int, function: Callable[..., Any] | None, *args: Any) -> None:
        self._abandon()
        if self._keeper is not None:
            self._running = contextlib.ExitStack()
            self._running.enter_context(self._keeper.guarding(step, self._streak, function, args))

    def _end(self) -> None:
        running, self._running = self._running, None
        if running is not None and self._keeper is not None and self._keeper.call is not None:
            with running:
                self._keeper.call.finish(None, has_result=False)

    def _abandon(self, error: BaseException | None = None) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.__exit__(None if error is None else type(error), error, None)

    def _stop(self, error: BaseException | None = None) -> None:
        self._abandon(error)
        if self._keeper is not None:
            self._keeper.release()
