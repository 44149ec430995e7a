"""Runs of bytes that can be read at any offset: a file, a part of one, or several joined.

Files are read, not mapped: a mapped file that shrinks kills the process with SIGBUS.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import io
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..base.errors import UnreadableError

Progress = Callable[[int], object]
"""Hears how many more bytes of a file have been read."""

SHRANK = "it was truncated, or shrank while it was being read"
CHUNK = 1 << 20
_TEXT_BLOCK = 1 << 18


class Source:
    __slots__ = ("base", "concurrent", "progress", "size")

    def __init__(self, size: int, progress: Progress | None, concurrent: bool) -> None:
        self.size, self.progress, self.base = size, progress, 0
        self.concurrent = concurrent
        """Several threads may read it at once."""

    def fill(self, offset: int, memory: memoryview) -> None:
        raise NotImplementedError

    def load(self, offset: int, memory: memoryview) -> None:
        """Fills it with a tensor's values, which count as progress."""
        self.fill(offset, memory)
        if self.progress is not None:
            self.progress(len(memory))

    def root(self) -> Source:
        """What it is a window on, from ``base`` onwards; or itself."""
        return self

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset + count)
        data = bytearray(count)
        self.fill(offset, memoryview(data))
        return bytes(data)

    def read_each(self, offsets: Sequence[int], count: int) -> bytes:
        """So many bytes from each place, end to end."""
        return b"".join([self.read(offset, count) for offset in offsets])

    def read_at_most(self, offset: int, count: int) -> bytes:
        return self.read(offset, min(count, self.size - offset)) if offset < self.size else b""

    def head(self, count: int) -> bytes:
        return self.read_at_most(0, count)

    def chunks(self, offset: int = 0) -> Iterator[memoryview]:
        """From there to the end. One may be overwritten as soon as the next is asked for."""
        memory = memoryview(bytearray(min(CHUNK, max(self.size - offset, 0))))
        for start in range(offset, self.size, CHUNK):
            self.fill(start, chunk := memory[: self.size - start])
            yield chunk

    @property
    def is_sequential(self) -> bool:
        """It is compressed, so to step back is to begin again."""
        return False

    def require(self, end: int) -> None:
        """A test of ``size`` is no substitute: a source of unknown size weighs the claim here."""
        if end > self.size:
            raise UnreadableError(f"it is truncated: it has {self.size:,} bytes, and needs {end:,}")


class Stream(Source):
    """An open file."""

    __slots__ = ("file",)

    def __init__(self, file: IO[bytes], size: int, progress: Progress | None) -> None:
        super().__init__(size, progress, isinstance(file, io.FileIO) and hasattr(os, "preadv"))
        self.file = file

    def read_each(self, offsets: Sequence[int], count: int) -> bytes:
        if self.concurrent and min(offsets) >= 0 and max(offsets) + count <= self.size:
            with contextlib.suppress(OSError):  # ``fill`` meets it again, and words it.
                read = functools.partial(os.pread, self.file.fileno(), count)
                if len(data := b"".join(map(read, offsets))) == count * len(offsets):
                    return data
        return super().read_each(offsets, count)

    def fill(self, offset: int, memory: memoryview) -> None:
        file: Any = self.file
        try:
            while len(memory):
                if self.concurrent:
                    count = os.preadv(file.fileno(), [memory], offset)
                else:
                    file.seek(offset)
                    count = file.readinto(memory)
                if not count:
                    raise EOFError
                memory, offset = memory[count:], offset + count
        except EOFError:
            raise UnreadableError(SHRANK) from None
        except UnreadableError:
            raise
        except Exception as error:  # zlib and zipfile each have an exception of their own.
            raise unreadable(error) from error


def in_memory(data: bytes, progress: Progress | None = None) -> Source:
    return Stream(io.BytesIO(data), len(data), progress)


class Reopened(Source):
    """A file that is open only during each read, so that thousands can be in use."""

    __slots__ = ("_path",)

    def __init__(self, path: Path, progress: Progress | None) -> None:
        super().__init__(path.stat().st_size, progress, True)
        self._path = path

    def fill(self, offset: int, memory: memoryview) -> None:
        try:
            with open(self._path, "rb", buffering=0) as file:
                Stream(file, self.size, None).fill(offset, memory)
        except OSError as error:
            raise unreadable(error) from error


class Window(Source):
    __slots__ = ("_root",)

    def __init__(self, whole: Source, start: int, size: int) -> None:
        whole.require(start + size)
        self.size, self.progress, self.concurrent = size, whole.progress, whole.concurrent
        self._root, self.base = whole.root(), whole.base + start

    def root(self) -> Source:
        return self._root

    def fill(self, offset: int, memory: memoryview) -> None:
        self._root.fill(self.base + offset, memory)

    @property
    def is_sequential(self) -> bool:
        return self._root.is_sequential


class Joined(Source):
    __slots__ = ("_parts", "_starts")

    def __init__(self, parts: Sequence[Source]) -> None:
        self._parts = parts
        self._starts = [0, *itertools.accumulate(part.size for part in parts)]
        progress = parts[0].progress if parts else None
        super().__init__(self._starts[-1], progress, all(part.concurrent for part in parts))

    def fill(self, offset: int, memory: memoryview) -> None:
        while len(memory):
            number = bisect.bisect(self._starts, offset) - 1
            count = min(len(memory), self._starts[number + 1] - offset)
            self._parts[number].fill(offset - self._starts[number], memory[:count])
            memory, offset = memory[count:], offset + count


def latin1(text: Source) -> Source:
    """Pickle protocol 2 has no bytes, and writes each as the UTF-8 of a Latin-1 character."""
    blocks, start, last = [], 0, [(text, b"")]
    while start < text.size:
        data = np.frombuffer(text.read(start, min(_TEXT_BLOCK, text.size - start)), np.uint8)
        if data[-1] >= 0xC0 and start + len(data) < text.size:  # It ends within a character.
            data = np.append(data, np.frombuffer(text.read(start + len(data), 1), np.uint8))
        count = int(np.count_nonzero(data >> 6 != 2))
        blocks.append(_Latin1Block(Window(text, start, len(data)), count, last))
        start += len(data)
    return Joined(blocks)


class _Latin1Block(Source):
    __slots__ = ("_last", "_text")

    def __init__(self, text: Source, size: int, last: list[tuple[Source, bytes]]) -> None:
        super().__init__(size, text.progress, False)
        self._text, self._last = text, last

    def fill(self, offset: int, memory: memoryview) -> None:
        # A block that two reads share is kept, because a compressed source cannot step back.
        block, data = self._last[0]
        if block is not self:
            try:
                data = self._text.head(self._text.size).decode().encode("latin-1")
            except UnicodeError:
                raise UnreadableError("its bytes are corrupt") from None
        if len(data) != self.size:
            raise UnreadableError("it changed while it was being read")
        self._last[0] = (self, data) if offset + len(memory) < self.size else (self._text, b"")
        memory[:] = data[offset : offset + len(memory)]


class AsFile(io.RawIOBase):
    """For a library that wants a file."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self._source.size - self._position
        if (count := left if size < 0 else min(size, left)) <= 0:
            return b""
        self._position += count
        return self._source.read(self._position - count, count)

    def readinto(self, memory: Any) -> int:
        data = self.read(len(memory))
        memory[: len(data)] = data
        return len(data)


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def unreadable(error: Exception) -> UnreadableError:
    return UnreadableError(f"it could not be read: {reason(error)}")
