"""NumPy arrays, from the records of a pickle. Paddle and JAX pickle their tensors as these."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS
from ...tensors.views import unravel
from .. import arrays
from ..stored import Masked, Stored, Strided
from ..stream import Joined, Source, in_memory
from .records import Global, Record
from .unpickling import as_bytes, fields, malformed, sizes

Children = Iterable[tuple[Any, Any]]
"""Keys, and what is under each: more of the pickle, a tensor, or an ``UnreadableError``."""

PADDLE_NAMES = "StructuredToParameterName@@"
PADDLE_SLICES = "UnpackBigParamInfor@@"

_MASKED = "numpy.ma.core._mareconstruct"
_RECONSTRUCT = "numpy._core.multiarray._reconstruct"
# Each is given NumPy's own function, its arguments, and the array's state.
_WRAPPERS = ("._reconstruct_array", ".reconstruct_device_array", "._create_array")
_TYPE_CODE = re.compile(r"[biufcSUVOMm]\d{1,9}")
_MOST_FIELDS = 10_000
_DEEPEST_FIELD = 16


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran: bool
    data: Any
    mask: Any = None


def parse(record: Record) -> Array | None:
    """``None`` if the record is not of an array."""
    maker, state = record.maker, record.state
    if maker.startswith(("jax.", "dill.")) and maker.endswith(_WRAPPERS):
        maker, state = _RECONSTRUCT, record.args[2:3] and record.args[2]
    if maker in (_RECONSTRUCT, _MASKED):
        match state:
            case (int(), shape, dtype, int(fortran), data, *rest):
                mask = rest[0] if maker == _MASKED and rest else None
                return Array(sizes(shape), dtype_of(dtype), bool(fortran), data, mask)
    elif maker == "numpy._core.numeric._frombuffer":
        match record.args:
            case (data, dtype, shape, "C" | "F" as order, *_):
                return Array(sizes(shape), dtype_of(dtype), order == "F", data)
            case (data, dtype, shape, "K", axes):
                return _Permuted(sizes(shape), dtype_of(dtype), False, data, sizes(axes))
    elif maker == "numpy._core.multiarray.scalar":
        match record.args:
            case (dtype, data):
                return Array((), dtype_of(dtype), False, data)
    elif maker in ("array._array_reconstructor", "array.array"):
        match record.args:
            case ("f" | "d", list(numbers)):
                return Array((len(numbers),), np.dtype(object), False, numbers)
            case (_, "f" | "d" as code, int(machine), data) if source := as_bytes(data):
                dtype = np.dtype((">" if machine % 2 else "<") + code)
                return Array((source.size // dtype.itemsize,), dtype, False, data)
            case _:
                return Array((0,), np.dtype("S1"), False, b"")
    else:
        return None
    raise malformed()


class _Permuted(Array):
    """Dense, with its axes in neither C nor Fortran order. That order is in place of a mask."""


def children(array: Array, *, paddle: bool) -> Children:
    """Paddle has no NumPy type for bfloat16, and saves it as uint16."""
    if array.dtype.hasobject:
        return _objects(array)
    found = arrays.tensors(_data(array), 0, array.dtype, array.shape, fortran=array.fortran)
    return [
        (name, UnreadableError(each) if isinstance(each, str) else _finish(array, each, paddle))
        for name, each in found
    ]


def _finish(array: Array, tensor: Strided, paddle: bool) -> Stored:
    fmt = FORMATS["bfloat16"] if paddle and tensor.dtype == "uint16" else tensor.format
    shape, strides = tensor.shape, tensor.strides
    if isinstance(array, _Permuted):
        if sorted(array.mask) != list(range(len(array.shape))):
            raise malformed()
        axes = [*array.mask, *range(len(array.shape), len(shape))]
        shape, strides = (tuple(each[axis] for axis in axes) for each in (shape, strides))
    elif array.mask is not None and not array.dtype.names:
        mask = Array(array.shape, np.dtype(bool), array.fortran, array.mask)
        ((_, hidden),) = children(mask, paddle=False)
        return Masked(tensor, hidden)
    elif fmt is tensor.format:
        return tensor
    return Strided(tensor.source, tensor.offset, fmt, shape, strides, tensor.swapped)


def _data(array: Array) -> Source:
    data = array.data.encode() if type(array.data) is str else array.data  # From Python 2.
    source = data if isinstance(data, Joined) else as_bytes(data)
    if source is None or source.size != math.prod(array.shape) * array.dtype.itemsize:
        raise UnreadableError("its bytes do not match its shape and dtype")
    return source


def _objects(array: Array) -> Iterator[tuple[Any, Any]]:
    """Python's numbers are passed over elsewhere in a file, but here they are an array's values."""
    items = array.data
    if type(items) is not list:  # One record of a structured type.
        yield "", items
        return
    if len(items) != math.prod(array.shape):
        raise malformed()
    names = array.dtype.names
    for column, name in enumerate(names or [""]):
        if names and not all(type(item) is tuple and len(item) == len(names) for item in items):
            raise malformed()
        values = [item[column] for item in items] if names else items
        yield name, _floats(values, array.shape)
        for position, value in enumerate(values):
            if type(value) not in (float, int, str):
                key = ".".join(filter(None, [name, *map(str, unravel(position, array.shape))]))
                yield key, Row(value) if type(value) in (list, tuple) else value


class Row:
    """A list in an object array, such as one row of a ragged table."""

    def __init__(self, items: list[Any]) -> None:
        self.items = items

    def children(self) -> Children:
        return _objects(Array((len(self.items),), np.dtype(object), False, list(self.items)))


def _floats(items: list[Any], shape: tuple[int, ...]) -> Stored | None:
    if not any(type(item) is float for item in items):
        return None
    hidden = [not (type(x) is float or (type(x) is int and abs(x) < 2**64)) for x in items]
    values = np.array([0 if hide else x for x, hide in zip(items, hidden, strict=True)], float)
    return Masked(
        Strided(in_memory(values.tobytes()), 0, FORMATS["float64"], shape),
        Strided(in_memory(bytes(hidden)), 0, FORMATS["bool"], shape),
    )


def paddle_tensor(record: Record) -> Array | None:
    """How Paddle pickles a tensor anywhere but in a flat state dict."""
    inner: Any = None
    match record:
        case Record(maker="builtins.tuple", args=((str(), array),)):
            inner = array
        case Record(maker="builtins.eval", args=("data", scope)):
            inner = fields(scope).get("data")
    return parse(inner) if type(inner) is Record else None


def paddle_state(record: Record) -> Children:
    """Under protocols 2 and 3, an array of over 1 GiB is saved in flat slices."""
    named = fields(record)
    wholes, sliced = [], {PADDLE_SLICES}
    for name, about in fields(named[PADDLE_SLICES]).items():
        keys = fields(about).get("slices")
        if type(keys) is not list or not all(type(key) is str for key in keys):
            raise malformed()
        parts = [parse(each) if type(each := named.get(key)) is Record else None for key in keys]
        present = [part for part in parts if part is not None]
        if not present or len(present) < len(parts):
            raise UnreadableError(f"a slice of {name!r} is missing")
        shape, data = sizes(fields(about).get("OriginShape")), Joined(list(map(_data, present)))
        wholes.append((name, Array(shape, present[0].dtype, False, data)))
        sliced.update(keys)
    return [*(p for p in record.pairs() if type(p[0]) is not str or p[0] not in sliced), *wholes]


def dtype_of(record: Any) -> np.dtype[Any]:
    """Built through NumPy's constructor, which checks its arguments; ``__setstate__`` does not."""
    budget = iter(range(_MOST_FIELDS))

    def build(record: Any, depth: int) -> np.dtype[Any]:
        if next(budget, None) is None or depth > _DEEPEST_FIELD or type(record) is not Record:
            raise malformed()
        if record.maker.endswith("_convert_to_stringdtype_kwargs"):
            return np.dtype(object)  # Its strings are pickled as a list.
        match record.maker, record.args, record.state:
            case "numpy.dtype", (Global(name=name), *_), _ if name != "numpy.record":
                if (fmt := FORMATS.get(name.rpartition(".")[2])) is None:
                    raise UnreadableError(f"it has an unknown dtype, {name}")
                return fmt.dtype
            case "numpy.dtype", _, (_, _, (base, shape), *_):
                return np.dtype((build(base, depth + 1), sizes(shape)))
            case "numpy.dtype", _, (_, _, None, tuple(names), table, int(size), *_):
                if not all(type(name) is str for name in names):
                    raise malformed()
                known = fields(table)
                formats = [build(known[name][0], depth + 1) for name in names]
                offsets = [sizes([known[name][1]])[0] for name in names]
                return np.dtype(
                    {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
                )
            case "numpy.dtype", (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_):
                if _TYPE_CODE.fullmatch(code):
                    return np.dtype("O" if code[0] == "O" else order + code)
                raise UnreadableError(f"it has an unknown dtype, {code}")
        raise malformed()

    try:
        dtype = build(record, 0)
    except UnreadableError:
        raise
    except (TypeError, ValueError, LookupError, OverflowError):
        raise malformed() from None
    if dtype.shape:
        raise malformed()
    return dtype
