"""The states that a run can go back to, kept on the host."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..report.log import log
from ..report.render.document import Line
from ..tensors import frameworks
from ..training.state import TrainState

MOST = 3
SOONEST, _LATEST = 25, 250
"""Updates between snapshots. A long run can afford to lose more, and a copy stalls a GPU."""


@dataclass(eq=False)
class Kept:
    copies: list[Any] = field(default_factory=list)
    """Host memory, which is used again."""
    step: int = -1
    """That of the first call after it, or -1 while it holds nothing."""
    updates: int = 0
    restore: Callable[[], Any] = dict
    extra: Any = None


class Snapshots:
    def __init__(self, train: TrainState[Any]) -> None:
        self._train, self._all = train, [Kept() for _ in range(MOST)]
        self._is_reserved = False

    def kept(self) -> list[Kept]:
        """Oldest first."""
        return sorted((each for each in self._all if each.step >= 0), key=lambda each: each.step)

    def is_due(self, updates: int) -> bool:
        kept = self.kept()
        return not kept or updates - kept[-1].updates >= _interval(updates)

    def take(self, step: int, updates: int, extra: Any) -> None:
        """The oldest stays for some time, as the place to go if a newer one fails."""
        kept = self.kept()
        if len(kept) < MOST:
            own = next(each for each in self._all if each.step < 0)
        else:
            own = kept[kept[1].updates - kept[0].updates < 4 * _interval(updates)]
        own.step = -1
        own.restore = self._train.keep(own.copies)
        own.step, own.updates, own.extra = step, updates, extra

    def reserve(self) -> None:
        """After the first update, which makes the optimizer's state."""
        if self._is_reserved:
            return
        size = MOST * self._train.size()
        need = f"{MOST} snapshots for rollbacks need {_amount(size)} of host memory"
        try:
            if size > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                raise MemoryError
            for each in self._all:
                self._train.reserve(each.copies)
        except (MemoryError, RuntimeError) as error:  # torch raises the second.
            raise MemoryError(f"{need}, and there is not that much; use rollbacks=0") from error
        self._is_reserved = True
        if not frameworks.rank():
            log(
                [Line(f"{need}{'' if frameworks.rank() is None else ' on each rank'}.")],
                logging.INFO,
            )

    def forget_after(self, kept: Kept) -> None:
        for each in self._all:
            if each.step > kept.step:
                each.step, each.extra = -1, None


def _interval(updates: int) -> int:
    return min(max(SOONEST, updates // 20), _LATEST)


def _amount(size: int) -> str:
    power = min(max(size.bit_length() - 1, 10) // 10, 3)
    return f"{size / 1024**power:.1f} {'KMG'[power - 1]}iB"
