"""Tensors that lie in a file, and come into memory a piece at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UnreadableError
from ..devices.formats import Format
from ..devices.protocol import Buffer, Index, dense_strides
from ..tensors.adapter import Role
from ..tensors.views import Locate, Piece, in_order, moved, shifted, unpack, unravel
from . import layouts
from .layouts import Box, Grid, Layout, layout_of, span_of
from .stream import Source

CHUNKS_IN_A_PART = 16
_REGIONS_IN_A_PART = 64
_STORED = Role.STORED  # An enum is slow to look into.

Part = Callable[[], Iterable[Piece]]


class Extent(NamedTuple):
    """What one read takes of a strided tensor, ``offset`` bytes from its first element."""

    offset: int
    span: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    locate: Locate


class Stored:
    __slots__ = (
        "concurrent",
        "cost",
        "dtype",
        "footprint",
        "is_parameter",
        "role",
        "shape",
        "table",
    )

    def __init__(self, dtype: str, shape: tuple[int, ...], cost: int, concurrent: bool) -> None:
        self.dtype, self.shape = dtype, shape
        self.cost = cost
        """About how many bytes a pass over it takes."""
        self.concurrent = concurrent
        """Its parts may be read by several threads at once."""
        self.is_parameter = False
        self.role = _STORED
        """What the file says about it, if it is not a parameter."""
        self.footprint = layouts.CHUNK
        """About how much memory reading one of its parts takes."""
        self.table: object = None
        """Neighbours with the same one share their reads, so their parts are taken in turns."""

    def parts(self) -> Iterable[Part]:
        """They cover it once, and are the same on every machine, so that sums are too."""
        grid = Grid(self.shape, dense_strides(self.shape, 1), 1, layouts.CHUNK // 6)

        def pieces(numbers: range) -> Iterator[Piece]:
            return (piece for box in map(grid.box, numbers) for piece in self._pieces(box))

        return _in_parts(pieces, range(grid.count), _REGIONS_IN_A_PART)

    def region(self, box: Box) -> NDArray[Any]:
        """The values in one of ``boxes``."""
        raise NotImplementedError

    def components(self) -> dict[str, Stored] | None:
        """The dense tensors that it is kept as, if it is sparse and has no regions."""
        return None

    def settle(self) -> None:
        """Called once its parts are read, for a tensor whose shape is not known before."""

    def _pieces(self, box: Box) -> Iterable[Piece]:
        return [self._piece(self.region(box), box)]

    def _piece(self, values: NDArray[Any], box: Box) -> Piece:
        return _placed(Buffer.from_array(values), box.origin)


Entry = tuple[str, Stored | str]
"""A name, which is empty for the file itself, and the tensor or the reason why it is unread."""


def boxes(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Runs of at most ``most`` elements that cover a tensor in row-major order."""
    grid = Grid(shape, dense_strides(shape, 1), 1, most)
    return map(grid.box, range(grid.count))


def _in_parts(pieces: Callable[[range], Iterable[Piece]], numbers: range, each: int) -> list[Part]:
    firsts = range(0, len(numbers), each)
    return [functools.partial(pieces, numbers[first : first + each]) for first in firsts]


def _placed(buffer: Buffer, origin: Index) -> Piece:
    return moved(Piece(buffer, in_order(buffer.shape)), functools.partial(shifted, origin))


