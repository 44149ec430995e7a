"""Turns views into figures, with one call for all the plain buffers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..devices import dispatch
from ..devices.protocol import Buffer, Index, Stats, Tally, Verdict
from .views import Blocks, Composite, Piece, Remote, View, pieces_of, shifted, unravel

_NEIGHBOURS = 3


class Nearby(NamedTuple):
    """The first bad value, and those on either side of it along the last axis."""

    values: tuple[complex, ...]
    place: int


_NOTHING_NEARBY = Nearby((), 0)


class Measurement(NamedTuple):
    stats: Stats
    tally: Tally
    nearby: Callable[[], Nearby] | None
    """For a tensor with a bad value. On a device it takes a copy, so it is left until needed."""


class Partial(NamedTuple):
    """The figures of some of a tensor's pieces."""

    tally: Tally
    first_bad: Index | None
    nearby: Nearby


def any_nonfinite(views: Iterable[View]) -> bool:
    return bool(find_nonfinite(views))


def find_nonfinite(views: Iterable[View]) -> Verdict:
    """It waits for no device, unless a tensor there is in several pieces."""
    buffers, composites, remotes = [], [], []
    for view in views:
        if isinstance(view, Buffer):
            buffers.append(view)
        elif view.remote is None:
            composites.append(view)
        else:
            remotes.append(view.remote)
    found = dispatch.find_nonfinite(buffers)
    if found is True or any(map(_has_nonfinite, composites)):
        return True
    return any(bad for each in _run(remotes, _has_nonfinite) for _, bad in each.results) or found


def measure(views: Sequence[View]) -> list[Measurement]:
    tallies = iter(dispatch.stats([view for view in views if isinstance(view, Buffer)]))
    remotes = [view.remote for view in views if isinstance(view, Composite) and view.remote]
    blocks = iter(_run(remotes, _of_block))
    return [
        of_buffer(view, next(tallies))
        if isinstance(view, Buffer)
        else _of_composite(view)
        if view.remote is None
        else _of_blocks(view, next(blocks))
        for view in views
    ]


def tallied(
    pieces: Iterable[Piece], stats: Callable[[list[Buffer]], list[Tally]] = dispatch.stats
) -> Partial:
    tallies, first, nearby = [], None, _NOTHING_NEARBY
    for buffer, locate in pieces:
        (tally,) = stats([buffer])
        tallies.append(tally)  # Added up later: each piece pushes Python out of the cache.
        if tally.first_bad is not None:
            index, position = locate(tally.first_bad)
            if first is None or index < first:  # Now, because the next piece may overwrite it.
                first, nearby = index, _nearby(buffer, position, index)
    return Partial(functools.reduce(Tally.then, tallies or [Tally()]), first, nearby)


def combined(
    dtype: str, shape: tuple[int, ...], device: str, partials: Sequence[Partial]
) -> Measurement:
    total = functools.reduce(Tally.then, [each.tally for each in partials] or [Tally()])
    bad = [(each.first_bad, each.nearby) for each in partials if each.first_bad is not None]
    if not bad:
        return Measurement(_stats(dtype, shape, device, total, None), total, None)
    first, (values, place) = min(bad, key=lambda pair: pair[0])
    if first:  # A piece's row may run on into the tensor's next.
        values = values[: place + max(shape[-1] - first[-1], 1)]
    stats = _stats(dtype, shape, device, total, first)
    return Measurement(stats, total, lambda: Nearby(values, place))


def _run(remotes: Sequence[Remote], work: Callable[[View], object]) -> list[Blocks]:
    return remotes[0].run([each.array for each in remotes], work) if remotes else []


def _has_nonfinite(view: View) -> bool:
    return any(dispatch.find_nonfinite([piece.buffer]) for piece in pieces_of(view))


def _of_block(view: View) -> Partial:
    return tallied(pieces_of(view))


def _of_blocks(view: Composite, blocks: Blocks) -> Measurement:
    partials = [
        each if each.first_bad is None else each._replace(first_bad=shifted(origin, each.first_bad))
        for origin, each in blocks.results
    ]
    return combined(view.dtype, blocks.shape, view.device, partials)


def of_buffer(buffer: Buffer, tally: Tally) -> Measurement:
    index = nearby = None
    if tally.first_bad is not None:
        index = unravel(tally.first_bad, buffer.shape)
        nearby = functools.partial(_nearby, buffer, tally.first_bad, index)
    stats = _stats(buffer.format.name, buffer.shape, buffer.device, tally, index)
    return Measurement(stats, tally, nearby)


def _of_composite(view: Composite) -> Measurement:
    total, first, nearby = tallied(view.pieces())
    if view.negated:
        total = total._replace(pos_inf=total.neg_inf, neg_inf=total.pos_inf)
        if total.min is not None and total.max is not None and total.mean is not None:
            total = total._replace(min=-total.max, max=-total.min, mean=-total.mean)
        nearby = nearby._replace(values=tuple(-value for value in nearby.values))
    return combined(view.dtype, view.shape, view.device, [Partial(total, first, nearby)])


def _stats(
    dtype: str, shape: tuple[int, ...], device: str, tally: Tally, first_bad: Index | None
) -> Stats:
    counts = tally.numel, tally.nan, tally.pos_inf + tally.neg_inf, tally.zero
    return Stats(dtype, shape, device, *counts, *tally[5:8], first_bad)


def _nearby(buffer: Buffer, position: int, index: Index) -> Nearby:
    """``position`` is in the buffer, which may be a piece of the tensor that ``index`` is in."""
    buffer = dispatch.addressable(buffer)
    within = unravel(position, buffer.shape)
    before = after = stride = 0
    if within and index:
        before = min(within[-1], index[-1], _NEIGHBOURS)
        after = min(buffer.shape[-1] - 1 - within[-1], _NEIGHBOURS)
        stride = buffer.strides[-1]
    offset = sum(i * step for i, step in zip(within, buffer.strides, strict=True)) - before * stride
    row = buffer._replace(
        address=buffer.address + offset, shape=(before + 1 + after,), strides=(stride,)
    )
    with np.errstate(all="ignore"):
        values = dispatch.on_host(row).as_reals().as_array().astype(np.float64).tolist()
    return Nearby(tuple(complex(*v) if isinstance(v, list) else v for v in values), before)
