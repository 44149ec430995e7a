"""The tensors in the bytes of a NumPy array: itself, or each field of its records."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..devices.formats import format_of, holds_text
from ..devices.protocol import dense_strides
from ..tensors.nest import join
from . import limits
from .stored import Strided
from .stream import Source

_RAW_BYTES = "it was saved as raw bytes (V{}), as bfloat16 and float8 are, so its dtype is lost"


def tensors(
    source: Source, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], *, fortran: bool
) -> Iterator[tuple[str, Strided | str]]:
    """Text is passed over."""
    if fortran:
        strides = dense_strides(shape[::-1], dtype.itemsize)[::-1]
    else:
        strides = dense_strides(shape, dtype.itemsize)
    return _fields(source, offset, dtype, shape, strides, "")


def _fields(
    source: Source,
    offset: int,
    dtype: np.dtype[Any],
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    name: str,
) -> Iterator[tuple[str, Strided | str]]:
    while dtype.subdtype:
        dtype, inner = dtype.subdtype
        shape, strides = shape + inner, strides + dense_strides(inner, dtype.itemsize)
    if dtype.names and dtype.fields:
        for field in dtype.names:
            part, start = dtype.fields[field][:2]
            yield from _fields(source, offset + start, part, shape, strides, join(name, field))
    elif holds_text(dtype):
        return
    elif len(shape) > limits.MOST_AXES:
        yield name, f"it has {len(shape)} axes; the limit is {limits.MOST_AXES}"
    elif fmt := format_of(dtype):
        yield name, Strided(source, offset, fmt, shape, strides, not dtype.isnative)
    elif dtype.kind == "V":
        yield name, _RAW_BYTES.format(dtype.itemsize)
    else:
        yield name, f"its dtype, {dtype}, is not a number type that nanguard knows"
