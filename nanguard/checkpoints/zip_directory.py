"""The list of members at the end of a zip archive.

torch.save writes a member for each tensor, and zipfile would take longer to list one than we take
to check it.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from ..base.errors import UnreadableError
from . import limits
from .stream import Source

_END = struct.Struct("<4s8xII2x")
_LOCATOR = struct.Struct("<4sI8xI")
_END_64 = struct.Struct("<4s36xQQ")
_ENTRY = struct.Struct("<4s2xBxHH4xIIIHHH8xI")
_FIELD = struct.Struct("<HH")
_LONGEST_COMMENT = 1 << 16
_NEWEST_VERSION = 63
_UTF8 = 1 << 11
_ZIP64_FIELD = 1
_IN_ZIP64_FIELD = 0xFFFF_FFFF


class Listed(NamedTuple):
    """The fields are named as ``zipfile.ZipInfo`` names them."""

    filename: str
    orig_filename: str
    flag_bits: int
    compress_type: int
    CRC: int
    compress_size: int
    file_size: int
    header_offset: int


def read(source: Source) -> tuple[list[Listed], int]:
    """The members, and where the directory starts."""
    try:
        end, size, claimed_start = _end(source)
        if size > end:
            raise ValueError
        if size > limits.LARGEST_HEADER:
            raise UnreadableError(
                f"its zip directory claims {size:,} bytes; the limit is {limits.LARGEST_HEADER:,}"
            )
        return _entries(source.read(end - size, size), end - size - claimed_start), end - size
    except UnreadableError:
        raise
    except (ValueError, struct.error):
        raise UnreadableError("it is a zip archive that is truncated or corrupt") from None


def _end(source: Source) -> tuple[int, int, int]:
    """Where the directory ends, its size, and where it says that it starts."""
    if (end := source.size - _END.size) < 0:
        raise ValueError
    record = source.read(end, _END.size)
    if not (record.startswith(b"PK\5\6") and record.endswith(b"\0\0")):  # It has a comment.
        first = max(end - _LONGEST_COMMENT, 0)
        tail = source.read(first, source.size - first)
        end = first + tail.rindex(b"PK\5\6")
        record = tail[end - first :]
    _, size, start = _END.unpack_from(record)
    if (locator := end - _LOCATOR.size) >= 0:
        signature, disk, disks = _LOCATOR.unpack(source.read(locator, _LOCATOR.size))
        if signature == b"PK\6\7":
            if disk or disks > 1 or (wide := locator - _END_64.size) < 0:
                raise ValueError
            signature, *place = _END_64.unpack(source.read(wide, _END_64.size))
            if signature == b"PK\6\6":
                end, (size, start) = wide, place
    return end, size, start


def _entries(data: bytes, shift: int) -> list[Listed]:
    """``shift`` is how much later the archive begins than it says."""
    entries, at = [], 0
    unpack, fixed, new = _ENTRY.unpack_from, _ENTRY.size, tuple.__new__
    while at < len(data):
        signature, version, flags, method, crc, packed, size, length, extra, comment, offset = (
            unpack(data, at)
        )
        if signature != b"PK\1\2" or version > _NEWEST_VERSION:
            raise ValueError
        at += fixed + length
        raw = data[at - length : at]
        name = raw.decode() if flags & _UTF8 or raw.isascii() else raw.decode("cp437")
        if extra:
            size, packed, offset = _widened(data[at : at + extra], [size, packed, offset])
        at += extra + comment
        shown = name.partition("\0")[0] if "\0" in name else name
        entries.append(new(Listed, (shown, name, flags, method, crc, packed, size, offset + shift)))
    return entries


def _widened(extra: bytes, numbers: list[int]) -> list[int]:
    """Those that do not fit in 32 bits are in an extra field, in this order."""
    at = 0
    while at + _FIELD.size <= len(extra):
        kind, length = _FIELD.unpack_from(extra, at)
        at += _FIELD.size + length
        if at > len(extra):
            raise ValueError
        field = extra[at - length : at]
        for place, number in enumerate(numbers if kind == _ZIP64_FIELD else ()):
            if number == _IN_ZIP64_FIELD:
                (numbers[place],), field = struct.unpack_from("<Q", field), field[8:]
    return numbers
