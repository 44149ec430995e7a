"""What an audit found, and how it is shown, stored and merged."""

from __future__ import annotations

import json
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple, NoReturn

from ..base.errors import quoted
from ..devices.formats import FORMATS, range_of
from ..report import finding as findings
from ..report.finding import Finding
from ..report.render import display, document, results
from ..report.render.document import Document, Fields, Line
from ..report.render.summary import number, plural
from ..tensors import frameworks

VERSION = 1

_MOST_LISTED = 8

Samples = Mapping[int, Sequence[int]]


class Headroom(NamedTuple):
    """How close the largest output of any layer came to overflowing float16."""

    layer: str
    """The name of the layer with the largest output."""
    largest: float
    """The largest magnitude in that output."""

    @property
    def factor(self) -> float:
        """How many times larger that could be in float16. Below 1, it would overflow."""
        return range_of(FORMATS["float16"]).largest / self.largest if self.largest else math.inf


@dataclass
class Totals:
    """One loader's results so far, on one rank."""

    batches: int = 0
    bad: dict[int, list[int]] = field(default_factory=dict)
    means: dict[str, tuple[float, int]] = field(default_factory=dict)
    layers: dict[str, float] = field(default_factory=dict)
    finding: Finding | None = None
    note: str = ""

    def add_mean(self, name: str, value: float, count: int = 1) -> None:
        mean, seen = self.means.get(name, (0.0, 0))
        share = count / (seen + count)  # Weighted, not summed, so that it cannot overflow.
        self.means[name] = (
            mean if value == mean else mean * (1 - share) + value * share,
            seen + count,
        )

    def add_layers(self, layers: Mapping[str, float]) -> None:
        for name, size in layers.items():
            self.layers[name] = max(size, self.layers.get(name, 0.0))


@dataclass(frozen=True)
class LoaderAudit:
    """What ``audit`` found in one data loader."""

    batches: int
    """How many batches were run."""
    bad_batches: list[int]
    """The indices of those that gave NaN or Inf."""
    bad_samples: Samples
    """For each bad batch, the rows that are to blame, where that can be told."""
    metrics: Mapping[str, float]
    """The mean of each metric over the good batches."""
    finding: Finding | None
    """The operation at fault in the first bad batch, and the cause."""
    note: str
    """Why a failure has no finding."""
    headroom: Headroom | None
    """How close the good batches came to overflowing float16, if the layers could be watched."""
    ranks: Mapping[int, Samples]
    """The ``bad_samples`` of each rank that had any. Each rank numbers its own batches."""

    @property
    def ok(self) -> bool:
        """Whether no batch was bad."""
        return not self.bad_batches


def merged(parts: Mapping[int | None, Totals]) -> LoaderAudit:
    whole = Totals()
    for part in parts.values():
        whole.batches += part.batches
        whole.add_layers(part.layers)
        for name, (mean, count) in part.means.items():
            whole.add_mean(name, mean, count)
        for index, rows in part.bad.items():
            whole.bad[index] = sorted({*whole.bad.get(index, ()), *rows})
    failed = {rank: part for rank, part in parts.items() if part.bad}
    first = min(failed.values(), key=lambda p: (p.finding is None, min(p.bad)), default=whole)
    layer = max(whole.layers, key=whole.layers.__getitem__, default=None)
    return LoaderAudit(
        whole.batches,
        sorted(index for part in parts.values() for index in part.bad),
        dict(sorted(whole.bad.items())),
        {name: mean for name, (mean, _) in whole.means.items()},
        first.finding,
        first.note,
        None if layer is None else Headroom(layer, whole.layers[layer]),
        {rank: part.bad for rank, part in failed.items() if rank is not None},
    )


class Audit(Mapping[Hashable, LoaderAudit]):
    """What ``audit`` returns: a mapping from each loader's name or index to its ``LoaderAudit``."""

    def __init__(self, loaders: Mapping[Hashable, LoaderAudit]) -> None:
        self._loaders = dict(loaders)

    @property
    def ok(self) -> bool:
        """Whether no batch of any loader was bad."""
        return all(each.ok for each in self.values())

    def __getitem__(self, name: Hashable) -> LoaderAudit:
        return self._loaders[name]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._loaders)

    def __len__(self) -> int:
        return len(self._loaders)

    def __bool__(self) -> NoReturn:
        raise TypeError("the truth of an Audit is ambiguous; use audit.ok")

    def to_json(self) -> str:
        """Return it as strict JSON text, with a format version."""
        loaders = {str(name): _to_data(each) for name, each in self.items()}
        return json.dumps({"version": VERSION, "ok": self.ok, "loaders": loaders}, allow_nan=False)

    def print(self, *, file: IO[str] | None = None) -> None:
        """Print it to ``file``, or to standard output. Only rank zero prints."""
        if not frameworks.rank():
            display.show(self._document(document.terminal_width(file)), file)

    def __repr__(self) -> str:
        return document.as_text(self._document(document.terminal_width(None)))

    def _repr_html_(self) -> str:
        return document.as_html(self._document(1000))

    def _document(self, width: int) -> Document:
        titled = {title(name): each for name, each in self.items()}
        bad = sum(len(each.bad_batches) for each in self.values())
        count = plural(sum(each.batches for each in self.values()), "batch").replace("hs", "hes")
        headline = (
            f"NaN or Inf in {bad:,} of {count}" if bad else f"Clean: no NaN or Inf in {count}"
        )
        blocks: Document = [Line(headline, "bad" if bad else "good")]
        blocks += results.tables({name: _column(each) for name, each in titled.items()}, width)
        if tightest := [(name, _room(a.headroom)) for name, a in titled.items() if a.headroom]:
            blocks.append(Fields(tightest, "Least float16 headroom:"))
        for name, each in titled.items():
            if not each.ok:
                blocks.append(Fields(_places(each), f"Bad in {name}:", "bad"))
                blocks += findings.describe(each.finding) if each.finding else [Line(each.note)]
        return blocks


def title(name: Hashable) -> str:
    return f"loader {name}" if isinstance(name, int) else str(name)


def _column(audit: LoaderAudit) -> dict[str, str]:
    counts = {"batches": audit.batches, "bad batches": len(audit.bad_batches)}
    metrics = {f"{n} (metric)" if n in counts else n: v for n, v in audit.metrics.items()}
    return {name: results.cell(value) for name, value in {**counts, **metrics}.items()}


def _room(headroom: Headroom) -> str:
    factor = headroom.factor
    room = "too large for float16" if factor < 1 else f"{number(factor)} times below the limit"
    return f"layer {quoted(headroom.layer)} reaches {number(headroom.largest)}, {room}"


def _places(audit: LoaderAudit) -> list[tuple[str, str]]:
    found: list[tuple[str, str]] = []
    for rank, samples in audit.ranks.items() or [(None, audit.bad_samples)]:
        for index, rows in samples.items():
            listed = ", ".join(map(str, rows[:_MOST_LISTED]))
            more = f" and {len(rows) - _MOST_LISTED:,} more" if len(rows) > _MOST_LISTED else ""
            which = f"sample{'s' * (len(rows) > 1)} {listed}{more}" if rows else "as a whole"
            found.append((f"batch {index}{'' if rank is None else f' of rank {rank}'}", which))
    rest = len(found) - _MOST_LISTED
    return found[:_MOST_LISTED] + ([(f"and {rest:,} more", "")] if rest > 0 else [])


def _to_data(audit: LoaderAudit) -> dict[str, Any]:
    return {
        **vars(audit),
        "finding": audit.finding and findings.to_data(audit.finding),
        "headroom": audit.headroom and audit.headroom._asdict(),
    }
