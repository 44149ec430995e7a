"""Polars: a frame of numbers is a tensor, and any other is a set of named columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from ...devices.protocol import Buffer
from ...tensors.adapter import Kind, Member
from ...tensors.foreign.arrays import ForeignAdapter, converted, ragged
from ...tensors.views import View


class PolarsAdapter(ForeignAdapter):
    has_rows = False

    def owns(self, cls: type) -> bool:
        return issubclass(cls, tuple(getattr(pl, name, ()) for name in ("DataFrame", "Series")))

    def kind(self, cls: type) -> Kind:
        return Kind.DATA

    def members(self, obj: Any) -> Iterable[Member] | None:
        if isinstance(obj, pl.DataFrame):
            columns = obj.get_columns()
            if columns and all(map(_is_plain, columns)):
                return None
            return [Member(column.name, column) for column in columns]
        if obj.dtype == pl.Struct:
            return [Member(column.name, column) for column in obj.struct.unnest().get_columns()]
        if obj.dtype == pl.List and obj.dtype.inner.is_nested() and not self.is_text(obj):
            return [Member("", _items(obj))]
        return [Member("", np.asarray(obj))] if obj.dtype == pl.Object else None

    def is_text(self, tensor: Any) -> bool:
        if isinstance(tensor, pl.DataFrame):
            return False
        dtype = tensor.dtype
        while dtype in (pl.List, pl.Array):
            dtype = dtype.inner
        text = (pl.String, pl.Binary, pl.Categorical, pl.Enum, pl.Null)
        return bool(dtype.is_temporal() or dtype in text)

    def view(self, tensor: Any) -> View:
        if isinstance(tensor, pl.DataFrame):
            return converted(tensor)
        if tensor.dtype == pl.List:
            return ragged(_numbers(_items(tensor)), tensor.list.len().fill_null(0))
        return _numbers(tensor)


def _numbers(column: Any) -> Buffer:
    if column.dtype in (pl.Boolean, pl.Decimal) and not _is_plain(column):
        column = column.cast(pl.Float64)
    return converted(column)


def _items(column: Any) -> Any:
    """Those of all its rows. An empty row would become a missing value."""
    rows = column.filter(column.list.len() > 0)
    return rows.explode() if len(rows) else pl.Series(dtype=column.dtype.inner)


def _is_plain(column: Any) -> bool:
    """NumPy can hold it, with NaN for a missing value."""
    dtype = column.dtype
    is_flags = dtype == pl.Boolean and not column.null_count()
    return bool(is_flags or dtype.is_integer() or dtype.is_float())


ADAPTER = PolarsAdapter()
