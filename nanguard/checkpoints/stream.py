"""Brings a stored tensor's bytes into memory a chunk at a time.

Files are read, not mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..errors import UnreadableError
from ..formats import BY_DTYPE
from ..protocol import Buffer
from ..views import Composite, Locate, Piece, in_order, scattered

Progress = Callable[[int], object]
"""Hears how many more bytes of a file have been read."""

Entry = tuple[str, Composite | str]
"""A name, which is empty for the file itself, and the tensor or the reason why it is unread."""

CHUNK = 4 << 20


class Stream:
    """A file, or a member of an archive."""

    def __init__(
        self, file: IO[bytes], size: int, progress: Progress | None, parent: Stream | None = None
    ) -> None:
        self.file, self.size, self.progress = file, size, progress
        # Pages that are never touched cost nothing, so small files stay cheap.
        self._chunk: NDArray[np.uint8] = parent._chunk if parent else np.empty(CHUNK, np.uint8)

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset + count)
        data = bytearray(count)
        self._fill(offset, memoryview(data))
        return bytes(data)

    def head(self, count: int) -> bytes:
        return self.read(0, min(count, self.size))

    def require(self, end: int) -> None:
        if end > self.size:
            raise UnreadableError(f"it is truncated: it has {self.size:,} bytes, and needs {end:,}")

    def chunks(self, offset: int, count: int, unit: int) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """Whole units of ``unit`` bytes, with the number of the first. Each replaces the last."""
        memory = self._chunk if unit <= CHUNK else np.empty(unit, np.uint8)
        step = len(memory) // unit
        for first in range(0, count, step):
            chunk = memory[: min(step, count - first) * unit]
            self._fill(offset + first * unit, chunk.data)
            if self.progress is not None:
                self.progress(len(chunk))
            yield first, chunk

    def _fill(self, offset: int, memory: memoryview) -> None:
        file: Any = self.file
        try:
            file.seek(offset, os.SEEK_SET)
            while len(memory):
                if not (count := file.readinto(memory)):
                    raise EOFError
                memory = memory[count:]
        except EOFError:
            raise UnreadableError("it was truncated, or shrank while it was being read") from None
        except Exception as error:  # Each decompressor has an exception of its own.
            raise UnreadableError(f"it could not be read: {reason(error)}") from error


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def stored_array(
    stream: Stream,
    offset: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    *,
    fortran: bool = False,
    fields: tuple[str, ...] = (),
) -> Composite | str:
    """A dense array, or the field that ``fields`` leads to in an array of records."""

    def select(records: NDArray[Any]) -> NDArray[Any]:
        for field in fields:
            records = records[field]
        return records

    sample = select(np.empty(0, dtype))
    fmt = BY_DTYPE.get(sample.dtype.newbyteorder("="))
    if fmt is None:
        return f"its dtype, {sample.dtype}, is not a number type that nanguard knows"
    inner = sample.shape[1:]

    def locate(buffer: Buffer, first: int) -> Locate:
        if not fortran:
            return in_order(shape + inner, first * math.prod(inner))

        def place(positions: NDArray[np.intp]) -> list[NDArray[np.intp]]:
            records, *within = np.unravel_index(positions, buffer.shape)
            return [*np.unravel_index(first + records, shape, order="F"), *within]

        return scattered(lambda: buffer, place)

    def pieces() -> Iterator[Piece]:
        for first, chunk in stream.chunks(offset, math.prod(shape), dtype.itemsize):
            buffer = Buffer.from_array(select(chunk.view(dtype)))
            yield Piece(buffer, locate(buffer, first))

    return Composite(fmt.name, shape + inner, "cpu", pieces)
