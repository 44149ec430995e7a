"""A tensor as the blame rules see it, whichever framework it is of."""

from __future__ import annotations

import enum
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..base.errors import UnreadableError
from ..checks import all_finite
from ..devices import dispatch, registry
from ..devices.protocol import Buffer, Index
from ..tensors.measure import Measurement, measure
from ..tensors.views import View
from ..training.values import is_bad

LARGEST_MAPPED = 1 << 28
"""In elements. In a larger tensor, origins are told apart by their kinds alone."""
LARGEST_COPIED = 1 << 22  # From a device to the host.

Map: TypeAlias = Any
"""A byte or a truth value for each element of a tensor: a NumPy array, or its like on a device.

The rules use only comparisons, bitwise operators, ``*``, indexing, ``shape``, ``any``, ``all``,
``sum`` and ``argmax``, and never mix the maps of tensors that lie in different places.
"""


class Kinds(enum.IntFlag):
    NONE = 0
    NAN = 1
    POS_INF = 2
    NEG_INF = 4
    INF = POS_INF | NEG_INF
    ALL = NAN | INF

    # Flag's own take four calls each, and a mask goes through many of them in every healthy step.
    def __and__(self, other: int) -> Kinds:
        return _KINDS[int(self) & int(other)] if type(other) is Kinds else super().__and__(other)

    def __or__(self, other: int) -> Kinds:
        return _KINDS[int(self) | int(other)] if type(other) is Kinds else super().__or__(other)

    def word(self) -> str:
        return "NaN" if self & Kinds.NAN else "-Inf" if self is Kinds.NEG_INF else "Inf"


_KINDS = tuple(map(Kinds, range(8)))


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
        self,
        view: View,
        storage: Storage | None = None,
        name: str = "",
        copy: View | None = None,
        measured: Measurement | None = None,
    ) -> None:
        """``copy`` has the values that ``view`` had before an op overwrote them."""
        self.view, self.storage, self.name = view, storage, name
        self.argument = ""
        """What the op calls it, where the framework says."""
        self._values: View | None = view if copy is None else copy
        self.stats, tally, _ = measured or measure([self._values])[0]
        self.tally = tally
        self.kinds = _KINDS[bool(tally.nan) | bool(tally.pos_inf) << 1 | bool(tally.neg_inf) << 2]
        self.count = tally.numel - tally.finite
        self.is_number = self.is_optimizer_state = False
        # The rest are clues to what it is, for bad values that no traced op has made.
        self.whole: Operand | None = None
        """The tensor as the program knows it, if this is a view in another shape."""
        self.batch_axis: int | None = None
        """Of ``whole``, if there is one."""
        self.is_result = False
        """It is a loss or a gradient, or was returned."""
        self.computed_by = self.package = ""
        """Its autograd node's name, and the library of its type."""
        self.labels: Sequence[Hashable] | None = None
        """Of its columns, if it is pandas'. A series has its name."""

    @classmethod
    def of_number(cls, number: complex) -> Operand:
        operand = cls(Buffer.from_array(np.asarray(number)))
        operand.is_number = True
        return operand

    def forget_values(self) -> None:
        """For one that is about to be overwritten, and is too large to copy."""
        self._values = None

    def row(self, index: Index, length: int = 1) -> list[Any] | None:
        """Some values along the last axis, from ``index`` on. No others leave a device."""
        if (buffer := self._buffer()) is None:
            return None
        is_large = buffer.device != "cpu" and buffer.numel > LARGEST_COPIED
        if is_large and not any(backend.takes_views for backend in registry.backends_of(buffer)):
            return None
        buffer = dispatch.addressable(buffer)
        offset = sum(i * step for i, step in zip(index, buffer.strides, strict=True))
        part = buffer._replace(
            address=buffer.address + offset,
            shape=(min(length, buffer.shape[-1] - index[-1]) if index else 1,),
            strides=buffer.strides[-1:] or (buffer.format.size,),
        )
        values = dispatch.on_host(part).as_array()
        return list(map(complex if values.dtype.kind == "c" else float, values))

    def part(self, index: Index) -> Any:
        """As a NumPy array, all that lies at an index of its first axes; or ``None``."""
        if (buffer := self._buffer()) is None:
            return None
        if buffer.device != "cpu" and buffer.numel > LARGEST_COPIED:
            return None
        return dispatch.on_host(buffer).as_array()[index]

    def kind_map(self) -> Map | None:
        """The ``Kinds`` of each element, if the values can be had."""
        buffer = self._buffer()
        if buffer is None and not self.kinds and self.stats.numel <= LARGEST_COPIED:
            return np.zeros(self.stats.shape, np.uint8)
        if buffer is None or (buffer.device != "cpu" and buffer.numel > LARGEST_COPIED):
            return None
        array = dispatch.on_host(buffer).as_array()
        with np.errstate(all="ignore"):
            wide = array if array.itemsize >= 4 else array.astype(np.float32)
            size = np.where(np.isinf(wide), math.inf, 0) if wide.dtype.kind == "c" else wide
            infinite = (size == math.inf) * np.uint8(2) + (size == -math.inf) * np.uint8(4)
            return np.asarray(np.where(np.isnan(wide), 1, infinite), np.uint8)

    def new_labels(self, count: int, label: int) -> Map:
        """One for each element of its allocation."""
        return np.full(count, label, np.uint8)

    def own_labels(self, labels: Map, offset: int, strides: list[int]) -> Map | None:
        """A view of those of its own elements."""
        try:
            return np.ndarray(self.stats.shape, np.uint8, labels, offset, strides)
        except ValueError:
            return None

    def _buffer(self) -> Buffer | None:
        values = self._values
        return values if isinstance(values, Buffer) and not values.format.dtype.names else None

    def largest(self) -> float:
        return max(abs(self.stats.min or 0.0), abs(self.stats.max or 0.0))


def any_bad(values: Iterable[Any]) -> bool:
    """As ``is_bad`` of each, with one wait for a device."""
    tensors = [each for each in values if hasattr(each, "dtype")]
    try:
        return bool(tensors) and not all_finite(tensors)
    except UnreadableError:
        return any(map(is_bad, tensors))
