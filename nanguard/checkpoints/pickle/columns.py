"""Arrow's arrays and pandas' nullable ones, from the records of a pickle.

pandas 3 keeps even its column names in Arrow. As in memory, a missing number counts as NaN.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS
from ...tensors.nest import join
from ..columns import FLOATS
from ..layouts import Box
from ..stored import Computed, Stored, Strided
from ..stream import Source
from . import numpy
from .numpy import Array, Children
from .records import Record
from .unpickling import as_bytes, fields, malformed, sizes

_ARROW = "pyarrow.lib."
_NULLABLE = re.compile(r"pandas\..*\.(Floating|Integer)Array")
_NO_NUMBERS = re.compile(r"(large_)?string|null|bool|date|time|duration|decimal|month_day")
_OFFSETS = {"list_": "int32", "large_list": "int64"}
_DEEPEST_TYPE = 16
_MOST_ARRAYS = 100_000


def children(record: Record) -> Children | None:
    """``None`` if the record is of something else."""
    if record.maker == f"{_ARROW}_restore_array" and len(record.args) == 1:
        return _arrow(record.args[0], None, 0, iter(range(_MOST_ARRAYS)))
    if _NULLABLE.fullmatch(record.maker) and {"_data", "_mask"} <= (parts := fields(record)).keys():
        values, mask = _dense(parts["_data"]), _dense(parts["_mask"])
        if mask.shape != values.shape or mask.dtype != "bool":
            raise malformed()
        return [("", _with_gaps(values, mask.region))]
    return None


def _dense(value: Any) -> Strided:
    array = numpy.parse(value) if type(value) is Record else value
    match list(numpy.children(array, paddle=False)) if isinstance(array, Array) else None:
        case [("", Strided() as tensor)]:
            return tensor
    raise malformed()


def _with_gaps(values: Strided, missing: Callable[[Box], NDArray[Any]]) -> Stored:
    dtype = values.dtype if values.format.kind == "float" else "float64"

    def compute(box: Box) -> NDArray[Any]:
        return np.where(missing(box), np.nan, values.region(box)).astype(dtype, copy=False)

    return Computed(dtype, values.shape, values, compute)


def _arrow(
    data: Any, rows: tuple[int, int] | None, depth: int, budget: Iterator[int]
) -> list[tuple[str, Stored]]:
    """A slice is pickled with all of its buffers, so ``rows`` says which of a child's count."""
    match data:
        case (Record() as kind, length, nulls, offset, list(buffers), list(inner), dictionary):
            start, count = sizes((offset, length))
        case _:
            raise malformed()
    if rows is not None:
        start, count = sizes((start + rows[0], rows[1]))
    if depth > _DEEPEST_TYPE or next(budget, None) is None:
        raise malformed()
    name = kind.maker.removeprefix(_ARROW)
    if name == "type_for_alias" and kind.args and type(kind.args[0]) is str:
        name = kind.args[0]
    if _NO_NUMBERS.match(name) or not count:
        return []
    if fmt := FORMATS.get(FLOATS.get(name, name)):
        values = Strided(_buffer(buffers, 1), start * fmt.size, fmt, (count,))
        if not nulls or buffers[0] is None:
            return [("", values)]
        return [("", _with_gaps(values, _unset(_buffer(buffers, 0), start)))]
    if name == "dictionary":
        inner, rows = [dictionary], None
    elif name == "struct":
        rows = start, count
    elif name == "list_" and len(kind.args) == 2:  # Of a fixed size.
        (width,) = sizes(kind.args[1:])
        rows = start * width, count * width
    elif name in _OFFSETS:
        offsets = Strided(_buffer(buffers, 1), 0, FORMATS[_OFFSETS[name]], (start + count + 1,))
        first, last = (offsets.region(Box((n,), (1,))).item() for n in (start, start + count))
        rows = first, last - first
    else:
        raise UnreadableError(f"it is an Arrow array of the type {name}, which may hold numbers")
    return [
        (join(str(number) if name == "struct" else "", key), tensor)
        for number, each in enumerate(inner)
        for key, tensor in _arrow(each, rows, depth + 1, budget)
    ]


def _buffer(buffers: list[Any], number: int) -> Source:
    match buffers[number : number + 1]:
        case [Record(maker="pyarrow.lib.py_buffer", args=(data,))] if source := as_bytes(data):
            return source
    raise malformed()


def _unset(bitmap: Source, start: int) -> Callable[[Box], NDArray[Any]]:
    def missing(box: Box) -> NDArray[Any]:
        (first, skipped), (count,) = divmod(start + box.origin[0], 8), box.shape
        data = np.frombuffer(bitmap.read(first, -(-(skipped + count) // 8)), np.uint8)
        return np.asarray(np.unpackbits(data, bitorder="little")[skipped : skipped + count] == 0)

    return missing
