"""Reads the ``scale`` and ``dtype`` of ``unscale``, and decides what can be unscaled."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import nest
from ..errors import quoted
from ..formats import FLOAT32, FORMATS, Format
from ..measure import measure

_FLOAT32 = np.finfo(np.float32)
_SMALLEST_FACTOR, _LARGEST_FACTOR = float(_FLOAT32.smallest_subnormal), float(_FLOAT32.max)


def read_scale(scale: Any) -> float:
    value = scale if type(scale) is float else _number(scale)
    if not 0 < value < math.inf:
        raise ValueError(f"scale must be positive and finite, not {value}")
    if math.isinf(1 / value):
        raise ValueError(f"scale {value} is so small that its reciprocal is infinite")
    return value


def _number(scale: Any) -> float:
    try:
        leaf = nest.single(scale)._replace(name="scale")
        leaf.require_adapter()
    except TypeError:
        kind = type(scale).__name__
        raise TypeError(f"scale must be a number or a one-element tensor, not {kind}") from None
    view = leaf.view()
    if math.prod(view.shape) != 1:
        raise ValueError(f"scale must have one element, and its shape is {view.shape}")
    ((stats, tally, _),) = measure([view])
    if stats.dtype == "bool" or "complex" in stats.dtype:
        raise TypeError(f"scale must be a real number, not a {stats.dtype}")
    if stats.max is not None:
        return stats.max
    return math.inf if tally.pos_inf else -math.inf if tally.neg_inf else math.nan


def read_dtype(dtype: Any) -> Format | None:
    """From a name, or from any framework's own object for the type."""
    if dtype is None:
        return None
    try:
        name = np.dtype(dtype).name
    except (TypeError, ValueError):
        name = str(dtype).rpartition(".")[2].lower()
    if name not in FORMATS or FORMATS[name].always_finite:
        raise ValueError(f"dtype must be None, or 'float32' for a master copy, not {dtype!r}")
    return FORMATS[name]


def result_format(name: str, source: Format, wanted: Format | None, scale: float | None) -> Format:
    """The format that a tensor is unscaled into. Raises if it cannot be."""
    if source.kind == "integer":
        raise TypeError(f"cannot unscale {quoted(name)}: it holds integers ({source.name})")
    if source.always_finite:
        raise TypeError(f"cannot unscale {quoted(name)}: {source.name} cannot mark an overflow")
    narrow = source.real.size <= FLOAT32.size
    if narrow and scale is not None and not _SMALLEST_FACTOR <= 1 / scale <= _LARGEST_FACTOR:
        raise ValueError(
            f"cannot unscale {quoted(name)} by {scale}: 1/scale is out of the range of float32, "
            f"in which {source.name} is multiplied"
        )
    if wanted is None or wanted is source:
        return source
    if wanted is FLOAT32 or (source.part and wanted.part is FLOAT32):
        return FORMATS["complex64"] if source.part else FLOAT32
    raise ValueError(
        f"cannot unscale {quoted(name)} from {source.name} into {wanted.name}: "
        "the result must keep its dtype or be float32"
    )
