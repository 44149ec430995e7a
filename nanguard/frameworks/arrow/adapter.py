"""Arrow: a table of numbers is a tensor, and any other is a set of named columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...devices.protocol import Buffer
from ...tensors.adapter import Kind, Member
from ...tensors.foreign.arrays import ForeignAdapter, converted, ragged
from ...tensors.views import View


class ArrowAdapter(ForeignAdapter):
    has_rows = False

    def owns(self, cls: type) -> bool:
        names = ("Table", "RecordBatch", "Array", "ChunkedArray")
        return issubclass(cls, tuple(getattr(pa, name, ()) for name in names))

    def kind(self, cls: type) -> Kind:
        return Kind.DATA

    def members(self, obj: Any) -> Iterable[Member] | None:
        if _is_table(obj):
            types = obj.schema.types
            only_flags = set(types) == {pa.bool_()} and not any(c.null_count for c in obj.columns)
            if only_flags or (types and all(map(_is_plain, types))):
                return None
            return map(Member, obj.schema.names, obj.columns)
        column = _decoded(obj)
        if pa.types.is_struct(column.type):
            return map(Member, (field.name for field in column.type), column.flatten())
        if not pa.types.is_nested(column.type) or _is_text(column.type):
            return None
        if not _is_list(column.type):
            return [Member("", np.asarray(column))]
        items = _items(column)
        return [Member("", items)] if pa.types.is_nested(items.type) else None

    def is_text(self, tensor: Any) -> bool:
        return not _is_table(tensor) and _is_text(tensor.type)

    def view(self, tensor: Any) -> View:
        if _is_table(tensor):
            return converted(tensor)
        column = _decoded(tensor)
        if not _is_list(column.type):
            return _numbers(column)
        return ragged(_numbers(_items(column)), pc.list_value_length(column).fill_null(0))


def _numbers(column: Any) -> Buffer:
    is_flags = pa.types.is_boolean(column.type)
    if pa.types.is_decimal(column.type) or (is_flags and column.null_count):
        column = column.cast(pa.float64(), safe=False)
    return converted(column)


def _is_list(dtype: Any) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(dtype) for test in tests)


def _items(column: Any) -> Any:
    """Those of all its rows. A row that is missing has none."""
    return _decoded(pc.list_flatten(column))


def _is_table(obj: Any) -> bool:
    return isinstance(obj, (pa.Table, pa.RecordBatch))


def _is_plain(dtype: Any) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype))


def _is_text(dtype: Any) -> bool:
    """For a list or a dictionary, whether its values are."""
    while (inner := getattr(dtype, "storage_type", getattr(dtype, "value_type", None))) is not None:
        dtype = inner
    has_numbers = (pa.types.is_boolean, pa.types.is_decimal, pa.types.is_nested, _is_plain)
    return not any(test(dtype) for test in has_numbers)


def _decoded(column: Any) -> Any:
    if pa.types.is_map(column.type):
        return column.cast(pa.list_(pa.struct([column.type.key_field, column.type.item_field])))
    if isinstance(column.type, pa.BaseExtensionType):
        return _decoded(column.cast(column.type.storage_type))
    return column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column


ADAPTER = ArrowAdapter()
