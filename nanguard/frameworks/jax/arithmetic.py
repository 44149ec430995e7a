"""The three operations as compiled functions of arrays on one device. None of them waits.

They work on bits, because XLA takes subnormal floats for zeros on a CPU or a TPU.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...devices.formats import FORMATS, Format, format_of
from ...devices.protocol import Tally

_LIFT = 2.0**64
"""Small values are summed times this and large ones over it, so neither vanish nor overflow."""
_MOST_IN_INT32 = 2**31 - 1
_jit: Callable[[Callable[..., Any]], Callable[..., Any]] = jax.jit


class _Layout(NamedTuple):
    """Of float32 or float64."""

    dtype: Any
    word: Any
    width: int
    fraction: int
    """The number of bits below the exponent."""
    bias: int

    @property
    def sign(self) -> Any:
        return self.word(1 << self.width - 1)

    @property
    def inf(self) -> Any:
        return self.word(2 * self.bias + 1 << self.fraction)

    @property
    def least_normal(self) -> Any:
        return self.word(1 << self.fraction)

    @property
    def least(self) -> float:
        return 2.0 ** (1 - self.bias - self.fraction)


_SINGLE = _Layout(np.float32, np.uint32, 32, 23, 127)
_DOUBLE = _Layout(np.float64, np.uint64, 64, 52, 1023)


def format_in(array: Any) -> Format:
    return format_of(array.dtype) or FORMATS[array.dtype.name]


def needs_x64(array: Any) -> bool:
    """Magnitudes of complex numbers are float64. Not every device has types that wide."""
    return bool(array.dtype.itemsize >= 8 or array.size > _MOST_IN_INT32)


def _master(dtype: Any) -> _Layout:
    return _DOUBLE if dtype in (np.float64, np.complex128) else _SINGLE


def _bits(array: Any) -> Any:
    return lax.bitcast_convert_type(array, np.dtype(f"u{array.dtype.itemsize}"))


def _reals(array: Any) -> list[Any]:
    return [lax.real(array), lax.imag(array)] if format_in(array).part else [array]


def _is_bad(real: Any) -> Any:
    fmt, bits = format_in(real), _bits(real)
    if not fmt.bad_mask:
        return bits == fmt.only_nan
    mask = bits.dtype.type(fmt.bad_mask)
    return bits & mask == mask


@_jit
def any_nonfinite(arrays: Sequence[Any]) -> Any:
    return jnp.stack([_is_bad(real).any() for each in arrays for real in _reals(each)]).any()


@_jit
def any_nonfinite_in_small(arrays: Sequence[Any]) -> Any:
    """Joining them may take a copy, but leaves only one reduction to compile."""
    return any_nonfinite([jnp.concatenate([array.ravel() for array in arrays])])


@_jit
def peaks(arrays: Sequence[Any]) -> Any:
    """Each one's largest magnitude. It is NaN or Inf if any of its values is."""
    return _as_floats(jnp.stack([_sizes(array).max() for array in arrays]))


@_jit
def peaks_of_small(arrays: Sequence[Any]) -> Any:
    """As the rows of one array, they leave only one reduction to compile."""
    width, zero = max(array.size for array in arrays), np.zeros((), arrays[0].dtype)
    rows = [lax.pad(array.ravel(), zero, [(0, width - array.size, 0)]) for array in arrays]
    return _as_floats(_sizes(jnp.concatenate(rows).reshape(-1, width)).max(1))


def _sizes(array: Any) -> Any:
    """As bits, among which NaN is the greatest. A complex number's is that of its larger part."""
    layout = _master(array.dtype)
    sides = (_bits(real.astype(layout.dtype)) & ~layout.sign for real in _reals(array))
    return functools.reduce(jnp.maximum, sides)


def _as_floats(bits: Any) -> Any:
    return lax.bitcast_convert_type(bits, np.dtype(f"f{bits.dtype.itemsize}"))


