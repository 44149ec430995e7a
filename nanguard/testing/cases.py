"""The cases of the conformance suite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import numpy as np
from numpy.typing import NDArray

from .. import checks
from ..devices import dispatch
from ..devices.formats import FORMATS
from ..devices.protocol import defines
from ..scaling import unscale, unscale_
from .expected import as_float64, assert_same_values, assert_stats, require, unscaled
from .subject import Subject

ALL: dict[str, Callable[[Subject], None]] = {}

_COMMON = ("float32", "float16", "bfloat16", "float64")
_FLOAT8 = tuple(name for name in FORMATS if name.startswith("float8"))
_WIDTHS = (*_COMMON, "float8_e5m2", "complex64")


def _case(function: Callable[[Subject], None]) -> Callable[[Subject], None]:
    def quietly(subject: Subject) -> None:
        with np.errstate(all="ignore"):
            function(subject)

    ALL[function.__name__] = quietly
    return function


def _normal(shape: int | tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.asarray(np.random.default_rng(0).standard_normal(shape)).astype(dtype)


def _largest(dtype: np.dtype[Any]) -> Any:
    # Not from a 0-d array, which NumPy 1 would widen in the subtraction.
    return (np.array([np.inf], dtype).view(f"u{dtype.itemsize}") - 1).view(dtype)[0]


@_case
def copies_keep_their_values(subject: Subject) -> None:
    for dtype in subject.dtypes(_WIDTHS):
        values = _normal((3, 5), dtype)
        assert_same_values(subject.get(subject.put(values)), values)


@_case
def the_kernels_are_in_use(subject: Subject) -> None:
    """Or every other case would pass on host copies."""
    backend = subject.backend
    if not any(defines(backend, name) for name in ("find_nonfinite", "stats", "unscale")):
        raise SkipTest("the backend has no kernels")
    arrays = [subject.put(np.ones(4096, dtype)) for dtype in subject.dtypes(_COMMON)]
    accepted = [backend.accepts(subject.buffer(array)) for array in arrays]
    require(any(accepted), "it accepts no plain array of floats, so its kernels never run")


@_case
def the_first_and_last_elements_are_seen(subject: Subject) -> None:
    for dtype in subject.dtypes(_WIDTHS):
        for length in (1, 2, 15, 33, 257, 1024, 8193, 40_001):
            values = _normal(length, dtype)
            subject.check(values, f"{length} finite values")
            for position, bad in ((length - 1, np.nan), (0, -np.inf)):
                spoilt = values.copy()
                spoilt[position] = bad
                subject.check(spoilt, f"{bad} at {position} of {length}")


@_case
def a_bad_value_is_seen_in_every_lane_and_at_every_edge(subject: Subject) -> None:
    edges = [(1 << power) + step for power in range(5, 16) for step in (-1, 0)]
    for dtype in subject.dtypes([*_COMMON, "float8_e4m3fn", "float8_e5m2fnuz"]):
        for position in (*range(17_000, 17_016), *edges):
            values = np.ones(36_000, dtype)
            values[position] = np.nan
            subject.check_reading(subject.put(values), values, f"NaN at {position}")


def _every_pattern(subject: Subject, dtype: np.dtype[Any]) -> None:
    every = np.arange(1 << 8 * dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    every = np.tile(every, max(1, 40_000 // every.size))  # Long enough for any vector loop.
    wide = as_float64(every)
    for scale in (65536.0, 3.7, 0.3):
        subject.check(every, "every bit pattern", scale)
        stays_finite = np.isfinite(as_float64(unscaled(every, scale)))
        subject.check(every[stays_finite], "every pattern that stays finite", scale)
    subject.check(every[np.isfinite(wide)], "every finite pattern", 1.0)
    bad = np.unique(every[~np.isfinite(wide)].view(f"u{dtype.itemsize}")).view(dtype)
    for number in {*range(0, len(bad), max(1, len(bad) // 32)), len(bad) - 1}:
        one = bad[number : number + 1]
        subject.check_reading(subject.put(one), one, f"the pattern {one.tobytes()[::-1].hex()}")


@_case
def every_16_bit_pattern(subject: Subject) -> None:
    for dtype in subject.dtypes(["float16", "bfloat16"]):
        _every_pattern(subject, dtype)


@_case
def every_float8_pattern(subject: Subject) -> None:
    for dtype in subject.dtypes(_FLOAT8):
        _every_pattern(subject, dtype)


@_case
def sums_neither_stall_nor_overflow(subject: Subject) -> None:
    for dtype in subject.dtypes(_COMMON):
        huge = np.full(50_000, _largest(dtype), dtype)
        huge[::7] /= dtype.type(2)
        for values in (huge, (1 + _normal(300_000, np.dtype(float)) / 8).astype(dtype)):
            subject.check_reading(subject.put(values), values, f"values up to {values.max()}")


@_case
def subnormals_are_not_flushed(subject: Subject) -> None:
    for dtype in subject.dtypes(_COMMON):
        values = (np.arange(20_000) % 120 + 1).astype(f"u{dtype.itemsize}").view(dtype)
        subject.check(values, "subnormal values", 0.5)
        subject.check(-values, "negative subnormal values", 3.0)


@_case
def an_overflow_made_by_unscaling_is_found(subject: Subject) -> None:
    if not subject.can_write():
        raise SkipTest("the backend has neither from_host nor unscale")
    for dtype in subject.dtypes(_COMMON):
        values = np.ones(20_000, dtype)
        values[777] = _largest(dtype)
        subject.check(values, "the largest finite value", 0.5)


@_case
def mixtures_are_counted(subject: Subject) -> None:
    for dtype in subject.dtypes(_COMMON):
        values = _normal((37, 29, 31), dtype)
        flat = values.reshape(-1)
        flat[5000::97], flat[7000::101], flat[9000::103], flat[::11] = np.nan, np.inf, -np.inf, -0.0
        subject.check(values, "NaN, Inf, -Inf and zeros")
        subject.check(np.full(20_000, np.nan, dtype), "nothing but NaN")
        subject.check(-np.abs(_normal(20_000, dtype)) - dtype.type(1), "only negative values")


@_case
def scalars_and_empty_arrays(subject: Subject) -> None:
    for dtype in subject.dtypes(["float32", "float16"]):
        for values in (np.array(2.5, dtype), np.array(np.inf, dtype), np.ones((3, 0), dtype)):
            subject.check(values, f"shape {values.shape}")


@_case
def complex_values(subject: Subject) -> None:
    for dtype in subject.dtypes(["complex64", "complex128"]):
        values = _normal(9000, dtype) + (1j * _normal(9000, dtype)[::-1]).astype(dtype)
        limits = np.finfo(dtype)
        values[[1, 2]] = complex(limits.max / 4, limits.max / 4), complex(limits.tiny, limits.tiny)
        subject.check(values, "finite parts")
        values[[70, 80, 8999]] = complex(1, np.inf), complex(np.inf, np.nan), complex(0, np.nan)
        subject.check(values, "a bad part")


@_case
def integers_are_finite(subject: Subject) -> None:
    names = ["bool", "int8", "uint8", *(f"{u}int{n}" for u in ("", "u") for n in (16, 32, 64))]
    for dtype in subject.dtypes(names):
        values = np.tile([-1, 0, 0x7F80, 0x7C00, 0x7FC00000, 0x7FF8 << 48], 4000).astype(dtype)
        subject.check_reading(subject.put(values), values, "the bits of NaN")


_VIEWS: dict[str, Callable[[Any], Any]] = {
    "a transposed view": lambda array: array.T,
    "a view that starts late": lambda array: array[1:],
    "a view of every other column": lambda array: array[:, 1::2],
    "a view of a block": lambda array: array[3:150, 2:9],
    "a reversed view": lambda array: array[::-1, ::-3],
}


@_case
def views_are_read_and_written_in_place(subject: Subject) -> None:
    any_made = False
    for dtype in subject.dtypes(_WIDTHS):
        values = _normal((201, 187), dtype)
        values[[0, 190, 160], [4, 1, 180]] = np.nan, np.inf, np.nan
        for what, take in _VIEWS.items():
            whole = subject.put(values)
            try:
                view = take(whole)
            except Exception:  # Not every array type has every view.
                continue
            any_made = True
            subject.check_reading(view, take(values), what)
            subject.check_unscaling(view, take(values), 3.0, what)
            expected, got = values.copy(), subject.get(whole)
            if got.tobytes() != values.tobytes():  # Else the view was a copy, or read-only.
                take(expected)[...] = unscaled(take(values), 3.0)
                assert_same_values(got, expected)
    if not any_made:
        raise SkipTest("the arrays cannot be sliced")


@_case
def a_list_is_one_call(subject: Subject) -> None:
    dtypes = list(subject.dtypes(_COMMON))
    sizes = [(n * 7919) % 3001 if n % 25 else 30_000 + n for n in range(120)]
    originals = [_normal(size, dtypes[n % len(dtypes)]) for n, size in enumerate(sizes)]
    for spoilt in (None, 0, 77, 119):
        hosts = [values.copy() for values in originals]
        if spoilt is not None:
            hosts[spoilt][-1] = np.inf
        arrays = [subject.put(values) for values in hosts]
        what = f"a list with Inf in item {spoilt}"
        require(checks.all_finite(arrays) == (spoilt is None), f"all_finite is wrong for {what}")
        for stats, values in zip(checks.scan(arrays).values(), hosts, strict=True):
            assert_stats(stats, values)
        if subject.can_write():
            in_place = subject.buffer(arrays[0]).writable
            results, found = (
                (arrays, unscale_(arrays * 2, 7.0)) if in_place else unscale(arrays, 7.0)
            )
            require(bool(found) == (spoilt is not None), f"found_inf is wrong for {what}")
            for result, values in zip(results, hosts, strict=True):
                assert_same_values(subject.get(result), unscaled(values, 7.0))


@_case
def the_scale_may_be_on_the_device(subject: Subject) -> None:
    if not subject.can_write():
        raise SkipTest("the backend has neither from_host nor unscale")
    values = _normal(9000, np.dtype(np.float32))
    for dtype in subject.dtypes([*_COMMON, "int32", "int64"]):
        result, found = unscale(subject.put(values), subject.put(np.array([3], dtype)))
        require(not found, f"a scale of {dtype.name} set found_inf")
        assert_same_values(subject.get(result), unscaled(values, 3.0))
    for bad in (0, -2, np.inf, np.nan, 1e-45):
        try:
            _, found = unscale(subject.put(values), subject.put(np.array([bad], np.float32)))
        except ValueError:  # It was read back, and refused.
            continue
        require(found, f"a scale of {bad} neither raised nor set found_inf")


@_case
def the_overflow_flag_clears(subject: Subject) -> None:
    if not dispatch.has_overflow_flag(subject.backend):
        raise SkipTest("the backend has no overflow flag")
    subject.check(np.array([3e38], np.float32), "an overflow", 0.25)
    watch = dispatch.Watch(subject.backend.device)
    require(not watch.may_have_overflowed(), "the flag is set just after it was cleared")
