"""Lets tensors share reads: small ones that lie side by side, and any that have bytes in common."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..devices.protocol import Buffer
from . import layouts
from .bundles import Bundle
from .layouts import Layout
from .stored import Extent, Stored, Strided, new_memory
from .stream import Source

MOST_IN_A_RUN = 256
_WIDEST_GAP = 512  # Room for the header that a zip archive puts before each storage.

Row = tuple[int, int, Layout]
"""Where a strided tensor starts in its root source, its number among all tensors, and its form."""


class Alone(NamedTuple):
    number: int
    tensor: Stored


class Run(NamedTuple):
    """Small tensors that one read covers."""

    root: Source
    start: int
    end: int
    rows: Sequence[Row]

    def buffers(self) -> list[Buffer]:
        memory = new_memory(self.end - self.start)
        self.root.load(self.start, memory.owner.data)
        origin, owner = memory.address - self.start, memory.owner
        fields = [
            (origin + at, it.format, it.shape, it.strides, owner, False, "cpu", it.swapped, 0, None)
            for at, _, it in self.rows
        ]
        # Buffer's own constructor takes twice as long.
        return list(map(tuple.__new__, itertools.repeat(Buffer), fields))

    def apart(self) -> list[Run]:
        return [Run(self.root, at, at + it.span, [(at, n, it)]) for at, n, it in self.rows]


class Overlap(NamedTuple):
    """Views of the same bytes, of which at least one is large. They go by their numbers."""

    root: Source
    tensors: dict[int, Strided]

    def buffers(self) -> Iterator[tuple[int, Extent, Buffer]]:
        """Every extent of each tensor, in one pass. A buffer lasts until the next is asked for."""
        wholes = [each.layout.span for each in self.tensors.values() if each.layout.is_small]
        memory = new_memory(max([2 * layouts.CHUNK, *wholes]))
        data = memory.owner.data
        low = high = 0  # What is in memory.
        for start, number, extent in heapq.merge(
            *itertools.starmap(_extents, self.tensors.items())
        ):
            end = start + extent.span
            if not low <= start < high:
                low = high = start
            elif end - low > len(data):
                data[: high - start] = data[start - low : high - low]
                low = start
            if end > high:
                self.root.load(high, data[high - low : end - low])
                high = end
            yield number, extent, self.tensors[number].buffer(extent, memory, start - low)


Group = Alone | Run | Overlap


def _extents(number: int, tensor: Strided) -> Iterator[tuple[int, int, Extent]]:
    count, extent = (1, lambda _: tensor.whole()) if tensor.layout.is_small else tensor.extents()
    return ((tensor.offset + each.offset, number, each) for each in map(extent, range(count)))


def grouped(contents: Iterable[Stored | Bundle]) -> Iterator[Group]:
    """Tensors are numbered in the order given. The groups are in the file's order, because a
    compressed source cannot step back."""
    homes: dict[Source | Alone, list[Row]] = {}
    number = 0
    for each in contents:
        if isinstance(each, Bundle):
            base = each.source.base
            starts = [base + offset for offset in each.offsets] if base else each.offsets
            rows = zip(starts, itertools.count(number), each.layouts)
            homes.setdefault(each.source.root(), []).extend(rows)
            number += len(starts)
            continue
        if isinstance(each, Strided):
            row = each.source.base + each.offset, number, each.layout
            homes.setdefault(each.source.root(), []).append(row)
        else:
            homes[Alone(number, each)] = []
        number += 1
    for home, own in homes.items():
        if isinstance(home, Alone):
            yield home
        else:
            own.sort()
            yield from _groups(home, own)


def _groups(root: Source, rows: list[Row]) -> Iterator[Group]:
    done = 0
    for first, last in _around_large(rows):
        yield from _runs(root, rows[done:first])
        tensors = {n: Strided.laid_out(root, at, layout) for at, n, layout in rows[first:last]}
        is_alone = len(tensors) == 1 and not rows[first][2].is_small
        yield Alone(*tensors.popitem()) if is_alone else Overlap(root, tensors)
        done = last
    yield from _runs(root, rows[done:])


def _around_large(rows: list[Row]) -> Iterator[tuple[int, int]]:
    """Each range of tensors that are linked by common bytes, if one has no place in a run."""
    first, end, has_large = 0, 0, False
    for place, (start, _, layout) in enumerate(rows):
        if start >= end:
            if has_large:
                yield first, place
            first, has_large = place, False
        if not layout.is_small or layout.span > layouts.CHUNK:
            has_large = True
        if start + layout.span > end:
            end = start + layout.span
    if has_large:
        yield first, len(rows)


def _runs(root: Source, rows: list[Row]) -> Iterator[Run]:
    first = 0
    while first < len(rows):
        low = high = rows[first][0]
        last, full = first, low + layouts.CHUNK
        # One that has bytes in common with the run joins it even so, up to twice the size.
        for place in range(first, len(rows)):
            start, _, layout = rows[place]
            if start >= high:
                if start - high > _WIDEST_GAP or start > full or last - first >= MOST_IN_A_RUN:
                    break
            elif start > full + layouts.CHUNK:
                break
            if start + layout.span > high and layout.span:  # An empty one may lie past the end.
                high = start + layout.span
            last += 1
        yield Run(root, low, high, rows[first:last])
        first = last
