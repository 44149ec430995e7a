"""Tensors that a format's own library decodes, which it can do only a whole chunk at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UnreadableError
from ..devices.formats import Format, format_of
from ..devices.protocol import Index
from ..tensors.views import Piece, shifted
from . import beside, limits
from .layouts import CHUNK, Box
from .stored import Part, Stored, boxes
from .stream import Progress, reason

TILE = 4 << 20
_CHUNKS_IN_A_TILE = 512
_BAND = 64 << 20
_COST_OF_AN_ABSENT_CHUNK = 16 << 10
_COPIES = 3  # The bytes of a chunk, the library's decoded copy, and ours.
_LONGEST_DETAIL = 200
_CORRUPT = "its values are truncated or corrupt"
# TensorStore's messages end in its source lines, and name each file by its whole path.
_NOISE = re.compile(r" \[[\w .]+='.*|^[A-Z_]+: |Error (opening|reading) .*(\"|driver): ", re.DOTALL)

Opener = Callable[[Index], IO[bytes] | None]
"""Given a chunk's place among the others, its values as a stream of bytes, if it can be had so."""

ABSENT = "absent_chunks"
"""The name, beneath its tensor's, under which chunks that are not there are unread."""


@contextlib.contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Given a broken file, a library may raise any exception."""
    try:
        yield
    except UnreadableError:
        raise
    except MemoryError:
        raise UnreadableError("it needs more memory than there is, or is corrupt") from None
    except Exception as error:
        if "Invalid key: " in reason(error):  # It refuses a path with .. or // in it.
            raise UnreadableError(f"it refers to a file {beside.OUTSIDE}") from None
        said = " ".join(_NOISE.sub("", reason(error)).split())[:_LONGEST_DETAIL]
        raise UnreadableError(f"{problem}: {said}") from None


def number_format(dtype: np.dtype[Any]) -> Format:
    if (fmt := format_of(dtype)) is None:
        raise UnreadableError(f"its dtype, {dtype}, is not a number type that nanguard knows")
    return fmt


def counts(shape: Sequence[int], chunk: Sequence[int]) -> list[int]:
    """How many chunks there are along each axis."""
    return [-(-n // max(each, 1)) for n, each in zip(shape, chunk, strict=True)]


class Chunked(Stored):
    """``load`` gives the values in any box. By default, the whole tensor is one chunk."""

    __slots__ = ("_band", "_chunk", "_format", "_load", "_opener", "_progress")

    def __init__(
        self,
        fmt: Format,
        shape: tuple[int, ...],
        load: Callable[[Box], NDArray[Any]],
        progress: Progress | None,
        *,
        chunk: Sequence[int] | None = None,
        absent: int = 0,
        concurrent: bool = False,
        opener: Opener | None = None,
    ) -> None:
        self._chunk = [max(n, 1) for n in (shape if chunk is None else chunk)]
        size = 0 if 0 in shape else fmt.size * math.prod(self._chunk)
        limits.require_decodable(shape, size, absent)
        cost = size * math.prod(counts(shape, self._chunk)) + absent * _COST_OF_AN_ABSENT_CHUNK
        super().__init__(fmt.name, shape, cost, concurrent)
        self._opener = opener if size > TILE and not absent else None
        self.footprint = _COPIES * (TILE if self._opener else max(size, TILE))
        self._format, self._load, self._progress = fmt, load, progress
        self._band: tuple[Box, NDArray[Any]] | None = None

    def parts(self) -> Iterable[Part]:
        tile = self._tile()
        starts = (range(0, n, step) for n, step in zip(self.shape, tile, strict=True))
        for origin in itertools.product(*starts) if 0 not in self.shape else ():
            shape = tuple(map(min, tile, map(int.__sub__, self.shape, origin)))
            yield functools.partial(self._tile_pieces, Box(origin, shape))

    def region(self, box: Box) -> NDArray[Any]:
        """The rows after it are kept, or a large chunk would be decoded again for each box."""
        if self._band is None or not _contains(self._band[0], box):
            self._band = None
            band = self._extended(box)
            self._band = band, self._loaded(band)
        band, values = self._band
        if _end(band) == _end(box):
            self._band = None
        within = Box(tuple(map(int.__sub__, box.origin, band.origin)), box.shape)
        return np.asarray(values[within.slices()])

    def _tile(self) -> list[int]:
        """As many whole chunks as fill a tile, along the last axes first."""
        tile, size = self._chunk.copy(), self._format.size * math.prod(self._chunk)
        room = min(TILE // size, _CHUNKS_IN_A_TILE)
        for axis, count in reversed(list(enumerate(counts(self.shape, self._chunk)))):
            taken = max(min(count, room), 1)
            tile[axis] *= taken
            room //= taken
        return tile

    def _tile_pieces(self, box: Box) -> Iterator[Piece]:
        with failing_as(_CORRUPT):
            place = tuple(map(int.__floordiv__, box.origin, self._chunk))
            stream = self._opener(place) if self._opener else None
        for values, at in self._streamed(stream, box) if stream else [(self._loaded(box), box)]:
            if self._progress is not None:
                self._progress(values.nbytes)
            yield self._piece(values, at)

    def _streamed(self, stream: IO[bytes], box: Box) -> Iterator[tuple[NDArray[Any], Box]]:
        """A chunk at the tensor's edge is stored whole, with padding beyond ``box``."""
        with failing_as(_CORRUPT):
            for run in boxes(tuple(self._chunk), min(CHUNK, TILE) // self._format.size):
                data = stream.read(size := math.prod(run.shape) * self._format.size)
                if len(data) != size:
                    raise EOFError("a chunk ends early")
                shape = tuple(map(min, run.shape, map(int.__sub__, box.shape, run.origin)))
                if min(shape) > 0:
                    values = np.frombuffer(data, self._format.dtype).reshape(run.shape)
                    at = Box(shifted(box.origin, run.origin), shape)
                    yield values[tuple(map(slice, shape))], at
            if stream.read(1):
                raise ValueError("a chunk is too long")

    def _extended(self, box: Box) -> Box:
        """On to the end of its chunks, as far as there is room."""
        shape, room = list(box.shape), max(_BAND // self._format.size, math.prod(self._chunk))
        for axis, end in reversed(list(enumerate(_end(box)))):
            end = min(end + -end % self._chunk[axis], self.shape[axis])
            most = room // max(math.prod(shape[:axis] + shape[axis + 1 :]), 1)
            shape[axis] = max(shape[axis], min(end - box.origin[axis], most))
        return Box(box.origin, tuple(shape))

    def _loaded(self, box: Box) -> NDArray[Any]:
        with failing_as(_CORRUPT):
            values = np.asarray(self._load(box))
            return values.astype(self._format.dtype, copy=False).reshape(box.shape)


def _end(box: Box) -> tuple[int, ...]:
    return shifted(box.origin, box.shape)


def _contains(outer: Box, inner: Box) -> bool:
    return all(map(int.__le__, (*outer.origin, *_end(inner)), (*inner.origin, *_end(outer))))
