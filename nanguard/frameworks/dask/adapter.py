"""Dask arrays. Each block is measured where it is computed, and only its figures come back."""

from __future__ import annotations

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import numpy as np

from ...base.errors import UnreadableError
from ...devices.formats import Format, format_of, holds_text
from ...tensors.adapter import Adapter, Destination, Kind, Member, unknown_dtype
from ...tensors.foreign import arrays as foreign
from ...tensors.frameworks import adapter_for
from ...tensors.views import Blocks, Composite, Remote, View


class DaskAdapter(Adapter):
    def owns(self, cls: type) -> bool:
        # Other libraries import Dask without its arrays, which are slow to load.
        array = getattr(sys.modules.get("dask.array"), "Array", None)
        return array is not None and issubclass(cls, array)

    def kind(self, cls: type) -> Kind:
        return Kind.DATA

    def view(self, tensor: Any) -> View:
        dtype = tensor.dtype
        if (fmt := format_of(dtype)) is None:
            raise unknown_dtype(dtype)
        shape = tuple(0 if math.isnan(extent) else extent for extent in tensor.shape)
        return Composite(fmt.name, shape, "cpu", _no_memory, remote=Remote(tensor, _run))

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        _no_memory()

    def members(self, obj: Any) -> Iterable[Member] | None:
        return [Member(name, obj[name]) for name in obj.dtype.names] if obj.dtype.names else None

    def is_text(self, tensor: Any) -> bool:
        return holds_text(tensor.dtype)


def _no_memory() -> NoReturn:
    raise UnreadableError("a Dask array has no memory to unscale; divide it by the scale")


def _run(arrays: Sequence[Any], work: Callable[[View], Any]) -> list[Blocks]:
    import dask

    task = dask.delayed(functools.partial(_on_block, work))
    # Optimized apart, arrays that share a computation would each repeat it.
    grids = [array.to_delayed(optimize_graph=False) for array in arrays]
    results = dask.compute(*([task(block) for block in grid.flat] for grid in grids))
    return [_placed(grid.shape, own) for grid, own in zip(grids, results, strict=True)]


def _on_block(work: Callable[[View], Any], block: Any) -> tuple[tuple[int, ...], Any]:
    view = (adapter_for(type(block)) or foreign.ADAPTER).view(block)
    return view.shape, work(view)


def _placed(grid: tuple[int, ...], results: list[tuple[tuple[int, ...], Any]]) -> Blocks:
    """By the shapes that the blocks turned out to have: after a filter, Dask does not know them."""
    if len(results) == 1:
        ((shape, result),) = results
        return Blocks(shape, [((0,) * len(shape), result)])
    if any(len(shape) != len(grid) for shape, _ in results):
        raise UnreadableError("the blocks of a Dask array do not have its number of axes")
    starts = []
    for axis, count in enumerate(grid):
        along = results[:: math.prod(grid[axis + 1 :])][:count]
        starts.append([0, *itertools.accumulate(shape[axis] for shape, _ in along)])
    placed = [
        (tuple(own[n] for own, n in zip(starts, place, strict=True)), result)
        for place, (_, result) in zip(np.ndindex(grid), results, strict=True)
    ]
    return Blocks(tuple(own[-1] for own in starts), placed)


ADAPTER = DaskAdapter()
