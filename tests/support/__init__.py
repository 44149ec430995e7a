"""Expected values worked out by NumPy in float64, and ways to run a fresh interpreter."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

NAN, INF = float("nan"), float("inf")


def as_float64(array):
    """Values, or magnitudes with NaN wherever either part is NaN."""
    array = np.asarray(array)
    with np.errstate(all="ignore"):
        if array.dtype.kind == "c":
            return np.where(np.isnan(array), NAN, np.abs(array.astype(np.complex128)))
        return array.astype(np.float64)


def assert_stats(stats, array):
    values = as_float64(array)
    finite, bad = values[np.isfinite(values)], np.argwhere(~np.isfinite(values))
    assert stats.shape == values.shape
    assert stats.numel == values.size
    assert stats.num_nan == np.isnan(values).sum()
    assert stats.num_inf == np.isinf(values).sum()
    assert stats.num_zero == (values == 0).sum()
    assert stats.first_bad == (tuple(bad[0]) if len(bad) else None)
    if not finite.size:
        assert (stats.min, stats.max, stats.mean) == (None, None, None)
        return
    slack = 1e-15 if np.asarray(array).dtype.kind == "c" else 0
    assert stats.min == pytest.approx(finite.min(), rel=slack, abs=0)
    assert stats.max == pytest.approx(finite.max(), rel=slack, abs=0)
    shares = finite / finite.size
    assert stats.mean == pytest.approx(
        shares.sum(), rel=0, abs=2e-6 * np.abs(shares).sum() + 1e-320
    )


def assert_same_values(actual, expected):
    """Equal, with the same signs of zero. NaN equals NaN."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype.name) == (expected.shape, expected.dtype.name)
    if actual.dtype.kind == "c":
        assert_same_values(actual.real, expected.real)
        assert_same_values(actual.imag, expected.imag)
        return
    actual, expected = as_float64(actual), as_float64(expected)
    np.testing.assert_array_equal(actual, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def unscaled(array, scale, dtype=None):
    """One multiplication in master precision, and one rounding."""
    if array.dtype.kind == "c":
        result = np.empty(array.shape, np.complex64 if dtype else array.dtype)
        result.real, result.imag = (
            unscaled(part, scale, dtype) for part in (array.real, array.imag)
        )
        return result
    master = np.float32 if array.itemsize <= 4 else array.dtype.type
    with np.errstate(all="ignore"):
        return np.asarray(array.astype(master) * master(1 / scale)).astype(dtype or array.dtype)


def values(shape, *bad, dtype=np.float32):
    """Seeded normal values, with each ``(index, value)`` of ``bad`` put in."""
    array = np.random.default_rng(0).standard_normal(shape)
    array = np.asarray(array).astype(dtype)
    for index, value in bad:
        array[index] = value
    return array


def run(*arguments, cwd=None, timeout=240, **environment):
    return subprocess.run(
        [sys.executable, "-I", *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=timeout,
        env={**os.environ, **environment},
    )


def run_python(code, **options):
    """The result of a program that must succeed."""
    result = run("-c", textwrap.dedent(code), **options)
    assert result.returncode == 0, result.stderr
    return result


def run_cli(*arguments, **options):
    result = run("-m", "nanguard", *arguments, **options)
    assert "Traceback" not in result.stderr
    assert "internal error" not in result.stderr
    return result
