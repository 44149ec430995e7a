"""What a Finding says: what, where, why, and what to try."""

from __future__ import annotations

from typing import Protocol

from ...devices.protocol import Stats
from .document import Document, Fields, Line
from .summary import stats_row, stats_table

_PHASES = {
    "input": "the input of",
    "forward": "the forward pass of",
    "backward": "the backward pass of",
    "optimizer": "the optimizer at",
}


class _Event(Protocol):
    def where(self) -> str: ...


class _Finding(Protocol):
    """A Finding prints itself through this module, which therefore cannot import it."""

    @property
    def op(self) -> str: ...
    @property
    def phase(self) -> str: ...
    @property
    def cause(self) -> str: ...
    @property
    def hint(self) -> str: ...
    @property
    def step(self) -> int: ...
    @property
    def rank(self) -> int | None: ...
    @property
    def kind(self) -> str: ...
    @property
    def inputs(self) -> tuple[Stats, ...]: ...
    @property
    def output(self) -> Stats | None: ...
    @property
    def chain(self) -> tuple[_Event, ...]: ...
    @property
    def candidates(self) -> tuple[_Event, ...]: ...
    @property
    def values(self) -> str: ...
    @property
    def source(self) -> str: ...
    @property
    def inside(self) -> str: ...


def describe(finding: _Finding, origin: _Event) -> Document:
    rank = "" if finding.rank is None else f" on rank {finding.rank}"
    when = f"{_PHASES.get(finding.phase, finding.phase)} step {finding.step}{rank}"
    source = "" if finding.op == finding.phase == "input" else f" from {finding.op},"
    blocks: Document = [Line(f"{finding.kind}{source} in {when}", "bad")]

    where, at = origin.where(), finding.chain.index(origin) if origin in finding.chain else 0
    story = ("before", finding.chain[:at]), ("then", finding.chain[at + 1 :])
    facts = [
        ("at", where),
        ("", finding.source),
        ("inside", finding.inside),
        ("cause", finding.cause),
    ]
    facts.append(("values", finding.values))
    for label, events in (*story, ("or from", finding.candidates)):
        facts += [("" if number else label, str(each)) for number, each in enumerate(events)]
    facts.append(("try", finding.hint))
    blocks.append(Fields([fact for fact in facts if fact[1]]))

    numbered = len(finding.inputs) > 1
    rows = [
        stats_row(f"input {number}" if numbered else "input", stats)
        for number, stats in enumerate(finding.inputs[:6])
    ]
    label = "output" if finding.op != "input" else "bad input" if rows else "input"
    rows += [stats_row(label, finding.output, "bad")] if finding.output else []
    return [*blocks, stats_table(rows)] if rows else blocks
