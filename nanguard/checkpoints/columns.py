"""The numbers in Arrow's columns, as tensors with one axis for the rows and one for each list.

pandas writes NaN as null. So, as in memory, a null is NaN, and makes integers and flags float64.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UnreadableError
from ..devices.formats import FORMATS, Format
from ..devices.protocol import Buffer, Index
from ..tensors.nest import join
from ..tensors.views import Piece
from . import limits
from .layouts import Box
from .stored import Part, Stored

RAW_BYTES = "it holds raw bytes, which may be tensors; if they are not, skip it"
FLOATS = {"halffloat": "float16", "float": "float32", "double": "float64"}
_TEXT = ("null", "string", "large_string", "string_view", "temporal", "decimal")
_BYTES = ("binary", "large_binary", "binary_view", "fixed_size_binary")
_LISTS = ("list", "large_list", "fixed_size_list", "list_view", "large_list_view")


class Leaf(NamedTuple):
    name: str
    fields: tuple[int, ...]
    """Which field leads to it, in the schema and then in each struct."""
    kind: Format | str | None
    """The type of its numbers, or the reason why it is unread, or ``None`` for text and dates."""


def leaves(arrow: Any, schema: Any) -> Iterator[Leaf]:
    """In the order of Parquet's columns."""
    for number, field in enumerate(schema):
        yield from _leaves(arrow, field.type, field.name, (number,))


def _leaves(arrow: Any, kind: Any, name: str, fields: tuple[int, ...]) -> Iterator[Leaf]:
    def is_any(*kinds: str) -> bool:
        return any(getattr(arrow.types, f"is_{each}")(kind) for each in kinds)

    if isinstance(kind, arrow.BaseExtensionType):
        if kind.extension_name == "arrow.uuid":
            yield Leaf(name, fields, None)
        else:
            yield from _leaves(arrow, kind.storage_type, name, fields)
    elif is_any("map"):
        yield from _leaves(arrow, kind.field(0).type, name, fields)
    elif is_any("dictionary", *_LISTS):
        yield from _leaves(arrow, kind.value_type, name, fields)
    elif is_any("struct"):
        for number, field in enumerate(kind):
            yield from _leaves(arrow, field.type, join(name, field.name), (*fields, number))
    elif is_any("floating", "integer", "boolean"):
        yield Leaf(name, fields, _format(kind))
    elif is_any(*_TEXT):
        yield Leaf(name, fields, None)
    else:
        unknown = f"its type, {kind}, is not one that nanguard reads"
        yield Leaf(name, fields, RAW_BYTES if is_any(*_BYTES) else unknown)


def _format(kind: Any) -> Format:
    return FORMATS[FLOATS.get(name := str(kind), name)]


class Rows(NamedTuple):
    """One leaf of a run of rows, flattened."""

    values: NDArray[Any]
    lengths: list[NDArray[Any]]
    """Of the lists at each depth. That of a null is -1."""
    size: int

    def place(self, first_row: int, position: int) -> Index:
        index: list[int] = []
        for lengths in reversed(self.lengths):
            ends = np.cumsum(np.maximum(lengths, 0))
            outer = int(np.searchsorted(ends, position, "right"))
            index.append(position - int(ends[outer] - lengths[outer]))
            position = outer
        return first_row + position, *reversed(index)


def flattened(arrow: Any, array: Any, fields: Iterable[int]) -> Rows:
    """``fields`` is what to take from each struct that has more than one."""
    size, lengths, choices = len(array), [], iter(fields)
    while True:
        kind = array.type
        if isinstance(kind, arrow.BaseExtensionType):
            array = array.storage
        elif arrow.types.is_dictionary(kind):
            array = array.dictionary_decode()
        elif arrow.types.is_map(kind):
            array = array.view(arrow.list_(kind.field(0)))
        elif arrow.types.is_struct(kind):
            array = array.flatten()[min(next(choices), kind.num_fields - 1)]
        elif kind.num_fields:
            lengths.append(_numpy(array.value_lengths().fill_null(-1)))
            array = array.flatten()
        else:
            return Rows(_nulls_as_nan(array), lengths, size)


def _nulls_as_nan(array: Any) -> NDArray[Any]:
    values = _numpy(array)
    if array.null_count:
        values = values.astype(values.dtype if values.dtype.kind == "f" else np.float64)
        values[_numpy(array.is_null())] = np.nan
    return values


