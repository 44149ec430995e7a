"""The explanation of a NaN or an Inf."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType
from typing import IO, Any

from ..devices.protocol import Stats
from . import storage
from .render import display, document, explanation
from .render.document import Document

VERSION = 1


@dataclass(frozen=True, slots=True)
class Event:
    """One thing that happened to a NaN or Inf, as listed in ``Finding.chain``."""

    what: str
    """What happened, in words, such as ``"reached the loss"``."""
    op: str
    """The name of the operation."""
    phase: str
    """The phase of the step, as in ``Finding.phase``."""
    module: str | None
    """The dotted name of the layer, if it is known."""
    file: str | None
    """The source file, if it is known."""
    line: int | None
    """The line in that file."""
    step: int
    """The training step, counted from 0."""

    def where(self) -> str:
        """The place as text, such as ``"train.py:58 in encoder.norm"``."""
        parts = [f"{short_path(self.file)}:{self.line}"] if self.file else []
        if self.module:
            is_numbered = self.module.replace(".", "").isdigit()
            parts.append(f"layer {self.module}" if is_numbered else self.module)
        return " in ".join(parts)

    def __str__(self) -> str:
        return f"{self.what} ({self.where()})" if self.where() else self.what


@dataclass(frozen=True, slots=True)
class Point:
    """One update in a run's history. ``gradient`` is a largest magnitude."""

    step: int
    loss: float | None
    gradient: float | None
    rate: float | None


@dataclass(frozen=True, repr=False)
class Finding:
    """Which operation made the first NaN or Inf, where, and why. Printing it shows all of that."""

    op: str
    """The name of the operation, such as ``"log"``. It is empty in a warning of divergence."""
    phase: str
    """``"input"``, ``"forward"``, ``"backward"`` or ``"optimizer"``."""
    module: str | None
    """The dotted name of the layer that ran the operation, if it is known."""
    file: str | None
    """The source file of your own code that ran it, if that is known."""
    line: int | None
    """The line in that file. For a backward operation, it is that of the forward call."""
    cause: str
    """Why it happened, in words. The wording may change, so programs should test ``code``."""
    hint: str
    """What to try."""
    step: int
    """The training step, counted from 0."""
    rank: int | None
    """The rank on which it happened, in a distributed run."""
    kind: str
    """``"NaN"``, ``"Inf"`` or ``"-Inf"``: what the operation made."""
    inputs: tuple[Stats, ...]
    """The ``Stats`` of the operation's inputs."""
    output: Stats | None
    """The ``Stats`` of its result."""
    chain: tuple[Event, ...] = ()
    """What became of the bad value, up to where it did damage, as by reaching the loss."""
    candidates: tuple[Event, ...] = ()
    """Other operations that may be to blame."""
    values: str = ""
    """The operands and the result at the first bad position."""
    source: str = ""
    """The text of the line."""
    inside: str = ""
    """Where the operation ran, if that is not the line given."""
    code: str = "unknown"
    """A stable name for the cause, such as ``"log-of-zero"``."""
    since: int | None = None
    """If the run diverged or met an outlier batch, the first step at which that shows."""
    history: tuple[Point, ...] = ()
    """The ``step``, ``loss``, ``gradient`` and ``rate`` of a few updates from around ``since``."""
    trials: dict[str, bool] = dataclasses.field(default_factory=dict, hash=False)
    """Each change with which the step was run again, and whether it cured the fault."""

    def __setstate__(self, state: dict[str, Any] | list[Any]) -> None:
        """An older pickle lists the fields in their order, and has no code."""
        names = (field.name for field in dataclasses.fields(self))
        vars(self).update(trials={})
        vars(self).update(state if isinstance(state, dict) else zip(names, state, strict=False))

    def to_json(self) -> str:
        """Return it as strict JSON text, with a format version."""
        return json.dumps(to_data(self), allow_nan=False)

    @classmethod
    def from_json(cls, text: str | bytes | Mapping[str, Any]) -> Finding:
        """Read a finding from ``text``, as ``to_json`` wrote it."""
        data = storage.parse(text, "finding", VERSION)
        try:
            output = storage.field(data, "output", dict, NoneType)
            trials = storage.field({"trials": {}, **data}, "trials", dict)
            return cls(
                **_plain_fields(cls, {"code": "unknown", "since": None, **data}),
                history=tuple(
                    Point(**_plain_fields(Point, each))
                    for each in storage.field({"history": [], **data}, "history", list)
                ),
                inputs=tuple(map(storage.stats_from_data, storage.field(data, "inputs", list))),
                output=None if output is None else storage.stats_from_data(output),
                chain=_events(data, "chain"),
                candidates=_events(data, "candidates"),
                trials={name: storage.field(trials, name, bool) for name in trials},
            )
        except ValueError as error:
            raise ValueError(f"this is not a nanguard finding: {error}") from None

    def print(self, *, file: IO[str] | None = None) -> None:
        """Print it to ``file``, or to standard output."""
        display.show(describe(self), file)

    def __repr__(self) -> str:
        return document.as_text(describe(self))

    def _repr_html_(self) -> str:
        return document.as_html(describe(self))


def origin_of(finding: Finding) -> Event:
    """The event in its ``chain`` that a finding blames."""
    mine = finding.op, finding.phase, finding.file, finding.line
    same = [
        e
        for e in finding.chain
        if (e.op, e.phase, e.file, e.line) == mine and e.what.startswith(finding.kind)
    ]
    return (
        same[0]
        if same
        else Event(
            finding.kind,
            finding.op,
            finding.phase,
            finding.module,
            finding.file,
            finding.line,
            finding.step,
        )
    )


def to_data(finding: Finding) -> dict[str, Any]:
    return {"version": VERSION, **dataclasses.asdict(finding)}


def describe(finding: Finding) -> Document:
    return explanation.describe(finding, origin_of(finding))


_PLAIN_TYPES = {
    "str": (str,),
    "int": (int,),
    "str | None": (str, NoneType),
    "int | None": (int, NoneType),
    "float | None": (int, float, NoneType),
}


def _plain_fields(cls: Any, data: Any) -> dict[str, Any]:
    fields = [field for field in dataclasses.fields(cls) if field.type in _PLAIN_TYPES]
    return {f.name: storage.field(data, f.name, *_PLAIN_TYPES[str(f.type)]) for f in fields}


def _events(data: Any, key: str) -> tuple[Event, ...]:
    return tuple(Event(**_plain_fields(Event, each)) for each in storage.field(data, key, list))


def short_path(path: str) -> str:
    """Relative to the working folder if it is beneath that, and to the library's if it is one's."""
    try:
        here = os.path.join(os.getcwd(), "")
    except OSError:
        return path
    return path.rpartition(f"-packages{os.sep}")[2].removeprefix(here)
