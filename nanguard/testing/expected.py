"""The right answers, worked out by NumPy in float64 with none of nanguard's own code."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..devices.protocol import Stats


def require(condition: object, message: str) -> None:
    """Unlike ``assert``, this survives ``python -O``."""
    if not condition:
        raise AssertionError(message)


def as_float64(array: Any) -> NDArray[np.float64]:
    """Values, or magnitudes with NaN wherever either part is NaN."""
    values = np.asarray(array)
    with np.errstate(all="ignore"):
        if values.dtype.kind == "c":
            return np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
        return values.astype(np.float64)


def assert_stats(stats: Stats, array: Any) -> None:
    values = as_float64(array)
    finite, bad = values[np.isfinite(values)], np.argwhere(~np.isfinite(values))
    shares = finite / max(finite.size, 1)
    expected = {
        "shape": values.shape,
        "numel": values.size,
        "num_nan": int(np.isnan(values).sum()),
        "num_inf": int(np.isinf(values).sum()),
        "num_zero": int((values == 0).sum()),
        "first_bad": tuple(bad[0].tolist()) if len(bad) else None,
        "min": float(finite.min()) if finite.size else None,
        "max": float(finite.max()) if finite.size else None,
        "mean": float(shares.sum()) if finite.size else None,
    }
    slack = {"mean": 2e-6 * float(np.abs(shares).sum()) + 1e-320}
    if np.asarray(array).dtype.kind == "c" and finite.size:
        slack |= {"min": 1e-15 * float(finite.min()), "max": 1e-15 * float(finite.max())}
    for field, wanted in expected.items():
        got = getattr(stats, field)
        close = field in slack and None not in (got, wanted) and abs(got - wanted) <= slack[field]
        require(
            close or got == wanted, f"{field} of {stats.dtype} {stats.shape} is {got}, not {wanted}"
        )


def assert_same_values(actual: Any, expected: Any) -> None:
    """Equal, with the same signs of zero. NaN equals NaN."""
    got, wanted = np.asarray(actual), np.asarray(expected)
    have, need = (f"{array.dtype.name} {array.shape}" for array in (got, wanted))
    require(have == need, f"the result is {have}, not {need}")
    parts = (
        [(got.real, wanted.real), (got.imag, wanted.imag)]
        if got.dtype.kind == "c"
        else [(got, wanted)]
    )
    for a, b in (map(as_float64, pair) for pair in parts):
        same = np.where(np.isnan(b), np.isnan(a), (a == b) & (np.signbit(a) == np.signbit(b)))
        if not same.all():
            at = tuple(np.argwhere(~same)[0].tolist())
            require(False, f"element {list(at)} of {have} is {a[at]}, not {b[at]}")


def unscaled(array: NDArray[Any], scale: float, dtype: DTypeLike | None = None) -> NDArray[Any]:
    """One multiplication in master precision, and one rounding."""
    if array.dtype.kind == "c":
        result = np.empty(array.shape, np.complex64 if dtype else array.dtype)
        result.real = unscaled(array.real, scale, dtype)
        result.imag = unscaled(array.imag, scale, dtype)
        return result
    master = np.float32 if array.itemsize <= 4 else array.dtype.type
    with np.errstate(all="ignore"):
        return np.asarray(array.astype(master) * master(1 / scale)).astype(dtype or array.dtype)
