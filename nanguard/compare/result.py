"""What a comparison found, as text and as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from ..devices.protocol import Stats
from ..report import storage
from ..report.render.document import Document, Fields, Line, Row, Table
from ..report.render.summary import plural, stats_row, stats_table, unread_fields

VERSION = 1

Kind = Literal["nonfinite", "range", "drift", "shape", "only_a", "only_b"]
_WORDS: dict[Kind, str] = {
    "nonfinite": "non-finite",
    "range": "out of range",
    "drift": "drift",
    "shape": "shape",
    "only_a": "only in A",
    "only_b": "only in B",
}
_MOST_ROWS = 20


class Tolerance(NamedTuple):
    """``None`` leaves the choice to the dtypes."""

    rtol: float | None = None
    atol: float | None = None

    def or_else(self, rtol: float, atol: float) -> tuple[float, float]:
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


class Difference(NamedTuple):
    kind: Kind
    name: str
    detail: str
    a: Stats | None = None
    b: Stats | None = None
    extra: Mapping[str, Any] | None = None
    """More keys for the JSON."""


@dataclass
class Comparison:
    unit: Literal["op", "tensor"]
    a: str
    b: str
    compared: int = 0
    differences: list[Difference] = field(default_factory=list)
    """In order. For logs, only the first of each kind: all that follows is a consequence."""
    unread: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        data = {
            "version": VERSION,
            "ok": not self.differences and not self.unread,
            "kind": "logs" if self.unit == "op" else "checkpoints",
            "a": self.a,
            "b": self.b,
            "compared": self.compared,
            "differences": [_data(each) for each in self.differences],
            "unread": self.unread,
            "notes": self.notes,
        }
        return json.dumps(data, allow_nan=False)

    def document(self, *, everything: bool) -> Document:
        blocks: Document = [self._headline(), Fields([("A", self.a), ("B", self.b)])]
        if self.unit == "op":
            for number, each in enumerate(self.differences):
                lead = "Later, " if number else ""
                title = f"{lead}{_WORDS[each.kind]} at {each.name}: {each.detail}"
                blocks += [Line(title[0].upper() + title[1:], "warn"), *_figures(each)]
        elif self.differences:
            blocks += self._listed(everything)
        if self.unread:
            blocks.append(unread_fields(self.unread, everything=everything))
        return blocks + [Line(note, "dim") for note in self.notes]

    def _headline(self) -> Line:
        if self.differences and self.unit == "tensor" and not self.compared:
            return Line("They have no tensor of the same name and shape", "bad")
        if self.unit == "tensor" and self.differences and self.differences[0].kind[:4] == "only":
            count = plural(len(self.differences), "tensor")
            return Line(f"What both have is alike, and one side lacks {count}", "warn")
        if self.differences:
            return Line(f"They first differ at {self.differences[0].name}", "bad")
        if self.unread:
            return Line("Not everything could be compared", "bad")
        return Line(f"No difference in {plural(self.compared, self.unit)}", "good")

    def _listed(self, everything: bool) -> Document:
        """The cap is on each kind, so that a thousand drifts cannot hide one NaN."""
        counts = dict.fromkeys(_WORDS, 0)
        rows = []
        for each in self.differences:
            counts[each.kind] += 1
            if everything or counts[each.kind] <= _MOST_ROWS:
                cells = each.name, _WORDS[each.kind], each.detail
                rows.append(Row(cells, "bad" if each.kind == "nonfinite" else "warn"))
        agree = self.compared - counts["nonfinite"] - counts["range"] - counts["drift"]
        totals = ", ".join(f"{_WORDS[kind]} {count:,}" for kind, count in counts.items() if count)
        closing = f"Tensors: {totals}, alike {agree:,}."
        if len(rows) < len(self.differences):
            closing += f" Add --all to list the other {len(self.differences) - len(rows):,}."
        return [Table(("tensor", "difference", "detail"), rows), Line(closing)]


def _figures(difference: Difference) -> Document:
    sides = ("A", difference.a), ("B", difference.b)
    rows = [stats_row(side, stats) for side, stats in sides if stats is not None]
    return [stats_table(rows)] if rows else []


def _data(difference: Difference) -> dict[str, Any]:
    kind, name, detail, a, b, extra = difference
    sides = {key: each and storage.stats_to_data(each) for key, each in (("a", a), ("b", b))}
    figures = sides if a or b else {}
    return {"kind": kind, "name": name, "detail": detail, **figures, **(extra or {})}
