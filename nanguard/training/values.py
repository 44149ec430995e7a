"""Looks at a program's values without raising, since not all that it holds can be read."""

from __future__ import annotations

import math
from typing import Any

from ..base.errors import UnreadableError
from ..checks import all_finite
from ..devices.protocol import Tally
from ..tensors import fast_path, nest
from ..tensors.measure import measure

Named = dict[str, Any]


def is_bad(tensor: Any) -> bool:
    """What is not a tensor, or has no values, as on the meta device, has no bad ones."""
    try:
        return hasattr(tensor, "dtype") and not all_finite(tensor)
    except UnreadableError:
        return False


def bad_tally(tensor: Any) -> Tally | None:
    try:
        if all_finite(tensor):
            return None
        # A quantized weight is several tensors, and it is its scales that go bad.
        tallies = (each.tally for each in measure([leaf.view() for leaf in nest.walk(tensor)]))
        return next((tally for tally in tallies if tally.finite < tally.numel), None)
    except UnreadableError:
        return None


def peaks(tensors: list[Any]) -> list[float]:
    """Each one's largest magnitude, which is Inf if any value is not finite. It waits once."""
    if (quick := fast_path.peaks(tensors)) is not None:
        return quick
    own = [list(nest.walk([each])) for each in tensors]
    tallies = (each.tally for each in measure([leaf.view() for parts in own for leaf in parts]))
    return [max((_peak(next(tallies)) for _ in parts), default=0.0) for parts in own]


def _peak(tally: Tally) -> float:
    return math.inf if tally.finite < tally.numel else max(-(tally.min or 0.0), tally.max or 0.0)


def leaves(named: Named) -> Named:
    """The tensors and numbers in some nests, by their dotted names."""
    return {x.name: x.value for x in nest.walk(named, enter_iterators=False) if x.adapter}


def gradients_in(gradients: Any) -> Named:
    return {leaf.name: leaf.value for leaf in nest.walk(gradients, gradients=True)}
