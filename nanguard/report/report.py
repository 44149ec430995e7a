"""The result of a scan."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import IO, Any, NoReturn

from ..devices.protocol import Stats
from ..tensors.measure import Nearby
from . import fitting, report_json, series
from .levels import Level
from .render import document, summary


class Report(Mapping[str, Stats]):
    """A read-only mapping from each tensor's name to its ``Stats``. It prints as a table."""

    def __init__(
        self,
        tensors: Mapping[str, Stats],
        bad: Iterable[str],
        *,
        unread: Mapping[str, str],
        notes: Mapping[str, str],
        nearby: Mapping[str, Nearby] | None = None,
        ranks: Mapping[str, tuple[int, ...]] | None = None,
        checkpoints: Iterable[series.Checkpoint] = (),
        fit: fitting.Fit | None = None,
    ) -> None:
        self._tensors = dict(tensors)
        self._bad = {name: tensors[name] for name in bad}
        self._unread = dict(unread)
        self._notes = dict(notes)
        self._nearby = dict(nearby or {})
        self._ranks = dict(ranks or {})
        self._checkpoints = list(checkpoints)
        self._fit = fit

    @property
    def ok(self) -> bool:
        """Nothing is bad, and nothing is unread."""
        return not self._bad and not self._unread

    @property
    def bad(self) -> Mapping[str, Stats]:
        """The tensors that fail."""
        return MappingProxyType(self._bad)

    @property
    def unread(self) -> Mapping[str, str]:
        """What could not be looked at, and why."""
        return MappingProxyType(self._unread)

    @property
    def notes(self) -> Mapping[str, str]:
        """The tensors whose Inf looks deliberate, and why."""
        return MappingProxyType(self._notes)

    @property
    def ranks(self) -> Mapping[str, tuple[int, ...]]:
        """After a scan with ``group``, the ranks on which each failing tensor is bad."""
        return MappingProxyType(self._ranks)

    def __getitem__(self, name: str) -> Stats:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __bool__(self) -> NoReturn:
        raise TypeError("the truth of a Report is ambiguous; use report.ok")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Report):
            return super().__eq__(other)
        mine = self._tensors, self._bad, self._unread, self._notes, self._ranks
        return mine == (other._tensors, other._bad, other._unread, other._notes, other._ranks)

    def to_json(self) -> str:
        """Strict JSON, with a version."""
        return report_json.dumps(self)

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any]) -> Report:
        """The inverse of ``to_json``, which also reads the output of ``nanguard scan --json``."""
        return cls(**report_json.loads(text))

    def print(self, *, level: str | int = "warn", file: IO[str] | None = None) -> None:
        """Show the tensors that ``level`` asks for, fitted to a terminal or as plain text."""
        document.show(self._describe(Level.parse(level)), file)

    def _describe(self, level: Level) -> document.Document:
        if not self._checkpoints:
            blocks = summary.describe(self, level)
        elif level <= Level.WARN:
            blocks = series.describe(self)
        else:
            blocks = [*summary.describe(self, level), *series.table(self._checkpoints)]
        return blocks + (fitting.describe(self._fit, self) if self._fit else [])

    def __repr__(self) -> str:
        return document.as_text(self._describe(Level.WARN))

    def _repr_html_(self) -> str:
        return document.as_html(self._describe(Level.WARN))

    def __rich__(self) -> object:
        from .render.terminal import Fitted

        return Fitted(self._describe(Level.WARN))
