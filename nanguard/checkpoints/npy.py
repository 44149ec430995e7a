"""NumPy's .npy, alone or as the members of an .npz archive."""

from __future__ import annotations

import io
import math
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib import format as npy_format

from ..errors import UnreadableError
from ..frameworks.numpy import holds_text
from ..nest import join
from .stream import Entry, Stream, reason, stored_array

_MAGIC = b"\x93NUMPY"
LARGEST_HEADER = 1 << 18
LARGEST_RECORD = 64 << 20
_RAW_BYTES = "it was saved as raw bytes (V{}), as bfloat16 and float8 are, so its dtype is lost"


def matches(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def read(stream: Stream, name: str = "") -> Iterator[Entry]:
    """``np.save`` on an open file appends, so more arrays may follow the first."""
    offset = number = 0
    while offset < stream.size or not number:
        if not matches(stream.read(offset, min(len(_MAGIC), stream.size - offset))):
            raise UnreadableError(f"it has {stream.size - offset:,} bytes that are not an array")
        offset, shape, fortran, dtype = _header(stream, offset)
        if dtype.hasobject:
            raise UnreadableError("it is a pickled object array, which nanguard cannot read yet")
        end = offset + math.prod(shape) * dtype.itemsize
        stream.require(end)
        own = join(name, number) if number or end < stream.size else name
        for fields, part in _fields(dtype):
            label = join(own, ".".join(fields))
            if part.kind == "V":
                yield (
                    label,
                    _RAW_BYTES.format(part.itemsize),
                )
            else:
                yield (
                    label,
                    stored_array(stream, offset, dtype, shape, fortran=fortran, fields=fields),
                )
        offset, number = end, number + 1


def read_archive(stream: Stream, archive: zipfile.ZipFile) -> Iterator[Entry]:
    for info in archive.infolist():
        if info.is_dir():
            continue
        name = info.filename.removesuffix(".npy")
        try:
            file = archive.open(info)
        except Exception as error:  # Encrypted, damaged, or compressed by an unknown method.
            yield name, f"it could not be read: {reason(error)}"
            continue
        with file:
            try:
                yield from read(Stream(file, info.file_size, stream.progress, stream), name)
            except UnreadableError as error:
                yield name, error.reason


def _header(stream: Stream, offset: int) -> tuple[int, tuple[int, ...], bool, np.dtype[Any]]:
    """Where the data starts, and its shape, order and type."""
    major = stream.read(offset + len(_MAGIC), 2)[0]
    if major not in (1, 2, 3):
        raise UnreadableError(f"it is of an unknown .npy version, {major}")
    offset += len(_MAGIC) + 2
    prefix = stream.read(offset, 2 if major == 1 else 4)
    length = int.from_bytes(prefix, "little")
    if length > LARGEST_HEADER:
        raise UnreadableError(
            f"its header claims {length:,} bytes; the limit is {LARGEST_HEADER:,}"
        )
    text = stream.read(offset + len(prefix), length)
    try:
        if major == 3:  # As version 2, but in UTF-8. NumPy's reader for it is private.
            text = text.decode().encode("ascii", "backslashreplace")
        framed = io.BytesIO(len(text).to_bytes(4, "little") + text)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            shape, fortran, dtype = npy_format.read_array_header_2_0(framed, 6 * LARGEST_HEADER)
    except Exception as error:  # It evaluates a Python literal, which can fail in many ways.
        raise UnreadableError(f"its .npy header is corrupt: {reason(error)[:200]}") from None
    if (
        min(shape, default=0) < 0
        or len(shape) > 32
        or dtype.shape
        or dtype.itemsize > LARGEST_RECORD
    ):
        raise UnreadableError("its .npy header is corrupt: the shape or dtype is impossible")
    return offset + len(prefix) + length, tuple(map(int, shape)), fortran and len(shape) > 1, dtype


def _fields(
    dtype: np.dtype[Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], np.dtype[Any]]]:
    """The parts of a record that are not text. A plain type is its own only part."""
    if dtype.names:
        for name in dtype.names:
            yield from _fields(dtype[name].base, (*path, name))
    elif not holds_text(dtype):
        yield path, dtype
