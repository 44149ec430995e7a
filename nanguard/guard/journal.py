"""Writes a run's history to its log, with the warnings and what was done about them."""

from __future__ import annotations

import math
import os
import weakref
from typing import Any

from ..base.failures import optional
from ..report.events import LogFile
from ..training.updates import Update
from .incidents import incident as incidents
from .incidents.incident import Incident
from .incidents.reporter import IncidentReporter
from .snapshots import Kept

_MOST_WAITING = 1000
"""Updates. One call may make any number, and ``log_every`` may be huge."""

_Waiting = dict[int, list[tuple[int, float, float, float]]]
_in_use: weakref.WeakSet[Journal] = weakref.WeakSet()


class Journal:
    def __init__(self, reporter: IncidentReporter, every: int) -> None:
        self._reporter, self._every = reporter, every
        self._waiting: _Waiting = {}
        self._periods: dict[int, int] = {}
        self._process: int | None = None
        # The end of a run must come before the start of one that resumes it.
        for earlier in list(_in_use):
            earlier.flush()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_waiting": {}, "_process": None}

    def add(self, number: int, update: Update) -> None:
        """Once for each update of that optimizer, whether or not it will be made."""
        if (file := self._reporter.log) is None:
            return
        if self._process != os.getpid():  # After a fork, what waits is the parent's to write.
            self._process, self._waiting = os.getpid(), {}
            weakref.finalize(self, _write_history, file, self._waiting, self._process)
            _in_use.add(self)
        rows = self._waiting.setdefault(number, [])
        rows.append((update.step, update.loss, update.gradient, update.rate))
        # Under accumulation, no update may fall on a multiple.
        period = update.step // self._every
        if period != self._periods.get(number) or len(rows) >= _MOST_WAITING:
            self._periods[number] = period
            self.flush()

    def flush(self) -> None:
        if self._waiting and (file := self._reporter.log) is not None:
            _write_history(file, self._waiting, self._process)

    def warned(self, warning: Incident) -> None:
        self._record("warning", **incidents.to_data(warning))

    def dropped(self, step: int) -> None:
        self._record("dropped", step=step)

    def went_back(self, step: int, to: Kept | None) -> None:
        if to is not None:
            self._record("rollback", step=step, to=to.step)

    def _record(self, kind: str, **fields: Any) -> None:
        if (file := self._reporter.log) is not None:
            self.flush()
            _write(file, kind, **fields)


def _write_history(file: LogFile, waiting: _Waiting, process: int | None) -> None:
    if process != os.getpid():
        return
    for number in sorted(waiting):
        if rows := waiting.pop(number, None):
            steps, *figures = zip(*rows, strict=True)
            loss, gradient, rate = ([x if math.isfinite(x) else None for x in c] for c in figures)
            columns = {"steps": steps, "loss": loss, "gradient": gradient, "rate": rate}
            _write(file, "history", optimizer=number, **columns)


def _write(file: LogFile, kind: str, **fields: Any) -> None:
    with optional(f"a {kind} record could not be logged"):
        file.record(kind, **fields)
        file.close()  # So that a guard needs no closing.
