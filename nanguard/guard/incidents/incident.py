"""What a guard records of one bad step."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType
from typing import IO, Any

from ...report import Level, NonFiniteError, Report, storage
from ...report import finding as findings
from ...report.finding import Finding
from ...report.render import display, document, summary
from ...report.render.document import Document, Line
from ...tensors import frameworks, nest
from ...training import randomness

_MOST_ROWS = 12


@dataclass(frozen=True, repr=False, eq=False)
class Incident:
    """A guard's record of one step that had NaN or Inf, or that showed the run blowing up."""

    step: int
    """The number of the step, counted from 0."""
    report: Report
    """The ``Stats`` of the step's tensors."""
    finding: Finding | None
    """The operation at fault and the cause, or ``None`` if they could not be found."""
    outcome: str
    """What the guard did."""
    note: str = ""
    """Why there is no finding or, under ``with guard:``, how it was arrived at."""
    count: int = 1
    """How many times this fault has been seen so far. Repeats share the first one's finding."""
    rank: int | None = None
    """The rank at fault."""
    path: Path | None = None
    """Its dump: the folder in ``dump_dir`` where the step's batch was saved."""
    rows: list[int] | None = None
    """The data set's indices of the samples at fault, where those are known."""
    _read: Callable[[str], Any] | None = field(default=None, kw_only=True)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Incident:
        """Read a saved incident. ``path`` is its folder, or the ``dump_dir`` for the latest."""
        from . import dump

        return dump.load(Path(path).expanduser(), _from_data)

    @functools.cached_property
    def args(self) -> tuple[Any, ...]:
        """The step's positional arguments, from the dump."""
        return tuple(self._reproducing(self._from_dump("args")))

    @functools.cached_property
    def kwargs(self) -> dict[str, Any]:
        """The step's keyword arguments, from the dump."""
        return dict(self._reproducing(self._from_dump("kwargs")))

    def restore_random_state(self) -> None:
        """Sets the global generators of Python, NumPy and the framework as the step found them."""
        randomness.restore(self._from_dump("random"))

    def restore(self, model: Any) -> None:
        """Give ``model`` the weights and buffers with which the step failed.

        If the dump does not hold those, it warns unless the model has the same weights already.
        """
        from . import weights

        if (watcher := self._watcher) is not None:
            watcher.stop()
        weights.restore(model, self._from_dump("weights"), self._from_dump("fingerprint"))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_watcher"}

    def print(self, *, file: IO[str] | None = None) -> None:
        """Print it to ``file``, or to standard output."""
        display.show(describe(self), file)

    def __repr__(self) -> str:
        return document.as_text(describe(self))

    def _repr_html_(self) -> str:
        return document.as_html(describe(self))

    @functools.cached_property
    def _watcher(self) -> Any:
        from . import weights

        expected = self._from_dump("fingerprint")
        has_weights = self._from_dump("has_weights")
        return weights.Reproduction(expected, has_weights=has_weights) if expected else None

    def _reproducing(self, arguments: Any) -> Any:
        if (watcher := self._watcher) is not None:
            tensors = (x for _, x in nest.plain_leaves(arguments) if frameworks.is_tensor(x))
            watcher.start([self, *tensors])
        return arguments

    def _from_dump(self, key: str) -> Any:
        if self._read is not None:
            return self._read(key)
        if self.path is None:
            raise ValueError(
                "only a dump holds a step's arguments. A Guard with a dump_dir writes one for each "
                "culprit's first incident, on the rank at fault"
            )
        return Incident.load(self.path)._from_dump(key)


def describe(incident: Incident) -> Document:
    if incident.finding is not None:
        blocks = findings.describe(incident.finding)
    else:
        headline, *blocks = summary.describe(
            incident.report, Level.WARN, incident.rank, summary.ROWS_IN_AN_ERROR
        )
        if not incident.report.bad:
            blocks.insert(0, Line(f"NaN or Inf in step {incident.step}", "bad"))
        elif isinstance(headline, Line):
            blocks.insert(0, Line(f"{headline.text}, at step {incident.step}", "bad"))
    is_borrowed = incident.count > 1 and getattr(incident.finding, "step", None) != incident.step
    again = f"Step {incident.step} shows the same signs." if is_borrowed else ""
    saved = f"The batch is saved in {incident.path}." if incident.path else ""
    sentences = again, incident.note, _rows(incident.rows), incident.outcome, saved
    return [*blocks, Line(" ".join(filter(None, sentences)))]


def _rows(rows: list[int] | None) -> str:
    if not rows:
        return ""
    more = f" and {len(rows) - _MOST_ROWS:,} more" if len(rows) > _MOST_ROWS else ""
    shown = ", ".join(map(str, rows[:_MOST_ROWS])) + more
    return f"The data set's {'row' if len(rows) == 1 else 'rows'} at fault: {shown}."


def recalled(incident: Incident) -> str:
    finding = incident.finding
    what = str(findings.origin_of(finding)) if finding else "NaN or Inf"
    return f"Again at step {incident.step}, for the {_ordinal(incident.count)} time: {what}."


def _ordinal(number: int) -> str:
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return f"{number:,}" + {1: "st", 2: "nd", 3: "rd"}.get(last, "th")


def as_error(incident: Incident) -> NonFiniteError:
    return NonFiniteError(repr(incident), incident.report, incident.finding)


def to_data(incident: Incident) -> dict[str, Any]:
    plain = {name: getattr(incident, name) for name in _PLAIN}
    plain |= {} if incident.rows is None else {"rows": incident.rows}
    return {**plain, "finding": incident.finding and findings.to_data(incident.finding)}


def _from_data(data: Mapping[str, Any], path: Path, read: Callable[[str], Any]) -> Incident:
    finding = storage.field(data, "finding", dict, NoneType)
    return Incident(
        **{name: storage.field(data, name, *kinds) for name, kinds in _PLAIN.items()},
        report=Report.from_json(storage.field(data, "report", dict)),
        finding=None if finding is None else Finding.from_json(finding),
        path=path,
        rows=storage.field({"rows": None, **data}, "rows", list, NoneType),
        _read=read,
    )


_PLAIN: dict[str, tuple[type, ...]] = {
    "step": (int,),
    "outcome": (str,),
    "note": (str,),
    "count": (int,),
    "rank": (int, NoneType),
}
