"""The checkpoints of a run, one line each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import PurePath

from ..contents import Contents
from ..series import Checkpoint, last_clean
from .document import Document, Fields, Line, Row, Table, Tone
from .summary import headline, number, unread_fields

_TONES: dict[str, Tone] = {"clean": "plain", "nonfinite": "bad", "unread": "bad"}
_WORDS = {"nonfinite": "NaN or Inf", "empty": "no weights"}
_MOST_LACKS = 3
_SUSPECT_GROWTH = 1000


def describe(report: Contents) -> Document:
    lines, *closing = table(report._checkpoints)
    blocks: Document = [headline(report, None), lines]
    if report.unread:
        blocks.append(unread_fields(report.unread))
    listed = sum(each.num_bad for each in report._checkpoints)
    if report.bad:
        elsewhere = "Some bad tensors are in other files. " if listed < len(report.bad) else ""
        blocks.append(
            Line(f"{elsewhere}Scan one checkpoint, or add --all, to see every tensor.", "dim")
        )
    return blocks + closing


def table(checkpoints: Sequence[Checkpoint]) -> Document:
    cells = [_cells(each) for each in checkpoints]
    headers = (
        "checkpoint",
        "epoch",
        "step",
        "verdict",
        "tensors",
        "bad",
        "largest",
        "first bad tensor",
    )
    shown = [column for column in range(len(headers)) if any(row[column] for row in cells)]
    rows = [
        Row([row[column] for column in shown], _TONES.get(each.verdict, "warn"))
        for row, each in zip(cells, checkpoints, strict=True)
    ]
    numeric = [place for place, column in enumerate(shown) if column in (1, 2, 4, 5, 6)]
    blocks: Document = [Table([headers[column] for column in shown], rows, numeric)]
    if short := [(each.name, _lack(each)) for each in checkpoints if each.lacks]:
        blocks.append(Fields(short, "Incomplete:", "warn"))
    runs = [list(run) for _, run in itertools.groupby(checkpoints, lambda each: each.run)]
    for run in runs:
        where = f" in {run[0].run}" if len(runs) > 1 else ""
        if (name := last_clean(run)) is None:
            blocks.append(Line(f"No checkpoint of a known step{where} is clean.", "bad"))
        else:
            blocks.append(Line(f"The last clean checkpoint{where} is {name}", "good"))
        blocks += _growth(run)
    return blocks


def _growth(run: Sequence[Checkpoint]) -> Document:
    """A run that has blown up may save finite checkpoints for a long time."""
    sizes = [(x.name, x.largest) for x in run if x.ordered and x.verdict == "clean" and x.largest]
    for name, size in reversed(sizes):
        if sizes[-1][1] >= _SUSPECT_GROWTH * size:
            grew = f"But its largest value is {number(sizes[-1][1] / size)} times that of {name}."
            return [Line(f"{grew} If the loss blew up in between, resume from there.", "warn")]
    return []


def _lack(each: Checkpoint) -> str:
    own = [file for file in each.lacks if PurePath(file).is_relative_to(each.name)]
    earlier = [file for file in each.lacks if not PurePath(file).is_relative_to(each.name)]
    kinds = ("it has no file like", earlier), ("it has only part, or nothing, of", own)
    return "; ".join(f"{words} {_some(files)}" for words, files in kinds if files)


def _some(files: Sequence[str]) -> str:
    more = f" and {len(files) - _MOST_LACKS:,} more" if len(files) > _MOST_LACKS else ""
    return ", ".join(files[:_MOST_LACKS]) + more


def _cells(each: Checkpoint) -> list[str]:
    problem = (each.first_problem or "") if each.num_bad else ""
    for separator in ":/\\":
        problem = problem.removeprefix(each.name + separator)
    places = ("" if n is None else str(n) for n in (each.epoch, each.step))
    counts = f"{each.num_tensors:,}", f"{each.num_bad:,}", number(each.largest)
    return [each.name, *places, _WORDS.get(each.verdict, each.verdict), *counts, problem]
