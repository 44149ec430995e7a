"""The operations in plain NumPy: the oracle for other backends, and the fallback for the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanguard.devices.protocol import Buffer, HostBackend, Tally

_BLOCK = 1 << 16
_FLOAT64 = np.finfo(np.float64)


class ReferenceBackend(HostBackend):
    name = "reference"

    def find_nonfinite(self, buffers: Sequence[Buffer]) -> bool:
        with np.errstate(all="ignore"):
            return not all(
                np.isfinite(_widen(values)).all()
                for buffer in buffers
                if buffer.format.kind != "integer"
                for (values,) in _blocks(buffer)
            )

    def stats(self, buffers: Sequence[Buffer]) -> list[Tally]:
        tallies = []
        with np.errstate(all="ignore"):
            for buffer in buffers:
                total = Tally()
                for (values,) in _blocks(buffer):
                    total = total.then(_tally(_as_float64(values, buffer.format.kind == "complex")))
                tallies.append(total)
        return tallies

    def unscale(self, sources: Sequence[Buffer], targets: Sequence[Buffer], scale: float) -> bool:
        found = False
        with np.errstate(all="ignore"):
            for source, target in zip(sources, targets, strict=True):
                for values, results in _blocks(source, target):
                    master = _widen(values)
                    results[...] = (master * master.dtype.type(1 / scale)).astype(results.dtype)
                    found |= not np.isfinite(_widen(results)).all()
        return found

    def instruction_set(self) -> str:
        return "NumPy"

    def threads(self) -> str:
        return "1"


def _blocks(*buffers: Buffer) -> Iterator[list[NDArray[Any]]]:
    """Matching views of bounded size, in row-major order. Complex parts are a last axis."""
    if buffers[0].numel:
        arrays = [buffer.as_reals().as_array()[np.newaxis] for buffer in buffers]
        yield from _split(arrays)


def _split(arrays: list[NDArray[Any]]) -> Iterator[list[NDArray[Any]]]:
    rows = len(arrays[0])
    step = _BLOCK // (arrays[0].size // rows)
    for start in range(0, rows, step or 1):
        if step:
            yield [array[start : start + step] for array in arrays]
        else:
            yield from _split([array[start] for array in arrays])


def _widen(values: NDArray[Any]) -> NDArray[Any]:
    """Floats in their master precision."""
    return values.astype(np.float32 if values.itemsize <= 4 else values.dtype.newbyteorder("="))


def _as_float64(values: NDArray[Any], is_complex: bool) -> NDArray[np.float64]:
    """Flat magnitudes or values. Finite stays finite, and non-zero stays non-zero."""
    wide = values.astype(np.longdouble if values.itemsize > 8 else np.float64).ravel()
    finite = np.isfinite(wide)
    if is_complex:
        real, imaginary = wide[0::2], wide[1::2]
        finite = finite[0::2] & finite[1::2]
        wide = np.where(np.isnan(real) | np.isnan(imaginary), np.nan, np.hypot(real, imaginary))
    size = np.clip(np.abs(wide), _FLOAT64.smallest_subnormal, _FLOAT64.max)
    return np.where(finite & (wide != 0), np.copysign(size, wide), wide).astype(np.float64)


def _tally(values: NDArray[np.float64]) -> Tally:
    is_finite = np.isfinite(values)
    finite = values[is_finite]
    tally = Tally(
        numel=values.size,
        nan=int(np.isnan(values).sum()),
        pos_inf=int(np.isposinf(values).sum()),
        neg_inf=int(np.isneginf(values).sum()),
        zero=int((values == 0).sum()),
        first_bad=None if finite.size == values.size else int(is_finite.argmin()),
    )
    if not finite.size:
        return tally
    low, high, mean = float(finite.min()), float(finite.max()), float(finite.mean())
    if not np.isfinite(mean):
        mean = float((finite * 2.0**-64).mean() * 2.0**64)
    return tally._replace(min=low, max=high, mean=min(max(mean, low), high))
