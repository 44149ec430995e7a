"""pandas: a frame of one dtype is a tensor, and any other is a set of named columns."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from ...base.errors import UnreadableError
from ...devices.protocol import Buffer
from ...tensors.adapter import Kind, Member
from ...tensors.foreign.arrays import ForeignAdapter, converted
from ...tensors.views import View

# What pandas calls a column's content, once its missing values are left out.
_TEXT: tuple[str, ...] = ("string", "bytes", "date", "time", "period", "interval")
_TEXT += ("datetime", "datetime64", "timedelta", "timedelta64")
_NUMBERS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean")


class PandasAdapter(ForeignAdapter):
    def owns(self, cls: type) -> bool:
        return issubclass(
            cls, (pd.DataFrame, pd.Series, pd.Index, pd.api.extensions.ExtensionArray)
        )

    def kind(self, cls: type) -> Kind:
        return Kind.DATA

    def members(self, obj: Any) -> Iterable[Member] | None:
        if isinstance(obj, pd.DataFrame):
            if len(set(obj.dtypes)) == 1 and _is_plain(obj.dtypes.iloc[0]):
                return None
            return (Member(str(label), column) for label, column in obj.items())
        if obj.dtype == object and _content(obj) not in (*_TEXT, *_NUMBERS):
            return [Member("", np.asarray(obj))]
        return None

    def is_text(self, tensor: Any) -> bool:
        if isinstance(tensor, pd.DataFrame):
            return False
        if isinstance(tensor.dtype, pd.CategoricalDtype):
            tensor = tensor.dtype.categories
        return _content(tensor) in _TEXT

    def view(self, tensor: Any) -> View:
        dtypes = set(tensor.dtypes) if isinstance(tensor, pd.DataFrame) else {tensor.dtype}
        if len(dtypes) == 1 and _is_plain(*dtypes):
            return converted(tensor)
        if any(dtype.kind in "Mmc" for dtype in dtypes):
            raise UnreadableError("its columns do not all convert to floats; use scan")
        try:
            # A missing value counts as the NaN that it becomes on its way into a model.
            array = tensor.to_numpy(dtype=np.float64, na_value=np.nan)
        except (TypeError, ValueError) as error:
            raise UnreadableError(f"it holds more than numbers ({error})") from error
        return Buffer.from_array(array)._replace(writable=False)


def _content(column: Any) -> str:
    return str(pd.api.types.infer_dtype(column, skipna=True))


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biufc"


ADAPTER = PandasAdapter()