def factor(scale: float, source: Format, target: Format) -> Any:
    """The bits of ``1 / scale`` in master precision, or for float8 those of all 256 products.

    XLA does not round to every float8 as NumPy does.
    """
    layout = _master(source.dtype)
    reciprocal = np.array(1 / scale, layout.dtype)
    if target.size > 1:
        return reciprocal.view(layout.word)
    with np.errstate(all="ignore"):
        values = np.arange(256, dtype=np.uint8).view(source.dtype).astype(layout.dtype)
        return (values * reciprocal).astype(target.dtype).view(np.uint8)


@functools.partial(jax.jit, static_argnums=2)
def unscaled(arrays: Sequence[Any], factor: Any, fmt: Format) -> tuple[list[Any], Any]:
    """The products in that format, and whether any is not finite."""
    parts = [[_times(real, factor, fmt.real) for real in _reals(array)] for array in arrays]
    results = [lax.complex(*own) if fmt.part else own[0] for own in parts]
    return results, any_nonfinite(results)


def _times(real: Any, factor: Any, fmt: Format) -> Any:
    if fmt.size == 1:
        return lax.bitcast_convert_type(factor[_bits(real).astype(np.int32)], fmt.dtype)
    layout = _master(real.dtype)
    product = _product(_bits(real.astype(layout.dtype)), factor, layout)
    return lax.bitcast_convert_type(product, layout.dtype).astype(fmt.dtype)


@functools.partial(jax.jit, static_argnums=2)  # So that it is traced once for a run of arrays.
def _product(bits: Any, factor: Any, layout: _Layout) -> Any:
    """IEEE 754's, rounded to nearest even. The factor is positive and finite."""
    word, size = layout.word, bits & ~layout.sign
    (a, a_exponent), (b, b_exponent) = _normalised(size, layout), _normalised(factor, layout)
    high = _high_half(a, b, layout.width)
    carry = high >> layout.width - 1
    exponent = a_exponent + b_exponent - layout.bias + carry.astype(np.int32)
    digits = high << 1 - carry | (a * b != 0).astype(word)

    dropped = (layout.width - 1 - layout.fraction + jnp.maximum(1 - exponent, 0)).astype(word)
    with_half = digits >> dropped - 1  # XLA defines a shift by the width or more to give 0.
    is_past_half = (with_half << dropped - 1 != digits).astype(word)
    kept = with_half >> 1
    kept += with_half & (is_past_half | kept) & 1
    # The leading 1 of the digits adds one to the exponent, and so does a carry from rounding.
    field = lax.clamp(np.int32(0), exponent - 1, np.int32(2 * layout.bias)).astype(word)
    product = jnp.minimum((field << layout.fraction) + kept, layout.inf) | bits & layout.sign
    return jnp.where((size == 0) | (size >= layout.inf), bits, product)


def _normalised(size: Any, layout: _Layout) -> tuple[Any, Any]:
    """Digits whose top bit is set, and the biased exponent of that bit."""
    field = jnp.maximum(size >> layout.fraction, 1)
    digits = size - (field - 1 << layout.fraction)
    zeros, spare = lax.clz(digits), layout.width - 1 - layout.fraction
    return digits << zeros, field.astype(np.int32) + spare - zeros.astype(np.int32)


def _high_half(a: Any, b: Any, width: int) -> Any:
    half = width // 2
    mask = a.dtype.type((1 << half) - 1)
    first = (a >> half) * (b & mask) + ((a & mask) * (b & mask) >> half)
    second = (a & mask) * (b >> half) + (first & mask)
    return (a >> half) * (b >> half) + (first >> half) + (second >> half)


