"""A tensor as the blame rules see it, whichever framework it is of."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..devices import dispatch
from ..devices.protocol import Buffer
from ..tensors.measure import measure
from ..tensors.views import View

LARGEST_COPIED = 1 << 22
"""In elements. A larger tensor is known by its figures alone."""


class Kinds(enum.IntFlag):
    NONE = 0
    NAN = 1
    POS_INF = 2
    NEG_INF = 4
    INF = POS_INF | NEG_INF
    ALL = NAN | INF

    def word(self) -> str:
        return "NaN" if self & Kinds.NAN else "-Inf" if self is Kinds.NEG_INF else "Inf"


class Storage(NamedTuple):
    """The allocation that a tensor is a view of."""

    key: Hashable
    start: int
    size: int
    anchor: object = None
    """If there is one, the allocation lives exactly as long as this does."""


class Operand:
    """It keeps its tensor alive, and so must not outlast the op that it belongs to."""

    def __init__(
        self, view: View, storage: Storage | None = None, name: str = "", copy: View | None = None
    ) -> None:
        """``copy`` has the values that ``view`` had before an op overwrote them."""
        self.view, self.storage, self.name = view, storage, name
        self._values: View | None = view if copy is None else copy
        ((self.stats, tally, _),) = measure([self._values])
        self.tally = tally
        self.kinds = Kinds(bool(tally.nan) | bool(tally.pos_inf) << 1 | bool(tally.neg_inf) << 2)
        self.count = tally.numel - tally.finite
        self.is_number = False

    @classmethod
    def of_number(cls, number: complex) -> Operand:
        operand = cls(Buffer.from_array(np.asarray(number)))
        operand.is_number = True
        return operand

    def forget_values(self) -> None:
        """For one that is about to be overwritten, and is too large to copy."""
        self._values = None

    def array(self) -> NDArray[Any] | None:
        """The values on the host, in their own type, if they can be had."""
        buffer = self._values
        if not isinstance(buffer, Buffer) or buffer.format.dtype.names:
            return None
        if buffer.device != "cpu" and buffer.numel > LARGEST_COPIED:
            return None
        return dispatch.on_host(buffer).as_array()

    def kind_map(self) -> NDArray[np.uint8] | None:
        """The ``Kinds`` of each element."""
        array = self.array() if self.stats.numel <= LARGEST_COPIED else None
        if array is None:
            return None
        with np.errstate(all="ignore"):
            wide = array if array.itemsize >= 4 else array.astype(np.float32)
            size = np.where(np.isinf(wide), math.inf, 0) if wide.dtype.kind == "c" else wide
            infinite = (size == math.inf) * np.uint8(2) + (size == -math.inf) * np.uint8(4)
            return np.asarray(np.where(np.isnan(wide), 1, infinite), np.uint8)

    def largest(self) -> float:
        return max(abs(self.stats.min or 0.0), abs(self.stats.max or 0.0))
