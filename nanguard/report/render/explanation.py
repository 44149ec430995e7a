"""What a Finding says: what, where, why, and what to try."""

from __future__ import annotations

from typing import Any, Protocol

from ...devices.protocol import Stats
from .document import Document, Fields, Line
from .summary import number, stats_row, stats_table

_PHASES = {
    "input": "the input of",
    "forward": "the forward pass of",
    "backward": "the backward pass of",
    "optimizer": "the optimizer at",
}
_TRIALS = {
    "repeat": "when run again",
    "eager": "when run eagerly",
    "float32": "in float32",
    "math-attention": "with math attention",
    "without-samples": "without the suspect samples",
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
    @property
    def code(self) -> str: ...
    @property
    def since(self) -> int | None: ...
    @property
    def history(self) -> tuple[Any, ...]: ...
    @property
    def trials(self) -> dict[str, bool]: ...


def _of_run(finding: _Finding) -> Document:
    headline = f"The run diverged, from step {finding.since}"
    if finding.code == "outlier-batch":
        headline = f"The batch of step {finding.since} was far out of scale"
    points = finding.history
    rows = {"step": [str(each.step) for each in points]}
    for name in "loss", "gradient", "rate":
        if any(getattr(each, name) is not None for each in points):
            rows[name] = [number(getattr(each, name)) for each in points]
    widths = [max(map(len, column)) for column in zip(*rows.values(), strict=True)]
    figures = [
        (name, "  ".join(map(str.ljust, row, widths)).rstrip()) for name, row in rows.items()
    ]
    then = [("then", f"{each}, at step {finding.step}") for each in finding.chain]
    facts = [("cause", finding.cause), *figures, *then, ("try", finding.hint)]
    return [Line(headline, "bad"), Fields([fact for fact in facts if fact[1]])]


def _tried(trials: dict[str, bool]) -> str:
    cured, failed = (
        " and ".join(_TRIALS.get(name, name) for name in trials if trials[name] is outcome)
        for outcome in (True, False)
    )
    return "; ".join(
        filter(None, [cured and f"it is finite {cured}", failed and f"it fails {failed}"])
    )


def describe(finding: _Finding, origin: _Event) -> Document:
    if finding.since is not None:
        return _of_run(finding)
    rank = "" if finding.rank is None else f" on rank {finding.rank}"
    when = f"{_PHASES.get(finding.phase, finding.phase)} step {finding.step}{rank}"
    source = "" if finding.op == finding.phase == "input" else f" from {finding.op},"
    title = f"{finding.kind}{source} in {when}"
    if finding.op == "input" and finding.code == "untraced":
        title = f"{finding.kind} of unknown origin, in step {finding.step}{rank}"
    title = title if finding.op else f"{finding.kind} in step {finding.step}{rank}"
    blocks: Document = [Line(title, "bad")]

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
        facts += [("" if place else label, str(each)) for place, each in enumerate(events)]
    facts += [("tried", _tried(finding.trials)), ("try", finding.hint)]
    blocks.append(Fields([fact for fact in facts if fact[1]]))

    numbered = len(finding.inputs) > 1
    rows = [
        stats_row(f"input {place}" if numbered else "input", stats)
        for place, stats in enumerate(finding.inputs[:6])
    ]
    label = "output" if finding.op != "input" else "bad input" if rows else "input"
    rows += [stats_row(label, finding.output, "bad")] if finding.output else []
    return [*blocks, stats_table(rows)] if rows else blocks