def _numpy(array: Any) -> NDArray[Any]:
    """Not by ``to_numpy``, which imports pandas."""
    dtype = _format(array.type).dtype
    if not len(array):
        return np.empty(0, dtype)
    data, end = array.buffers()[1], array.offset + len(array)
    if dtype.kind == "b":
        bits = np.unpackbits(np.frombuffer(data, np.uint8, -(-end // 8)), bitorder="little")
        return bits[array.offset : end].view(dtype)
    return np.frombuffer(data, dtype, end)[array.offset :]


Run = tuple[int, Callable[[], Iterable[Rows]]]
"""The number of a row, and a way to read on from it."""


class Column(Stored):
    """Its dtype, and the least shape that bounds it, are known only once it has been read.

    ``runs`` cover it in order. They are told whether the other columns are read in step with it.
    """

    def __init__(
        self, fmt: Format, runs: Callable[[bool], Iterable[Run]], cost: int, concurrent: bool
    ) -> None:
        self._runs = runs
        self._extents: set[tuple[int, ...]] = set()
        super().__init__(fmt.name, (0,), cost, concurrent)

    def parts(self) -> Iterable[Part]:
        return (functools.partial(self._run_pieces, *run) for run in self._runs(True))

    def settle(self) -> None:
        self.shape = tuple(map(max, zip(*self._extents, strict=True))) or (0,)

    def components(self) -> dict[str, Stored]:
        """A column with no short list is one dense tensor, as in any other format."""
        count, lists = 0, [0] * limits.MOST_AXES
        for first, read in self._runs(False):
            for _, rows in self._noted(first, read()):
                count += len(rows.values)
                for depth, lengths in enumerate(rows.lengths):
                    lists[depth] += len(lengths)
        self.settle()
        shape = self.shape if count == math.prod(self.shape) else (count,)
        values = _InOrder(FORMATS[self.dtype], shape, self._all, lambda rows: rows.values)
        found: dict[str, Stored] = {"": values}
        for depth in range(len(self.shape) - 1 if shape != self.shape else 0):
            pick = functools.partial(_lengths, depth)
            found[f"lengths.{depth}"] = _InOrder(FORMATS["int64"], (lists[depth],), self._all, pick)
        return found

    def _all(self) -> Iterator[Rows]:
        return (rows for _, read in self._runs(False) for rows in read())

    def _noted(self, first: int, run: Iterable[Rows]) -> Iterator[tuple[int, Rows]]:
        for rows in run:
            limits.require_decodable([0] * (1 + len(rows.lengths)), 0, 0)
            longest = (int(lengths.max(initial=0)) for lengths in rows.lengths)
            self._extents.add((first + rows.size, *longest))
            if rows.values.dtype == np.float64:
                self.dtype = "float64"
            yield first, rows
            first += rows.size

    def _run_pieces(self, start: int, read: Callable[[], Iterable[Rows]]) -> Iterator[Piece]:
        for first, rows in self._noted(start, read()):
            yield Piece(Buffer.from_array(rows.values), functools.partial(_locate, rows, first))


def _locate(rows: Rows, first: int, position: int) -> tuple[Index, int]:
    return rows.place(first, position), position


def _lengths(depth: int, rows: Rows) -> NDArray[Any]:
    return rows.lengths[depth]


class _InOrder(Stored):
    """Its regions must be asked for in row-major order."""

    def __init__(
        self,
        fmt: Format,
        shape: tuple[int, ...],
        rows: Callable[[], Iterator[Rows]],
        pick: Callable[[Rows], NDArray[Any]],
    ) -> None:
        super().__init__(fmt.name, shape, fmt.size * math.prod(shape), False)
        self._format, self._rows, self._pick = fmt, rows, pick
        self._start(None)

    def _start(self, rows: Iterator[Rows] | None) -> None:
        self._ahead = map(self._pick, rows or ())
        self._left: NDArray[Any] = np.empty(0)

    def region(self, box: Box) -> NDArray[Any]:
        if not any(box.origin):
            self._start(self._rows())
        values, done = np.empty(math.prod(box.shape), self._format.dtype), 0
        while done < len(values):
            if not len(self._left):
                if (more := next(self._ahead, None)) is None:
                    raise UnreadableError("it changed while it was being read")
                self._left = more
            taken, self._left = np.split(self._left, [len(values) - done])
            values[done : done + len(taken)] = taken
            done += len(taken)
        if tuple(map(int.__add__, box.origin, box.shape)) == self.shape:
            self._start(None)
        return values.reshape(box.shape)
