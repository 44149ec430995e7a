"""Where the weights in a compressed file are kept while they are read.

Readers jump about in a file, and a compressed stream cannot. So it is decompressed once, into a
temporary file that has no name, and that the system removes however the process ends.
"""

from __future__ import annotations

import tempfile
import weakref
from typing import IO

from ..base.errors import UnreadableError
from . import limits
from .stream import CHUNK, Source, Stream, in_memory, reason

_MOST_IN_MEMORY = 1 << 20
_MOST_RESERVED = 16 << 20
_ZEROS = bytes(CHUNK)


class Spool:
    """One for a file and all the files within it, so that nesting multiplies no limit."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._decompressed = self._in_memory = self._reserved = self._end = 0
        self._file: IO[bytes] | None = None

    def count(self, decompressed: int) -> None:
        self.expect(self._decompressed + decompressed)
        self._decompressed += decompressed

    def expect(self, total: int) -> None:
        limits.require_modest(total, self._size, "it decompresses")

    def reserve(self, size: int) -> bool:
        """Whether a reader may keep so many more bytes in memory, to save reading them again."""
        if self._reserved + size > _MOST_RESERVED:
            return False
        self._reserved += size
        return True

    def seekable(self, source: Source) -> Source:
        if not source.is_sequential:
            return source
        if self._in_memory + source.size <= _MOST_IN_MEMORY:
            self._in_memory += source.size
            return in_memory(source.read(0, source.size))
        try:
            return self._copied(source)
        except OSError as error:
            raise UnreadableError(
                f"it could not be decompressed into the temporary folder ({reason(error)}); "
                "set TMPDIR to one with room for it"
            ) from None

    def _copied(self, source: Source) -> Source:
        if self._file is None:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = end = self._end
        try:
            for chunk in source.chunks():
                # Zeros, which are what a bomb is made of, become a hole that takes no room.
                rest = chunk[:0] if _ZEROS.startswith(chunk) else chunk
                self._file.seek(end)
                while rest:
                    rest = rest[self._file.write(rest) :]
                end += len(chunk)
            self._end = end
        finally:
            self._file.truncate(self._end)
        return _Kept(self, Stream(self._file, end, None), start)


class _Kept(Source):
    __slots__ = ("_spool", "_start", "_stream")

    def __init__(self, spool: Spool, stream: Stream, start: int) -> None:
        super().__init__(stream.size - start, None, stream.concurrent)
        self._spool = spool  # Its file is closed when the last tensor in it is let go.
        self._stream, self._start = stream, start

    def fill(self, offset: int, memory: memoryview) -> None:
        self._stream.fill(self._start + offset, memory)
