"""The element types that we can read, and how each marks NaN and Inf."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ..base import forks


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """One element type. There is one instance of each, so they compare by identity."""

    name: str
    kind: Literal["float", "complex", "integer"]
    size: int
    """Bytes per element. Types narrower than a byte take a whole one."""
    bad_mask: int = 0
    """A value is NaN or Inf when it has all of these bits set."""
    only_nan: int | None = None
    """The one non-finite bit pattern of a type that has no such mask."""
    part: Format | None = None
    """The type of each half of a complex element."""

    @property
    @functools.cache  # noqa: B019 (cached_property has a lock, which a fork could inherit held.)
    def dtype(self) -> np.dtype[Any]:
        """Ask only where NumPy must handle the values: for some, it loads ml_dtypes."""
        scalar = _NUMPY_SCALARS.get(self.name) or getattr(_ml_dtypes(), self.name, None)
        if scalar is None:  # torch has complex32 whether ml_dtypes does or not.
            return np.dtype([("real", self.real.dtype), ("imag", self.real.dtype)])
        dtype: np.dtype[Any] = np.dtype(scalar)
        return dtype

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
    return _ALL[name]


@functools.cache
@forks.held_off()
def _ml_dtypes() -> Any:
    """Version 0.7 takes seconds to import, and a torch tensor or a file needs none of it."""
    import ml_dtypes

    return ml_dtypes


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


_ONLY_IN_NEWER_ML_DTYPES = ("float8_e5m3fnu", "int1", "uint1")
_NUMPY_SCALARS = {
    np.dtype(getattr(np, name)).name: getattr(np, name)
    for name in (*_FLOAT_MASKS, *_COMPLEX_PARTS, *_INTEGERS)
    if hasattr(np, name)
}


def _table() -> dict[str, Format]:
    def canonical(name: str) -> str:
        return np.dtype(getattr(np, name)).name if hasattr(np, name) else name

    table: dict[str, Format] = {}
    for name in [*_FLOAT_MASKS, *_ONLY_NANS, *_INTEGERS]:
        kind: Literal["float", "integer"] = "integer" if name in _INTEGERS else "float"
        size = (
            np.dtype(getattr(np, name)).itemsize if hasattr(np, name) else 1 + (name == "bfloat16")
        )
        marks = _FLOAT_MASKS.get(name, 0), _ONLY_NANS.get(name)
        # Long double is float64 on some platforms.
        table.setdefault(canonical(name), Format(canonical(name), kind, size, *marks))
    for name, part_name in _COMPLEX_PARTS.items():
        part = table[canonical(part_name)]
        table.setdefault(
            canonical(name), Format(canonical(name), "complex", 2 * part.size, part=part)
        )
    return table


_ALL = _table()
FORMATS = {name: fmt for name, fmt in _ALL.items() if name not in _ONLY_IN_NEWER_ML_DTYPES}
"""By NumPy's name for the type."""

_by_dtype = {np.dtype(scalar): _ALL[name] for name, scalar in _NUMPY_SCALARS.items()}


def format_of(dtype: Any) -> Format | None:
    """Of a NumPy dtype, in either byte order."""
    if (fmt := _by_dtype.get(dtype)) is not None or not isinstance(dtype, np.dtype):
        return fmt
    native = dtype if dtype.isnative else dtype.newbyteorder()
    if native.type.__module__ == "ml_dtypes" and native.name in _ALL:
        _by_dtype[native] = _ALL[native.name]
    return _by_dtype.get(native)


def holds_text(dtype: np.dtype[Any]) -> bool:
    """Strings, dates and durations; or nothing at all, as in JAX's gradient of an integer."""
    return dtype.kind in "SUTMm" or not dtype.itemsize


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
    real = fmt.real
    info = (np if real.name in _NUMPY_SCALARS else _ml_dtypes()).finfo(real.dtype)
    largest, epsilon = float(info.max), float(info.eps)
    step = math.ldexp(epsilon, math.frexp(largest)[1] - 1)
    halfway = largest + step / 2
    # A tie goes to the even neighbour, which in float8_e4m3fn is the largest value itself.
    overflow = halfway if largest / step % 2 else math.nextafter(halfway, math.inf)
    return Range(largest, overflow, float(info.smallest_subnormal) / 2, epsilon)