class Strided(Stored):
    """``offset`` and ``strides`` are in bytes. No stride is negative."""

    __slots__ = ("format", "layout", "offset", "source", "strides", "swapped")

    def __init__(
        self,
        source: Source,
        offset: int,
        fmt: Format,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None = None,
        swapped: bool = False,
    ) -> None:
        layout = self.layout = layout_of(fmt, shape, strides, swapped)
        if layout.span:
            source.require(offset + layout.span)
        self.source, self.offset, self.format = source, offset, fmt
        self.strides, self.swapped = layout.strides, layout.swapped
        super().__init__(fmt.name, shape, layout.cost, source.concurrent)

    @classmethod
    def laid_out(cls, source: Source, offset: int, layout: Layout) -> Strided:
        return cls(source, offset, layout.format, layout.shape, layout.strides, layout.swapped)

    def parts(self) -> Iterable[Part]:
        count, extent = self.extents()

        def pieces(numbers: range) -> Iterator[Piece]:
            memory = new_memory(extent(0).span)
            for each in map(extent, numbers):
                yield Piece(self._load(each, memory), each.locate)

        return _in_parts(pieces, range(count), CHUNKS_IN_A_PART)

    def extents(self) -> tuple[int, Callable[[int], Extent]]:
        """How many cover it, and each by its number. None spans more than the first."""
        size, total = self.format.size, math.prod(self.shape)
        if not self.layout.is_dense:
            grid = Grid(self.shape, self.strides, size, layouts.CHUNK)
            return grid.count, lambda number: self._extent(grid.box(number))
        most = max(layouts.CHUNK // size, 1)

        def run(number: int) -> Extent:
            start = number * most
            count = min(most, total - start)
            return Extent(
                start * size, count * size, (count,), (size,), in_order(self.shape, start)
            )

        return -(-total // most), run

    def whole(self) -> Extent:
        return Extent(0, self.layout.span, self.shape, self.strides, in_order(self.shape))

    def buffer(self, extent: Extent, memory: Buffer, at: int = 0) -> Buffer:
        """An extent whose bytes have been read to ``at`` in ``memory``."""
        layout = self.format, extent.shape, extent.strides
        return Buffer(memory.address + at, *layout, memory.owner, False, "cpu", self.swapped)

    def region(self, box: Box) -> NDArray[Any]:
        """Any box will do."""
        values = np.empty(box.shape, self.format.dtype)
        grid = Grid(box.shape, self.strides, self.format.size, layouts.CHUNK)
        memory = new_memory(span_of(grid.tile, self.strides, self.format.size))
        for tile in map(grid.box, range(grid.count)):
            extent = self._extent(Box(shifted(box.origin, tile.origin), tile.shape))
            buffer = self._load(extent, memory)
            values[tile.slices()] = buffer._replace(swapped=False).as_array()
        if self.swapped:  # By hand, because ml_dtypes' types have no byte order.
            numbers = values.reshape(-1).view(np.uint8).reshape(-1, self.format.real.size)
            numbers[:] = numbers[:, ::-1]
        return values

    def _extent(self, box: Box) -> Extent:
        def locate(position: int) -> tuple[Index, int]:
            return shifted(box.origin, unravel(position, box.shape)), position

        offset = sum(map(int.__mul__, box.origin, self.strides))
        span = span_of(box.shape, self.strides, self.format.size)
        return Extent(offset, span, box.shape, self.strides, locate)

    def _load(self, extent: Extent, memory: Buffer) -> Buffer:
        self.source.load(self.offset + extent.offset, memory.owner.data[: extent.span])
        return self.buffer(extent, memory)


def new_memory(size: int) -> Buffer:
    return Buffer.from_array(np.empty(size, np.uint8))


class Computed(Stored):
    """Values that are worked out from those of another tensor, as quantized ones are."""

    __slots__ = ("_compute",)

    def __init__(
        self,
        dtype: str,
        shape: tuple[int, ...],
        basis: Stored,
        compute: Callable[[Box], NDArray[Any]],
    ) -> None:
        super().__init__(dtype, shape, max(basis.cost, 4 * math.prod(shape)), basis.concurrent)
        self._compute = compute

    def region(self, box: Box) -> NDArray[Any]:
        with np.errstate(all="ignore"):
            return np.asarray(self._compute(box))


def encoded(
    dtype: str,
    shape: tuple[int, ...],
    blocks: Strided,
    decode: Callable[[NDArray[np.uint8]], NDArray[Any]],
) -> Stored:
    """Each row of ``blocks`` holds the same number of values, in row-major order."""

    def compute(box: Box) -> NDArray[Any]:
        each, count = math.prod(shape) // blocks.shape[0], math.prod(box.shape)
        first, skipped = divmod(sum(map(int.__mul__, box.origin, dense_strides(shape, 1))), each)
        rows = blocks.region(Box((first, 0), (-(-(skipped + count) // each), blocks.shape[1])))
        return decode(rows).reshape(-1)[skipped : skipped + count].reshape(box.shape)

    return Computed(dtype, shape, blocks, compute)


def packed(data: Strided, fmt: Format, bits: int, shape: tuple[int, ...]) -> Stored:
    """Values narrower than a byte, in a dense run of bytes."""
    unit = math.lcm(bits, 8) // 8
    rows = Strided(data.source, data.offset, data.format, (math.prod(data.shape) // unit, unit))
    return encoded(fmt.name, shape, rows, lambda raw: unpack(raw.ravel(), bits, fmt).as_array())


class Assembled(Stored):
    """Chunks, each with the index of its first element in the whole."""

    __slots__ = ("_chunks", "_format")

    def __init__(self, shape: tuple[int, ...], chunks: Sequence[tuple[Index, Strided]]) -> None:
        self._chunks, self._format = chunks, chunks[0][1].format
        for origin, chunk in chunks:
            fits = len(origin) == len(chunk.shape) == len(shape) and (
                not chunk.cost or all(map(int.__le__, shifted(origin, chunk.shape), shape))
            )
            if not fits or chunk.format is not self._format:
                raise UnreadableError("its chunks do not fit its shape and dtype")
        cost, concurrent = sum(c.cost for _, c in chunks), all(c.concurrent for _, c in chunks)
        super().__init__(self._format.name, shape, cost, concurrent)

    def parts(self) -> Iterable[Part]:
        def pieces(origin: Index, part: Part) -> Iterator[Piece]:
            return (moved(piece, functools.partial(shifted, origin)) for piece in part())

        return [
            functools.partial(pieces, origin, part)
            for origin, chunk in self._chunks
            for part in chunk.parts()
        ]

    def region(self, box: Box) -> NDArray[Any]:
        values = np.zeros(box.shape, self._format.dtype)
        for origin, chunk in self._chunks:
            low = tuple(map(max, origin, box.origin))
            high = map(min, shifted(origin, chunk.shape), shifted(box.origin, box.shape))
            shape = tuple(map(int.__sub__, high, low))
            if min(shape, default=1) > 0:
                there, here = (tuple(map(int.__sub__, low, at)) for at in (origin, box.origin))
                values[Box(here, shape).slices()] = chunk.region(Box(there, shape))
        return values


class Masked(Stored):
    """Only the values that ``mask`` does not hide count."""

    __slots__ = ("_mask", "_values")

    def __init__(self, values: Stored, mask: Stored) -> None:
        super().__init__(values.dtype, values.shape, values.cost, False)
        self._values, self._mask = values, mask

    def region(self, box: Box) -> NDArray[Any]:
        values = self._values.region(box)
        values[self._mask.region(box)] = 0
        return values

    def _pieces(self, box: Box) -> Iterable[Piece]:
        values, shown = self._values.region(box), ~self._mask.region(box)

        def locate(first: int) -> tuple[Index, int]:
            return shifted(box.origin, unravel(int(np.flatnonzero(shown)[first]), box.shape)), first

        return [Piece(Buffer.from_array(values[shown]), locate)]
