"""The NaN and Inf that a model's tensors may hold: masks, and the constants that it began with."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..devices.protocol import Tally
from ..tensors import deliberate
from ..tensors.adapter import Role
from .values import bad_tally

NONE = 0, 0, 0


class Excuses(NamedTuple):
    """Which contents are taken to be deliberate."""

    mask: bool
    all_inf: bool
    all_negative_inf: bool


class Allowance(NamedTuple):
    name: str = ""
    role: Role = Role.PLAIN
    most: Sequence[int] = NONE
    """How many NaN, Inf and -Inf it may hold in any case."""
    before: Any = None
    """A tensor whose own counts lower those."""

    def is_exceeded_by(self, tensor: Any) -> bool:
        if (tally := bad_tally(tensor)) is None:
            return False
        most = self.most if self.before is None else map(min, self.most, counts(self.before))
        if all(map(operator.le, (tally.nan, tally.pos_inf, tally.neg_inf), most)):
            return False
        # Only the number of axes matters, and a nested tensor has no shape.
        shape = (1,) * getattr(tensor, "ndim", 0)
        return deliberate.excuse(self.name, shape, tally, self.role) is None

    def excuses(self, shape: Sequence[int], numel: int) -> Excuses:
        """For a device that is to reach the verdict of ``is_exceeded_by`` without the host."""
        return _excuses(self.name, self.role, tuple(shape), numel)


@functools.lru_cache(maxsize=1024)
def _excuses(name: str, role: Role, shape: tuple[int, ...], numel: int) -> Excuses:
    mask = Tally(numel, neg_inf=1, zero=numel - 1)
    tallies = mask, Tally(numel, pos_inf=numel), Tally(numel, neg_inf=numel)
    return Excuses(*(deliberate.excuse(name, shape, each, role) is not None for each in tallies))


def counts(tensor: Any) -> Sequence[int]:
    return (tally.nan, tally.pos_inf, tally.neg_inf) if (tally := bad_tally(tensor)) else NONE
