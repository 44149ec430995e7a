"""The checkpoints of a run, and which is the last clean one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Checkpoint(NamedTuple):
    name: str
    run: str
    step: int | None
    epoch: int | None
    ordered: bool
    verdict: str
    num_tensors: int
    num_bad: int
    largest: float | None
    first_problem: str | None
    lacks: tuple[str, ...] = ()
    """The files of an earlier step that it has nothing like, and its own unfinished ones."""


def last_clean(checkpoints: Sequence[Checkpoint]) -> str | None:
    clean = [each.name for each in checkpoints if each.ordered and each.verdict == "clean"]
    return clean[-1] if clean else None
