"""torch's sparse layouts in a file. The indices are read only to place a bad value."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UnreadableError
from ..devices.formats import FORMATS
from ..devices.protocol import Buffer
from ..tensors.views import Coordinates, Piece, scattered
from .layouts import Box
from .stored import Part, Stored, Strided, boxes
from .stream import in_memory

_BLOCK = 1 << 16
_INDEX_NAMES = {
    "coo": ("indices",),
    **dict.fromkeys(["csr", "bsr"], ("crow_indices", "col_indices")),
    **dict.fromkeys(["csc", "bsc"], ("ccol_indices", "row_indices")),
}


class Sparse(Stored):
    def __init__(
        self, layout: str, shape: tuple[int, ...], indices: Sequence[Strided], values: Strided
    ) -> None:
        cost = max(values.cost, math.prod(values.shape), math.prod(indices[0].shape))
        super().__init__(values.dtype, shape, cost, False)
        self._layout, self._indices, self._values = layout, indices, values
        if layout not in _INDEX_NAMES or not self._is_consistent():
            raise UnreadableError("its sparse indices do not match its values")

    def _is_consistent(self) -> bool:
        first, last, values = self._indices[0].shape, self._indices[-1].shape, self._values.shape
        if any(each.dtype not in ("int32", "int64") for each in self._indices):
            return False
        if self._layout == "coo":
            axes = len(self.shape) + 1 - len(values)
            return bool(values) and first == (axes, values[0])
        block_axes = 2 * self._layout.startswith("b")
        return (
            len(first) == len(last) > 0
            and first[:-1] == last[:-1]
            and values[: len(last)] == last
            and len(last) + block_axes <= len(values) == len(self.shape) - 1 + block_axes
        )

    def components(self) -> dict[str, Stored]:
        indices = zip(_INDEX_NAMES[self._layout], self._indices, strict=True)
        extents = in_memory(np.array(self.shape, np.int64).tobytes())
        shape = Strided(extents, 0, FORMATS["int64"], (len(self.shape),))
        return {"shape": shape, **dict(indices), "values": self._values}

    def parts(self) -> Iterable[Part]:
        return (functools.partial(self._pieces, box) for box in boxes(self._values.shape, _BLOCK))

    def _pieces(self, box: Box) -> Iterable[Piece]:
        buffer = Buffer.from_array(self._values.region(box))
        place = self._by_coordinates if self._layout == "coo" else self._by_compression
        return [Piece(buffer, scattered(lambda: buffer, functools.partial(place, box)))]

    def _by_coordinates(self, box: Box, positions: NDArray[np.intp]) -> Coordinates:
        entries, *within = np.unravel_index(positions, box.shape)
        (indices,) = self._indices
        table = indices.region(Box((0, box.origin[0]), (indices.shape[0], box.shape[0])))
        return [*table[:, entries], *map(np.add, within, box.origin[1:])]

    def _by_compression(self, box: Box, positions: NDArray[np.intp]) -> Coordinates:
        starts, others = self._indices
        depth = len(others.shape)
        local = np.unravel_index(positions, box.shape)
        minor = others.region(Box(box.origin[:depth], box.shape[:depth]))[local[:depth]]
        axes: list[NDArray[Any]] = list(map(np.add, local, box.origin))
        batch, entries, within = axes[: depth - 1], axes[depth - 1], axes[depth:]
        # Positions ascend, so the first one's batch is the only one that can hold the lowest index.
        own = tuple(int(axis[0]) for axis in batch)
        major = np.full(len(positions), -1)
        for (start,), (count,) in boxes(starts.shape[-1:], _BLOCK):
            block = starts.region(Box((*own, start), (*[1] * len(own), count)))
            major += np.searchsorted(block.ravel(), entries, "right")
        row, column = (major, minor) if self._layout.endswith("r") else (minor, major)
        if self._layout.startswith("b"):
            height, width = self._values.shape[depth : depth + 2]
            row, column, within = row * height + within[0], column * width + within[1], within[2:]
        return [*batch, row, column, *within]
