"""Looks at a program's values without raising, since not all that it holds can be read."""

from __future__ import annotations

from typing import Any

from ..base.errors import UnreadableError
from ..checks import all_finite
from ..devices.protocol import Tally
from ..tensors import nest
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


def leaves(named: Named) -> Named:
    """The tensors and numbers in some nests, by their dotted names."""
    return {x.name: x.value for x in nest.walk(named, enter_iterators=False) if x.adapter}


def gradients_in(gradients: Any) -> Named:
    return {leaf.name: leaf.value for leaf in nest.walk(gradients, gradients=True)}
