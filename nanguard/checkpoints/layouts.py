"""How a strided tensor lies in a file's bytes, and how it is cut up to be read."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..base.errors import UnreadableError
from ..devices.formats import Format
from ..devices.protocol import Index, dense_strides
from ..tensors.views import unravel

# A chunk is still in the core's own cache when it is measured, and is too small for the backend
# to start threads of its own.
CHUNK = 1000 << 10
LEAST_LARGE = 128 << 10
"""Below this cost, a tensor's time goes to Python, and threads would only take turns."""


class Box(NamedTuple):
    origin: Index
    shape: tuple[int, ...]

    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.origin, self.shape, strict=True))


def span_of(shape: Sequence[int], strides: Sequence[int], size: int) -> int:
    if 0 in shape:
        return 0
    return size + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class Grid:
    """Cuts a strided tensor into tiles that each span at most ``room`` bytes, in storage order."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], size: int, room: int) -> None:
        self._shape, self.tile, self._cuts = shape, list(shape), []
        for axis in sorted(range(len(shape)), key=lambda axis: -strides[axis]):
            if not strides[axis] or span_of(self.tile, strides, size) <= room:
                break
            self.tile[axis] = 1
            self.tile[axis] += max(0, room - span_of(self.tile, strides, size)) // strides[axis]
            self._cuts.append(axis)
        self._counts = [-(-shape[axis] // self.tile[axis]) for axis in self._cuts]
        self.count = 0 if 0 in shape else math.prod(self._counts)

    def box(self, number: int) -> Box:
        origin, shape = [0] * len(self.tile), self.tile.copy()
        for axis, place in zip(self._cuts, unravel(number, self._counts), strict=True):
            origin[axis] = place * shape[axis]
            shape[axis] = min(shape[axis], self._shape[axis] - origin[axis])
        return Box(tuple(origin), tuple(shape))


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Layout:
    format: Format
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    swapped: bool
    is_dense: bool
    span: int
    cost: int
    is_small: bool
    """It is read and measured whole."""


@functools.lru_cache(maxsize=1024)
def layout_of(
    fmt: Format, shape: tuple[int, ...], strides: tuple[int, ...] | None, swapped: bool
) -> Layout:
    """Most tensors are like an earlier one. With no ``strides``, it is row-major."""
    shape, size = tuple(map(int, shape)), fmt.size
    if math.prod(filter(None, shape)) * size >= 2**63:
        raise UnreadableError(f"its shape, {list(shape)}, is impossible")
    dense = dense_strides(shape, size)
    # The stride of an axis of one element may be anything.
    axes = zip(shape, dense if strides is None else strides, dense, strict=True)
    strides = tuple(int(own) if n > 1 and 0 not in shape else usual for n, own, usual in axes)
    cost = span = span_of(shape, strides, size)
    if strides != dense:
        if span > CHUNK:
            grid = Grid(shape, strides, size, CHUNK)
            cost = grid.count * span_of(grid.tile, strides, size)
        cost = max(cost, size * math.prod(itertools.compress(shape, strides)))
    swapped = swapped and size > 1
    return Layout(fmt, shape, strides, swapped, strides == dense, span, cost, cost < LEAST_LARGE)
