"""Tells which bad elements of an output stem from which origin, by running the op again.

With every bad input replaced by 1, what is still bad is the op's own doing. With those of one
origin left in, what else is bad is that origin's. This needs no knowledge of any op.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Hashable
from typing import NamedTuple

from ..operands import LARGEST_MAPPED, Map, Operand
from ..ops import Op
from .ledger import Mark, kinds_of

_MOST_SOURCES = 4


class Shares(NamedTuple):
    kind_map: Map
    own: Map
    of_source: dict[Hashable, Map]


def divide(op: Op, output: Operand, number: int, found: list[list[Mark]]) -> Shares | None:
    """``found`` has the marks of each input. ``None`` if this is needless, or cannot be done."""
    marks = [*itertools.chain(*found)]
    sources = dict.fromkeys(mark.trail.source for mark in marks)
    if op.probe is None or not 0 < len(sources) <= _MOST_SOURCES:
        return None
    if all(mark.trail.intended for mark in marks) and not output.kinds & ~kinds_of(marks):
        return None  # A mask that is passed on, as in every step of a healthy run.
    if len(sources) == 1 and any(each.count == each.stats.numel > 1 for each in op.inputs):
        return None
    if any(each.stats.numel > LARGEST_MAPPED for each in (output, *op.inputs)):
        return None

    real, without_any = output.kind_map(), _run_with(op, number, found, None)
    if real is None or without_any is None or without_any.shape != real.shape:
        return None
    own = (real != 0) & (without_any == real)
    passed_on = (real != 0) & ~own
    runs = [real if len(sources) == 1 else _run_with(op, number, found, s) for s in sources]
    alone = [run for run in runs if run is not None and run.shape == real.shape]
    if len(alone) < len(runs):
        return None

    # An origin that gives the very same value by itself rules out those that do not.
    settled = functools.reduce(operator.or_, (run == real for run in alone))
    unclaimed = functools.reduce(operator.and_, (run == 0 for run in alone))
    masks = [passed_on & (unclaimed | (run == real) | ((run != 0) & ~settled)) for run in alone]
    return Shares(real, own, dict(zip(sources, masks, strict=True)))


def _run_with(op: Op, number: int, found: list[list[Mark]], source: Hashable) -> Map | None:
    """The kinds of an output, when only the bad values from one source are left in the inputs."""
    masks: list[Map | None] = []
    for operand, marks in zip(op.inputs, found, strict=True):
        if not marks:
            masks.append(None)
            continue
        if (kind_map := operand.kind_map()) is None:
            return None
        mask = kind_map != 0
        for trail, kinds, where in marks:
            if trail.source == source:
                mask = mask & ~((kind_map & int(kinds) != 0) if where is None else where)
        masks.append(mask[...])  # NumPy has made a scalar of one with no axes.
    try:
        return op.probe(masks)[number].kind_map() if op.probe else None
    except Exception:  # The stand-in values need not suit the op.
        return None
