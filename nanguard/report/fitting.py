"""What a cast to a narrower format would lose."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..devices.formats import FORMATS, Format, range_of
from ..devices.protocol import Buffer

_SHORT_NAMES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


class Losses(NamedTuple):
    """Counts of finite values. Each part of a complex number is one."""

    overflow: int = 0
    flushed: int = 0
    nonzero: int = 0

    @property
    def matter(self) -> bool:
        return self.overflow > 0 or 2 * self.flushed > self.nonzero

    def plus(self, other: Losses | None) -> Losses:
        return self if other is None else Losses(*map(int.__add__, self, other))


class Fit(NamedTuple):
    format: str
    misfits: Mapping[str, Losses]


def target(name: str, source: str) -> Format:
    """The formats whose names end in ``fnu`` hold scales, and have no sign."""
    known = {
        key: fmt
        for key, fmt in FORMATS.items()
        if fmt.kind == "float" and fmt.size <= 4 and not key.endswith("fnu")
    }
    plain = name.strip().lower().removeprefix("torch.")
    if (fmt := known.get(_SHORT_NAMES.get(plain, plain))) is None:
        raise ValueError(f"{source} must be one of {', '.join(known)}, not {name!r}")
    return fmt


def losses(buffer: Buffer, fmt: Format) -> Losses:
    if buffer.format.kind == "integer":
        return Losses()
    buffer = buffer.as_reals()
    # An expanded axis is counted, not copied.
    distinct = tuple(n if step else 1 for n, step in zip(buffer.shape, buffer.strides, strict=True))
    repeats = buffer.numel // max(math.prod(distinct), 1)
    values = buffer._replace(shape=distinct, swapped=False).as_array()
    if buffer.swapped:
        values = values.byteswap()
    kept = range_of(fmt)
    with np.errstate(all="ignore"):
        sizes = np.abs(values if values.itemsize > 8 else values.astype(np.float64))
        finite, zero, inside, tiny = (
            int(np.count_nonzero(each))
            for each in (sizes < np.inf, sizes == 0, sizes < kept.overflow, sizes <= kept.underflow)
        )
    return Losses(*(repeats * count for count in (finite - inside, tiny - zero, finite - zero)))
