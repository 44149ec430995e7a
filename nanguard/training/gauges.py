"""The check of an update's gradients or weights, which gives their sizes in the same pass."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base.ranks import Ranks
from ..devices.protocol import Verdict

Number = Any
"""A float, or a tensor of one element that is still on its device."""

WIDTH = 1024
"""Ranks may hold different tensors, so their sizes are folded into so many places to be agreed."""


class Sizes(NamedTuple):
    """With several ranks, each figure is the highest on any, so that all decide alike."""

    is_bad: bool
    numbers: Sequence[float]
    peaks: Sequence[float]

    @classmethod
    def of(cls, vector: Sequence[float], count: int) -> Sizes:
        """``count`` is that of the numbers."""
        return cls(bool(vector[0]), vector[1 : 1 + count], vector[1 + count :])


def on_host(verdict: Verdict, numbers: Sequence[Number], peaks: list[float], ranks: Ranks) -> Sizes:
    is_bad, floats = bool(verdict) or math.inf in peaks, list(map(float, numbers))
    if not ranks.are_several():
        return Sizes(is_bad, floats, peaks)
    folded = [max(peaks[place::WIDTH], default=0.0) for place in range(WIDTH)]
    floats = [math.inf if math.isnan(each) else each for each in floats]
    return Sizes.of(ranks.highest([float(is_bad), *floats, *folded]), len(floats))
