"""Reads and inflates HDF5's chunks outside the library, in which threads only take turns."""

from __future__ import annotations

import itertools
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...devices.protocol import Index
from ..layouts import Box
from ..stream import Source

_DEFLATE, _SHUFFLE = 1, 2
FILTERS = frozenset({_DEFLATE, _SHUFFLE})

Places = Mapping[Index, tuple[int, int, int]]
"""By the index of its first value: which filters a chunk skips, and its offset and size."""


def load(
    source: Source,
    places: Callable[[], Places],
    filters: Sequence[int],
    dtype: np.dtype[Any],
    chunk: tuple[int, ...],
    box: Box,
) -> NDArray[Any]:
    index = places()
    values, size = np.empty(box.shape, dtype), dtype.itemsize * math.prod(chunk)
    axes = [_overlaps(*each) for each in zip(box.origin, box.shape, chunk, strict=True)]
    for overlaps in itertools.product(*axes):
        origin, here, there = zip(*overlaps, strict=True)
        skipped, offset, length = index[origin]
        source.require(offset + length)
        data: Any = np.empty(length, np.uint8).data
        source.fill(offset, data)
        for place, code in reversed(list(enumerate(filters))):
            if not skipped >> place & 1:
                data = _inflated(data, size) if code == _DEFLATE else _unshuffled(data, dtype)
        values[here] = np.frombuffer(data, dtype).reshape(chunk)[there]
    return values


def _overlaps(start: int, length: int, step: int) -> list[tuple[int, slice, slice]]:
    """Along one axis: where each chunk begins, and what it shares with the box, in each."""
    found = []
    for at in range(start - start % step, start + length, step):
        low, high = max(at, start), min(at + step, start + length)
        found.append((at, slice(low - start, high - start), slice(low - at, high - at)))
    return found


def _inflated(data: bytes, size: int) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(data, size + 1)
    if not inflater.eof:
        raise ValueError("a chunk does not inflate to its size")
    return data


def _unshuffled(data: bytes, dtype: np.dtype[Any]) -> NDArray[np.uint8]:
    planes = np.frombuffer(data, np.uint8).reshape(dtype.itemsize, -1)
    return np.stack(list(planes), axis=1).ravel()
