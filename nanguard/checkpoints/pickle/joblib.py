"""joblib's arrays, whose raw bytes lie in the middle of the pickle, after the record of each."""

from __future__ import annotations

import math
from typing import Any

from ..stream import Source, Window
from . import numpy, unpickling
from .records import Record
from .unpickling import fields, malformed, sizes


def array_after(wrapper: Record, source: Source, offset: int) -> tuple[Any, int]:
    """The array, and where the pickle goes on."""
    about = fields(wrapper)
    shape, dtype = sizes(about.get("shape")), numpy.dtype_of(about.get("dtype"))
    if about.get("order") not in ("C", "F"):
        raise malformed()
    if dtype.hasobject:
        value, end, _ = unpickling.load(source, offset)
        return value, end
    if about.get("numpy_array_alignment_bytes") is not None:  # Since joblib 1.2.
        offset += 1 + source.read(offset, 1)[0]
    data = Window(source, offset, math.prod(shape) * dtype.itemsize)
    return numpy.Array(shape, dtype, about["order"] == "F", data), offset + data.size