@_jit
def figures(array: Any) -> tuple[Any, Any, Any]:
    """Counts, extremes and sums, for ``tally``. The array is not empty."""
    fmt, flat = format_in(array), array.ravel()
    counter = np.int64 if array.size > _MOST_IN_INT32 else np.int32
    if fmt.kind == "integer":
        whole = flat if fmt.size >= 4 else flat.astype(np.int32)
        counts = jnp.zeros(5, counter).at[3].set((whole == 0).sum(dtype=counter))
        total = whole.astype(np.float32).sum() / _LIFT
        return counts, jnp.stack([whole.min(), whole.max()]), jnp.stack([total, total * 0])

    layout = _DOUBLE if fmt.part else _master(array.dtype)
    bits = _magnitudes(flat) if fmt.part else _bits(flat.astype(layout.dtype))
    size = bits & ~layout.sign
    is_finite = size < layout.inf
    tests = size > layout.inf, bits == layout.inf, bits == layout.inf | layout.sign, size == 0
    ranks = jnp.where(bits >= layout.sign, ~bits, bits | layout.sign)
    none, end = layout.word(0), counter(flat.size)
    *counts, low, high = _reduced(
        *((each.astype(counter), lax.add, counter(0)) for each in tests),
        (jnp.where(is_finite, end, lax.iota(counter, flat.size)), lax.min, end),
        (jnp.where(is_finite, ranks, ~none), lax.min, ~none),
        (jnp.where(is_finite, ranks, none), lax.max, none),
    )
    ends = jnp.stack([low, high])
    ends = jnp.where(ends >= layout.sign, ends & ~layout.sign, ~ends)
    extremes = lax.bitcast_convert_type(ends, layout.dtype)
    return jnp.stack(counts), extremes, _sums(bits, is_finite, layout)


def _reduced(*reductions: tuple[Any, Callable[[Any, Any], Any], Any]) -> Sequence[Any]:
    """Each is a vector, a function and its identity. As one, they are far quicker to compile."""
    vectors, functions, identities = zip(*reductions, strict=True)

    def step(left: Any, right: Any) -> tuple[Any, ...]:
        return tuple(join(a, b) for join, a, b in zip(functions, left, right, strict=True))

    return tuple(lax.reduce(vectors, identities, step, (0,)))


def _sums(bits: Any, is_finite: Any, layout: _Layout) -> Any:
    values, size = lax.bitcast_convert_type(bits, layout.dtype), bits & ~layout.sign
    tiny = size.astype(layout.dtype) * (layout.least * _LIFT)
    tiny = jnp.where(bits >= layout.sign, -tiny, tiny)
    small = jnp.where(size < layout.least_normal, tiny, values * _LIFT)
    is_small = size < layout.word(layout.bias << layout.fraction)  # Than 1.
    return jnp.stack([(values / _LIFT).sum(where=is_finite & ~is_small), small.sum(where=is_small)])


def _magnitudes(array: Any) -> Any:
    """As the bits of float64. Finite stays finite, and only zero is zero."""
    layout, sides = _master(array.dtype), []
    for real in _reals(array):
        size = _bits(real) & ~layout.sign
        side = lax.bitcast_convert_type(size, layout.dtype).astype(np.float64)
        if layout is _SINGLE:
            side = jnp.where(
                size < layout.least_normal, size.astype(side.dtype) * layout.least, side
            )
        sides.append(side)
    longer = jnp.maximum(*map(_bits, sides))
    finite = jnp.clip(_bits(jnp.hypot(*sides)), longer, _DOUBLE.inf - np.uint64(1))
    return jnp.where(longer < _DOUBLE.inf, finite, longer)


def tally(numel: int, counts: Any, extremes: Any, sums: Any) -> Tally:
    """From the ``figures``, once they are on the host."""
    *kinds, first = counts.tolist()
    found = Tally(numel, *kinds)
    if found.finite < numel:
        found = found._replace(first_bad=first)
    if not found.finite:
        return found
    low, high = map(float, extremes.tolist())
    large, small = (total / found.finite for total in sums.tolist())
    mean = large * _LIFT + small / _LIFT
    return found._replace(min=low, max=high, mean=min(max(mean, low), high))


@_jit
def elements(array: Any, index: tuple[Any, ...]) -> Any:
    return array[index]
