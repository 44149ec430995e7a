"""What a log has to show, by step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from types import NoneType
from typing import Any

from ...devices.formats import FLOAT16_OVERFLOW
from .. import events, storage
from .summary import largest

_PARTS = "outputs", "gradients", "weights"
_FIGURES = "loss", "gradient", "rate"
_OF_PHASE = {"forward": "outputs", "backward": "gradients"}
_WITH_STEP = "layers", "op", "incident", "warning", "dropped", "rollback"

Series = dict[int, float]


@dataclass
class Curves:
    panels: dict[str, dict[str, Series]] = field(default_factory=dict)
    float16: set[str] = field(default_factory=set)
    """The panels that are known to hold some."""
    history: dict[str, dict[int, Series]] = field(default_factory=dict)
    """Each figure, by the number of the optimizer. One that is not known is NaN."""
    incidents: dict[int, str] = field(default_factory=dict)
    """By step, each with a label unless it is a repeat."""
    warnings: dict[int, str] = field(default_factory=dict)
    dropped: dict[int, None] = field(default_factory=dict)
    onsets: dict[int, int] = field(default_factory=dict)
    """By the step at which the trouble was found."""
    rollbacks: dict[int, int] = field(default_factory=dict)
    """From which step to which."""
    overflows: dict[int, set[str]] = field(default_factory=dict)
    """In a trace, the panels in which an op overflowed or gave NaN, harmful or not."""
    lost: int = 0
    """The least number of records that the log lacks."""

    @classmethod
    def read(cls, records: Iterable[Mapping[str, Any]]) -> Curves:
        """From a guard's log or a trace's. A resumed run replaces the steps that it repeats."""
        curves, is_new_run = cls(), False
        for record in records:
            kind = record["type"]
            curves.lost += events.lost_in(record)
            is_new_run |= kind == "start"
            if is_new_run and (steps := _steps(record)):
                curves._forget_from(steps[0])
                is_new_run = False
            if kind == "layers":
                curves._add_layers(record)
            elif kind == "op":
                curves._add_op(record)
            elif kind == "history":
                curves._add_history(record)
            elif kind in ("incident", "finding", "warning"):
                curves._mark(record)
            elif kind == "dropped":
                curves.dropped[_steps(record)[0]] = None
            elif kind == "rollback":
                curves.rollbacks[_steps(record)[0]] = storage.field(record, "to", int)
        return curves

    def steps_of_history(self) -> set[int]:
        return {step for series in self.history.get("loss", {}).values() for step in series}

    def _add_layers(self, record: Mapping[str, Any]) -> None:
        for panel in _PARTS:
            sizes = storage.field(record, panel, dict)
            for layer in sizes:
                self._add(panel, layer, record, storage.field(sizes, layer, int, float))
            if "dtypes" in record and "float16" in storage.field(record["dtypes"], panel, list):
                self.float16.add(panel)

    def _add_op(self, record: Mapping[str, Any]) -> None:
        if not (panel := _OF_PHASE.get(storage.field(record, "phase", str))):
            return
        for stats in map(storage.stats_from_data, storage.field(record, "outputs", list)):
            # Inf among ordinary values is a mask.
            if stats.num_nan or (stats.num_inf and largest(stats) > FLOAT16_OVERFLOW / 16):
                self.overflows.setdefault(_steps(record)[0], set()).add(panel)
            if "float" in stats.dtype and not _is_mask(stats):
                layer = str(record.get("module") or "(outside any layer)")
                self._add(panel, layer, record, largest(stats))
            if stats.dtype == "float16":
                self.float16.add(panel)

    def _add(self, panel: str, layer: str, record: Mapping[str, Any], size: float) -> None:
        step = storage.field(record, "step", int)
        series = self.panels.setdefault(panel, {}).setdefault(layer, {})
        series[step] = max(size, series.get(step, 0.0))

    def _add_history(self, record: Mapping[str, Any]) -> None:
        steps, number = _steps(record), storage.field(record, "optimizer", int)
        for name in _FIGURES:
            if len(column := _column(record, name, *storage.NUMBER)) != len(steps):
                raise ValueError(f"its {name!r} is not as long as its 'steps'")
            series = self.history.setdefault(name, {}).setdefault(number, {})
            series.update(zip(steps, (math.nan if x is None else x for x in column), strict=True))

    def _mark(self, record: Mapping[str, Any]) -> None:
        finding = record.get("finding")
        step = storage.field(finding or record, "step", int)
        label = "NaN or Inf" if record.get("count") == 1 else ""
        if finding:
            kind, op = (storage.field(finding, key, str) for key in ("kind", "op"))
            module = storage.field(finding, "module", str, NoneType)
            label = f"{kind} from {op}" + (f" in {module}" if module else "")
            if finding.get("since") is not None:  # The op is only a symptom.
                self.onsets[step] = storage.field(finding, "since", int)
                code = storage.field(finding, "code", str)
                label = f"{kind} ({code})" if kind else code
        marks = self.warnings if record["type"] == "warning" else self.incidents
        marks[step] = marks.get(step) or label

    def _forget_from(self, first: int) -> None:
        groups: list[dict[Any, Series]] = [*self.panels.values(), *self.history.values()]
        tables: list[dict[int, Any]] = [series for each in groups for series in each.values()]
        tables += self.incidents, self.warnings, self.dropped, self.onsets, self.rollbacks
        for table in (*tables, self.overflows):
            for step in [step for step in table if step >= first]:
                del table[step]


def _steps(record: Mapping[str, Any]) -> list[int]:
    if record["type"] == "history":
        return _column(record, "steps", int)
    return [storage.field(record, "step", int)] if record["type"] in _WITH_STEP else []


def _column(record: Mapping[str, Any], name: str, *kinds: type) -> list[Any]:
    column: list[Any] = storage.field(record, name, list)
    if not all(type(each) in kinds for each in column):
        raise ValueError(f"its {name!r} is not a list of numbers")
    return column


def _is_mask(stats: Any) -> bool:
    """An attention mask holds the least number there is, and would flatten the picture."""
    return bool(stats.min is not None and stats.min <= -3e38 and abs(stats.max) < 1e30)
