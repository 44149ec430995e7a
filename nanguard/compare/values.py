"""Compares two stored tensors of one shape, value by value and a block at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..checkpoints import limits
from ..checkpoints.layouts import Box
from ..checkpoints.stored import Stored, boxes
from ..devices.formats import FORMATS, Format, Range, range_of
from ..devices.protocol import Buffer, Index
from ..report.fitting import Losses, losses
from ..report.render.summary import number
from ..tensors.views import shifted, unravel
from .result import Difference, Kind, Tolerance

_REGION = 1 << 21  # Large, because each region of a transposed tensor takes a pass over it.
_BLOCK = 1 << 16
_SAME_TYPE_RTOL = 1e-5


@dataclass
class _Count:
    count: int = 0
    first: Index = ()
    values: str = ""


def compare(
    name: str, a: Stored, b: Stored, tolerance: Tolerance
) -> tuple[Difference | None, bool]:
    """Also tells whether both have the same NaN or Inf somewhere."""
    limits.require_modest(math.prod(a.shape), max(a.cost, b.cost), "it expands")
    pair = _Pair(a, b, tolerance)
    with np.errstate(all="ignore"):
        for box in boxes(a.shape, _REGION):
            x, y = a.region(box).reshape(-1), b.region(box).reshape(-1)
            for start in range(0, x.size, _BLOCK):
                pair.add(x[start : start + _BLOCK], y[start : start + _BLOCK], box, start)
    return pair.difference(name), pair.both_bad


def _float_format(tensor: Stored) -> Format | None:
    fmt = FORMATS.get(tensor.dtype)
    return fmt.real if fmt and fmt.kind != "integer" and fmt.real.size <= 8 else None


def _widened(values: NDArray[Any]) -> NDArray[Any]:
    buffer = Buffer.from_array(values) if values.dtype.names is None else None
    if buffer is None or (buffer.format.part and values.dtype.kind != "c"):
        part = values.dtype[0] if buffer is None else buffer.format.real.dtype
        return values.view(part).astype(np.float64).view(np.complex128)
    is_wide = values.dtype.kind in "fc" and values.real.itemsize >= 8
    return values if is_wide else values.astype(complex if values.dtype.kind == "c" else float)


class _Pair:
    def __init__(self, a: Stored, b: Stored, tolerance: Tolerance) -> None:
        self._tensors = a, b
        formats = _float_format(a), _float_format(b)
        ranges: list[Range] = [range_of(fmt) for fmt in formats if fmt]
        self._narrow: tuple[int, Format] | None = None
        """The side whose format has the smaller range."""
        rtol, atol = _SAME_TYPE_RTOL, 0.0
        if formats[0] and formats[1] and formats[0] is not formats[1]:
            # A cast alone is no difference.
            rtol = max(rtol, *(each.epsilon for each in ranges))
            atol = max(each.underflow for each in ranges)
            side = int(ranges[1].largest < ranges[0].largest)
            self._narrow = side, formats[1] if side else formats[0]
        self._exact = all(t.dtype in FORMATS and FORMATS[t.dtype].kind == "integer" for t in (a, b))
        self._rtol, self._atol = (0.0, 0.0) if self._exact else tolerance.or_else(rtol, atol)
        self._counts: dict[Kind, _Count] = {"nonfinite": _Count(), "drift": _Count()}
        self._numel, self._widest, self._lost = 0, 0.0, Losses()
        self.both_bad = False

    def add(self, a: NDArray[Any], b: NDArray[Any], box: Box, start: int) -> None:
        self._numel += a.size
        x, y = _widened(a), _widened(b)
        finite = np.isfinite(x) & np.isfinite(y)
        masks: dict[Kind, NDArray[np.bool_]] = {}
        if not finite.all():
            alike = (x == y) | (np.isnan(x) & np.isnan(y))
            masks["nonfinite"] = ~finite & ~alike
            self.both_bad |= bool((~finite & alike).any())
        if self._exact:  # Beyond 2**53, float64 cannot tell neighbours apart.
            masks["drift"] = a != b
        elif not (finite.all() and np.array_equal(x, y)):
            allowed = self._atol + self._rtol * np.maximum(np.abs(x), np.abs(y))
            masks["drift"] = finite & (np.abs(x - y) > allowed)
        if "drift" in masks and masks["drift"].any():
            gap = float(np.abs(x - y)[masks["drift"]].max())
            self._widest = min(
                max(self._widest, gap, float(self._exact)), float(np.finfo(float).max)
            )
        if self._narrow is not None:
            side, fmt = self._narrow
            self._lost = self._lost.plus(losses(Buffer.from_array((y, x)[side]), fmt))
        for kind, mask in masks.items():
            tally = self._counts[kind]
            if (count := int(np.count_nonzero(mask))) and not tally.count:
                at = int(mask.argmax())
                tally.first = shifted(box.origin, unravel(start + at, box.shape))
                one, other = (a[at], b[at]) if self._exact else (f"{v[at]:.7g}" for v in (x, y))
                tally.values = f"{one} and {other}"
            tally.count += count

    def difference(self, name: str) -> Difference | None:
        kind: Kind = "nonfinite" if self._counts["nonfinite"].count else "drift"
        tally, lost = self._counts[kind], self._lost
        narrow = self._narrow[1].name if self._narrow else ""
        extra: dict[str, Any] = {
            "dtype_a": self._tensors[0].dtype,
            "dtype_b": self._tensors[1].dtype,
            "numel": self._numel,
        }
        if not tally.count:
            if 2 * lost.flushed <= lost.nonzero:
                return None
            detail = f"{lost.flushed:,} of {lost.nonzero:,} values are flushed to zero in {narrow}"
            return Difference("range", name, detail, extra=extra | {"count": lost.flushed})
        extra |= {"count": tally.count, "first": tally.first}
        where = f" at {list(tally.first)}" if tally.first else ""
        detail = f"{tally.count:,} of {self._numel:,}, first{where}: {tally.values}"
        if kind == "drift":
            detail += f"; by up to {number(self._widest)}"
            extra["largest_difference"] = self._widest
        if lost.overflow:
            detail += f"; {lost.overflow:,} too large for {narrow}"
            kind = "range" if kind == "drift" else kind
        return Difference(kind, name, detail, extra=extra)
