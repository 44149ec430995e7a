"""What a run's history holds of each update, and what it can conclude."""

from __future__ import annotations

import copy
import enum
import itertools
import math
import struct
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from .gauges import Sizes

_HEAD = 8
"""A row starts with four figures, and with the lengths of its four vectors."""


class Update(NamedTuple):
    """A size is a largest magnitude. A number that is not known is NaN."""

    step: int
    loss: float
    rates: tuple[float, ...]
    gradient: float
    """Unscaled, and before any clipping."""
    applied: float
    """After clipping."""
    gradients: Sequence[float] = ()
    arguments: Sequence[float] = ()
    weights: Sequence[float] = ()
    """After the update."""
    parts: Sequence[tuple[int, Any]] = ()
    """Under accumulation, each call's step and loss, which may still be on a device."""

    @property
    def rate(self) -> float:
        if len(rates := self.rates) == 1:
            return rates[0]
        return max(rates, key=abs, default=math.nan)

    def made(self, weights: Sequence[float]) -> Update:
        """With the sizes that it left."""
        return Update(*self[:-2], weights, self.parts)

    def row(self) -> bytes:
        """All but its parts, as ``Recent`` holds it."""
        step, loss, rates, gradient, applied, gradients, arguments, weights, _ = self
        lengths = len(rates), len(gradients), len(arguments), len(weights)
        row = step, loss, gradient, applied, *lengths, *rates, *gradients, *arguments, *weights
        return struct.pack(f"{len(row)}d", *row)


class Recent(Sequence[Update]):
    """The last so many updates, in memory that is taken once and does not grow with the steps."""

    def __init__(self, most: int) -> None:
        self._rows, self._width, self._most, self._count = bytearray(), 0, most, 0
        self._parts: list[Any] = [()] * most

    def __len__(self) -> int:
        return min(self._count, self._most)

    def __getitem__(self, index: int) -> Update:  # type: ignore[override]
        place = range(self._count - len(self), self._count)[index] % self._most
        row = array("d", self._rows[place * self._width : (place + 1) * self._width]).tolist()
        step, loss, gradient, applied, *lengths = row[:_HEAD]
        bounds = itertools.pairwise(itertools.accumulate(map(int, lengths), initial=_HEAD))
        rates, gradients, arguments, weights = (row[a:b] for a, b in bounds)
        figures = gradient, applied, gradients, arguments, weights
        return Update(int(step), loss, tuple(rates), *figures, self._parts[place])

    def append(self, row: bytes, parts: Sequence[tuple[int, Any]]) -> None:
        if len(row) > self._width:
            self._widen(len(row))
        place = self._count % self._most
        start = place * self._width
        self._rows[start : start + len(row)] = row
        self._parts[place] = parts
        self._count += 1

    def _widen(self, width: int) -> None:
        rows, old = bytearray(width * self._most), self._width
        for place in range(len(self)):
            rows[place * width : place * width + old] = self._rows[place * old : (place + 1) * old]
        self._rows, self._width = rows, width

    def copy(self) -> Recent:
        other = copy.copy(self)
        other._rows, other._parts = self._rows.copy(), self._parts.copy()
        return other


def update_of(step: int, rates: tuple[float, ...], sizes: Sizes, *, is_raw: bool) -> Update:
    """The numbers are the loss, the divisors of clipping and of a scaler, and arguments' sizes.

    Gradients that are ``is_raw`` have yet to be clipped.
    """
    _, numbers, gradients = sizes
    if not math.isfinite(sum(numbers)):
        numbers = [x if math.isfinite(x) else math.nan for x in numbers]
    loss, clipped_by, scale, *arguments = numbers
    clipped_by = clipped_by if clipped_by >= 1 else 1.0
    factor = (1.0 if is_raw else clipped_by) / (scale or math.nan)
    gradient = (max(gradients) if gradients else 0.0) * factor
    if factor != 1:
        gradients = [each * factor for each in gradients]
    return Update(step, loss, rates, gradient, gradient / clipped_by, gradients, arguments)


def packed(sizes: Sequence[float]) -> array[float]:
    """One that is not finite, and yet was no fault, is a mask's."""
    return array("d", [abs(size) if math.isfinite(size) else 0.0 for size in sizes])


class Change(enum.Enum):
    """Of the learning rate, as the trouble began."""

    NONE = enum.auto()
    ROSE = enum.auto()
    JUMPED = enum.auto()
    NEGATIVE = enum.auto()


class Diagnosis(NamedTuple):
    is_outlier: bool
    before: Update
    """The last that was in order."""
    updates: Sequence[Update]
    """From the onset on."""
    usual: float
    """The largest gradient before it."""
    change: Change
    earlier_rate: float
    caps: tuple[float, ...]
    """For each parameter group, a rate that is likely to be safe."""
    tensor: int | None
    """The number of the weight that grew first, or whose gradient did."""
    argument: tuple[int, float] | None
    """The number of one that was out of scale, and by what factor."""

    @property
    def since(self) -> int:
        return self.updates[0].step
