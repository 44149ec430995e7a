"""Turns views into figures, with one call for all the plain buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from . import dispatch
from .protocol import Buffer, Index, Stats, Tally
from .views import Composite, View, unravel

_NEIGHBOURS = 3


class Nearby(NamedTuple):
    """The first bad value, and those on either side of it along the last axis."""

    values: tuple[complex, ...]
    place: int


class Measurement(NamedTuple):
    stats: Stats
    tally: Tally
    nearby: Callable[[], Nearby] | None
    """For a tensor with a bad value. On a device it takes a copy, so it is left until needed."""


def any_nonfinite(views: Iterable[View]) -> bool:
    buffers, composites = [], []
    for view in views:
        if isinstance(view, Buffer):
            buffers.append(view)
        else:
            composites.append(view)
    return dispatch.find_nonfinite(buffers) or any(
        dispatch.find_nonfinite([piece.buffer]) for view in composites for piece in view.pieces()
    )


def measure(views: Sequence[View]) -> list[Measurement]:
    tallies = iter(dispatch.stats([view for view in views if isinstance(view, Buffer)]))
    return [
        _of_buffer(view, next(tallies)) if isinstance(view, Buffer) else _of_composite(view)
        for view in views
    ]


def _of_buffer(buffer: Buffer, tally: Tally) -> Measurement:
    index = nearby = None
    if tally.first_bad is not None:
        index = unravel(tally.first_bad, buffer.shape)
        nearby = functools.partial(_nearby, buffer, tally.first_bad, index, buffer.shape)
    return Measurement(_stats(buffer.format.name, buffer, tally, index), tally, nearby)


def _of_composite(view: Composite) -> Measurement:
    total, first, nearby = Tally(), None, Nearby((), 0)
    for buffer, locate in view.pieces():
        (tally,) = dispatch.stats([buffer])
        total = total.then(tally)
        if tally.first_bad is not None:
            index, position = locate(tally.first_bad)
            if first is None or index < first:  # Now, because the next piece may overwrite it.
                first, nearby = index, _nearby(buffer, position, index, view.shape)
    if view.negated:
        total = total._replace(pos_inf=total.neg_inf, neg_inf=total.pos_inf)
        if total.min is not None and total.max is not None and total.mean is not None:
            total = total._replace(min=-total.max, max=-total.min, mean=-total.mean)
        nearby = nearby._replace(values=tuple(-value for value in nearby.values))
    stats = _stats(view.dtype, view, total, first)
    return Measurement(stats, total, None if first is None else lambda: nearby)


def _stats(dtype: str, view: View, tally: Tally, first_bad: Index | None) -> Stats:
    counts = tally.numel, tally.nan, tally.pos_inf + tally.neg_inf, tally.zero
    return Stats(dtype, view.shape, view.device, *counts, *tally[5:8], first_bad)


def _nearby(buffer: Buffer, position: int, index: Index, shape: tuple[int, ...]) -> Nearby:
    """``position`` is in the buffer, which may be a piece of the tensor that ``index`` is in."""
    buffer = dispatch.addressable(buffer)
    within = unravel(position, buffer.shape)
    before = after = stride = 0
    if within and index:
        before = min(within[-1], index[-1], _NEIGHBOURS)
        after = min(buffer.shape[-1] - 1 - within[-1], shape[-1] - 1 - index[-1], _NEIGHBOURS)
        stride = buffer.strides[-1]
    offset = sum(i * step for i, step in zip(within, buffer.strides, strict=True)) - before * stride
    row = buffer._replace(
        address=buffer.address + offset, shape=(before + 1 + after,), strides=(stride,)
    )
    with np.errstate(all="ignore"):
        values = dispatch.on_host(row).as_reals().as_array().astype(np.float64).tolist()
    return Nearby(tuple(complex(*v) if isinstance(v, list) else v for v in values), before)
