"""NumPy arrays and scalars, and Python numbers."""

from __future__ import annotations

import decimal
import numbers
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...devices.formats import Format, holds_text
from ...devices.protocol import Buffer, Reader
from ...tensors import objects
from ...tensors.adapter import NO_ATTRIBUTES, Adapter, Attributes, Destination, Member
from ...tensors.views import Composite, Piece, View, unravel

_MASKED_BLOCK = 1 << 18


class NumpyAdapter(Adapter):
    def owns(self, cls: type) -> bool:
        return issubclass(cls, (np.ndarray, np.generic, numbers.Complex, decimal.Decimal))

    def view(self, tensor: Any) -> View:
        buffer = _buffer(tensor)
        if not _has_mask(tensor):
            return buffer
        return Composite(buffer.format.name, buffer.shape, "cpu", lambda: _unmasked(tensor))

    def sources(self, tensor: Any) -> Sequence[Buffer]:
        return [_buffer(tensor)]

    def overwrite(self, tensor: Any) -> Destination:
        return Destination([_buffer(tensor)], lambda: tensor, _has_mask(tensor))

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        array = np.empty_like(_buffer(tensor).owner, fmt.dtype, subok=False)

        def finish() -> Any:
            if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
                return np.ma.MaskedArray(array, np.ma.getmask(tensor).copy())
            if isinstance(tensor, np.ndarray):
                return array
            return array[()] if isinstance(tensor, np.generic) else array.item()

        return Destination([Buffer.from_array(array)], finish, _has_mask(tensor))

    def members(self, obj: Any) -> Iterable[Member] | None:
        dtype = getattr(obj, "dtype", None)
        if dtype is None or not dtype.itemsize:
            return None
        if dtype.names:
            return (Member(field, obj[field]) for field in dtype.names)
        if dtype.kind == "O":
            return (Member(".".join(map(str, at)), obj[at]) for at in np.ndindex(obj.shape))
        return None

    def attributes(self, obj: Any) -> Attributes:
        if type(obj) is np.ndarray or not isinstance(obj, np.ndarray):
            return NO_ATTRIBUTES
        return Attributes(objects.public(obj))

    def is_text(self, tensor: Any) -> bool:
        return isinstance(tensor, (np.ndarray, np.generic)) and holds_text(tensor.dtype)

    def reader(self, cls: type) -> Reader | None:
        return Reader(writable=True) if cls is np.ndarray else None


def _buffer(tensor: Any) -> Buffer:
    if isinstance(tensor, np.ndarray):
        return Buffer.from_array(tensor)
    array = np.asarray(tensor)
    if array.dtype.kind == "O":
        array = np.asarray(_as_float(tensor))
    return Buffer.from_array(array)._replace(writable=False)


def _as_float(number: Any) -> float:
    """A huge integer, a Fraction or a Decimal. Beyond float64's range it is still finite."""
    if isinstance(number, decimal.Decimal) and not number.is_finite():
        return np.nan if number.is_nan() else float(number)
    largest = int(sys.float_info.max)
    return float(max(-largest, min(number, largest)))


def _has_mask(tensor: Any) -> bool:
    # The first test spares plain arrays the import of numpy.ma.
    return (
        type(tensor) is not np.ndarray
        and isinstance(tensor, np.ma.MaskedArray)
        and np.ma.getmask(tensor) is not np.ma.nomask
    )


def _unmasked(tensor: Any) -> Iterator[Piece]:
    data, mask = np.asarray(tensor), np.ma.getmaskarray(tensor)
    values: Any
    hidden: Any
    if data.flags.c_contiguous and mask.flags.c_contiguous:
        values, hidden = data.reshape(-1), mask.reshape(-1)
    else:
        values, hidden = data.flat, mask.flat
    for start in range(0, data.size, _MASKED_BLOCK):
        block = slice(start, start + _MASKED_BLOCK)
        yield _shown(values[block], ~hidden[block], start, data.shape)


def _shown(
    values: NDArray[Any], shown: NDArray[np.bool_], start: int, shape: Sequence[int]
) -> Piece:
    return Piece(
        Buffer.from_array(values[shown]),
        lambda first: (unravel(start + int(np.flatnonzero(shown)[first]), shape), first),
    )


ADAPTER = NumpyAdapter()
