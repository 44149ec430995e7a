"""A guard whose calls are begun and ended by a trainer's hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..training.model_state import Subject
from .incidents.incident import Incident
from .state import Keeper, PathLike, Settings, Streak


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

    @property
    def incidents(self) -> list[Incident]:
        """As ``Guard.incidents``, for the present or the last run of the trainer."""
        return list(self._keeper.inquiry.history.incidents) if self._keeper else []

    def __getstate__(self) -> dict[str, Any]:
        """A trainer pickles its callbacks to start other processes."""
        return {**vars(self), "_keeper": None}

    def _start(self, model: Any, optimizers: Any, scaler: Any) -> Keeper:
        self._stop()
        self._streak = Streak()
        subject = Subject(model, optimizers)
        self._keeper = Keeper(subject, self._settings, subject.adapt(scaler))
        return self._keeper

    def _begin(self, step: int, function: Callable[..., Any] | None, *args: Any) -> None:
        if self._keeper is not None:
            self._keeper.end()  # A trainer may leave a batch without a word.
            self._keeper.begin(step, self._streak, function, args, {})

    def _end(self) -> None:
        if (keeper := self._keeper) is None or keeper.call is None:
            return
        try:
            keeper.call.finish(None, has_result=False)
        except BaseException as error:
            keeper.end(error)
            raise
        keeper.end()

    def _stop(self, error: BaseException | None = None) -> None:
        if self._keeper is not None:
            self._keeper.end(error)
            self._keeper.release()
