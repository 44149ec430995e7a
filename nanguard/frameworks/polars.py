"""Polars: a frame of numbers is a tensor, and any other is a set of named columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import polars as pl

from ..views import View
from .base import Kind, Member
from .foreign import ForeignAdapter, converted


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
        is_ragged = obj.dtype in (pl.List, pl.Object)
        return [Member("", np.asarray(obj))] if is_ragged and not self.is_text(obj) else None

    def is_text(self, tensor: Any) -> bool:
        if isinstance(tensor, pl.DataFrame):
            return False
        dtype = tensor.dtype
        while dtype in (pl.List, pl.Array):
            dtype = dtype.inner
        text = (pl.String, pl.Binary, pl.Categorical, pl.Enum, pl.Null)
        return bool(dtype.is_temporal() or dtype in text)

    def view(self, tensor: Any) -> View:
        is_column = isinstance(tensor, pl.Series)
        if is_column and tensor.dtype in (pl.Boolean, pl.Decimal) and not _is_plain(tensor):
            tensor = tensor.cast(pl.Float64)
        return converted(tensor)


def _is_plain(column: Any) -> bool:
    """NumPy can hold it, with NaN for a missing value."""
    dtype = column.dtype
    is_flags = dtype == pl.Boolean and not column.null_count()
    return bool(is_flags or dtype.is_integer() or dtype.is_float())


ADAPTER = PolarsAdapter()
