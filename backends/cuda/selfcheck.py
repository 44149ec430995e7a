"""Runs a format's kernels once on a device, and compares their answers with the reference's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanguard.devices.formats import FORMATS, Format
from nanguard.devices.protocol import Backend, Buffer

from ..reference import ReferenceBackend
from .plan import TILE_BYTES

_SCALE = 3.0


def problem(backend: Backend, fmt: Format, upload: Callable[[NDArray[Any]], Buffer]) -> str | None:
    """What the backend gets wrong, if anything."""
    reference, sample = ReferenceBackend(), _sample(fmt.real)
    host, device = _as(fmt, Buffer.from_array(sample)), _as(fmt, upload(sample))

    (got,), (expected,) = backend.stats([device]), reference.stats([host])
    # Min, max and mean. The reference finds a magnitude, and any sum, in another way.
    slack = 1e-5 * max(abs(expected.min or 0), abs(expected.max or 0))
    figures = zip(got[5:8], expected[5:8], [slack if fmt.part else 0] * 2 + [slack], strict=True)
    close = all(abs((a or 0) - (b or 0)) <= room for a, b, room in figures)
    if (got[:5], got.first_bad) != (expected[:5], expected.first_bad) or not close:
        return f"stats gave {got}, not {expected}"
    if fmt.always_finite:
        return None

    if backend.find_nonfinite([device._replace(shape=(device.numel - 1,))]):
        return "they found a non-finite value among finite ones"
    if not backend.find_nonfinite([device]):
        return "they missed a NaN"
    for result in dict.fromkeys([fmt, FORMATS["complex64" if fmt.part else "float32"]]):
        wanted = np.zeros(host.numel * result.size, np.uint8)
        target = _as(result, upload(wanted))
        reference.unscale([host], [_as(result, Buffer.from_array(wanted))], _SCALE)
        found = bool(backend.unscale([device], [target], _SCALE))
        numbers = slice(-result.size)  # NumPy does not keep the bits of a NaN.
        if not found or backend.to_host(target).tobytes()[numbers] != wanted[numbers].tobytes():
            return f"unscaling into {result.name} gave wrong results"
    return None


def _sample(fmt: Format) -> NDArray[np.uint8]:
    """A whole tile and a little more, with subnormals and zeros, and NaN in the last place."""
    count = (TILE_BYTES + 3 * 16) // fmt.size
    with np.errstate(all="ignore"):
        values = 7 * np.sin(np.arange(count))
        signed = np.isfinite(np.array(-1.0).astype(fmt.dtype).astype(float))
        values = (values if signed else np.abs(values) + 1).astype(fmt.dtype)
        if fmt.kind == "float":
            values.view(f"u{fmt.size}")[::5] = np.arange(0, count, 5) % 4
        if not fmt.always_finite:
            values[-1] = np.nan
    return values.view(np.uint8)


def _as(fmt: Format, raw: Buffer) -> Buffer:
    """Samples travel as bytes, because CuPy has no arrays of some of these types."""
    return raw._replace(format=fmt, shape=(raw.numel // fmt.size,), strides=(fmt.size,))
