"""The element types that we can read, and how each marks NaN and Inf."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """One element type. There is one instance of each, so they compare by identity."""

    name: str
    kind: Literal["float", "complex", "integer"]
    dtype: np.dtype[Any]
    size: int
    """Bytes per element. Types narrower than a byte take a whole one."""
    bad_mask: int = 0
    """A value is NaN or Inf when it has all of these bits set."""
    only_nan: int | None = None
    """The one non-finite bit pattern of a type that has no such mask."""
    part: Format | None = None
    """The type of each half of a complex element."""

    @property
    def real(self) -> Format:
        return self.part or self

    @property
    def always_finite(self) -> bool:
        real = self.real
        unmarked = real.size == 1 and not real.bad_mask and real.only_nan is None
        return unmarked or self.kind == "integer"

    def __repr__(self) -> str:
        return f"<format {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


def _named(name: str) -> Format:
    return FORMATS[name]


_FLOAT_MASKS = {
    "float64": 0x7FF0_0000_0000_0000,
    "float32": 0x7F80_0000,
    "float16": 0x7C00,
    "bfloat16": 0x7F80,
    "float8_e5m2": 0x7C,
    "float8_e4m3": 0x78,
    "float8_e3m4": 0x70,
    "float8_e4m3fn": 0x7F,  # No Inf: the top exponent holds numbers, and one NaN of each sign.
    "float6_e2m3fn": 0,
    "float6_e3m2fn": 0,
    "float4_e2m1fn": 0,
    "longdouble": 0,  # Its layout depends on the platform, so it is tested as a number.
}
_ONLY_NANS = {
    "float8_e4m3fnuz": 0x80,
    "float8_e4m3b11fnuz": 0x80,
    "float8_e5m2fnuz": 0x80,
    "float8_e8m0fnu": 0xFF,
    "float8_e5m3fnu": 0xFF,
}
_COMPLEX_PARTS = {
    "complex32": "float16",
    "bcomplex32": "bfloat16",
    "complex64": "float32",
    "complex128": "float64",
    "clongdouble": "longdouble",
}
_INTEGERS = ["bool_", *(f"{u}int{bits}" for u in ("", "u") for bits in (1, 2, 4, 8, 16, 32, 64))]


def _dtype(name: str) -> np.dtype[Any] | None:
    scalar = getattr(ml_dtypes, name, None) or getattr(np, name, None)
    return None if scalar is None else np.dtype(scalar)


def _table() -> dict[str, Format]:
    table: dict[str, Format] = {}
    for name in [*_FLOAT_MASKS, *_ONLY_NANS, *_INTEGERS]:
        # An older ml_dtypes lacks a few, and long double is float64 on some platforms.
        if (dtype := _dtype(name)) is not None and dtype.name not in table:
            kind: Literal["float", "integer"] = "integer" if name in _INTEGERS else "float"
            marks = _FLOAT_MASKS.get(name, 0), _ONLY_NANS.get(name)
            table[dtype.name] = Format(dtype.name, kind, dtype, dtype.itemsize, *marks)
    for name, part_name in _COMPLEX_PARTS.items():
        part = table[np.dtype(part_name).name]
        if (dtype := _dtype(name)) is None:  # torch has complex32 whether ml_dtypes does or not.
            dtype = np.dtype([("real", part.dtype), ("imag", part.dtype)])
        else:
            name = dtype.name
        table.setdefault(name, Format(name, "complex", dtype, 2 * part.size, part=part))
    return table


FORMATS = _table()
"""By NumPy's name for the type."""

BY_DTYPE = {fmt.dtype: fmt for fmt in FORMATS.values() if fmt.dtype.names is None}
"""By NumPy dtype, in native byte order."""

FLOAT32 = FORMATS["float32"]
FLOAT16_OVERFLOW = 65520.0
"""The least magnitude that rounds to Inf. The largest float16 is 65504."""


class Range(NamedTuple):
    """What a cast to a float format, rounding to nearest even, keeps."""

    largest: float
    overflow: float
    """The least magnitude that rounds to beyond the largest."""
    underflow: float
    """The greatest magnitude that rounds to zero: half the smallest subnormal."""
    epsilon: float


@functools.cache
def range_of(fmt: Format) -> Range:
    info: Any = ml_dtypes.finfo(fmt.real.dtype)  # type: ignore[no-untyped-call]
    largest, epsilon = float(info.max), float(info.eps)
    step = math.ldexp(epsilon, math.frexp(largest)[1] - 1)
    halfway = largest + step / 2
    # A tie goes to the even neighbour, which in float8_e4m3fn is the largest value itself.
    overflow = halfway if largest / step % 2 else math.nextafter(halfway, math.inf)
    return Range(largest, overflow, float(info.smallest_subnormal) / 2, epsilon)
