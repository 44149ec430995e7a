"""The result of a scan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any, NoReturn

from . import report_json
from .contents import Contents
from .levels import Level
from .render import display, document, fits, series, summary


class Report(Contents):
    """A read-only mapping from each tensor's name to its ``Stats``. It prints as a table."""

    def __bool__(self) -> NoReturn:
        raise TypeError("the truth of a Report is ambiguous; use report.ok")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Report):
            return super().__eq__(other)
        mine = self._tensors, self._bad, self._unread, self._notes, self._ranks
        return mine == (other._tensors, other._bad, other._unread, other._notes, other._ranks)

    def to_json(self) -> str:
        """Return it as strict JSON text, with a format version."""
        return report_json.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any]) -> Report:
        """Read a report from ``text``, as ``to_json`` or ``nanguard scan --json`` wrote it."""
        return cls(**report_json.loads(text))

    def print(self, *, level: str | int = "warn", file: IO[str] | None = None) -> None:
        """Print it as a table, fitted to a terminal or as plain text.

        Args:
            level: ``"warn"`` lists the bad tensors, ``"overflow"`` also those too large for
                float16, and ``"all"`` every tensor.
            file: Where to print. The default is standard output.
        """
        display.show(self._describe(Level.parse(level)), file)

    def _describe(self, level: Level) -> document.Document:
        if not self._checkpoints:
            blocks = summary.describe(self, level)
        elif level <= Level.WARN:
            blocks = series.describe(self)
        else:
            blocks = [*summary.describe(self, level), *series.table(self._checkpoints)]
        return blocks + (fits.describe(self._fit, self) if self._fit else [])

    def __repr__(self) -> str:
        return document.as_text(self._describe(Level.WARN))

    def _repr_html_(self) -> str:
        return document.as_html(self._describe(Level.WARN))

    def __rich__(self) -> object:
        from .render.terminal import Fitted

        return Fitted(self._describe(Level.WARN))
