"""The three operations in torch's own operators. Nothing here waits, except to ``read``."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...devices.protocol import Tally
from . import compat, memory

_BLOCK = 1 << 23
"""Elements. It bounds the temporary memory, and float32 counts that far exactly."""
_SHRINK = 2.0**-64


def read(tensor: Any) -> Any:
    """Past a trace's hook on ``tolist``, which would check our figures, and so on without end."""
    return super(torch.Tensor, tensor).tolist()


def peaks(tensors: Sequence[Any]) -> Any:
    """Floats that are all finite only if the tensors are, which have one dtype and some elements.

    Not every device passes NaN through a maximum.
    """
    return torch.stack(compat.foreach_norm(tensors, math.inf))


def marks(tensors: Sequence[Any]) -> Any:
    """As ``peaks``, on any device and for any format, but with several operators for each."""
    verdicts = [_is_bad(block).any() for tensor in tensors for (block,) in _blocks(tensor)]
    return torch.where(torch.stack(verdicts), math.nan, 0.0)


def _is_bad(tensor: Any) -> Any:
    if (fmt := memory.FORMAT_OF[tensor.dtype]).size > 1:
        return ~tensor.isfinite()
    bits = tensor.view(torch.uint8)
    if not fmt.bad_mask:
        return bits == fmt.only_nan
    return (bits.view(torch.int8) >= fmt.bad_mask) | (bits >= 0x80 + fmt.bad_mask)  # Either sign.


def tallies(tensors: Sequence[Any]) -> list[Tally]:
    """Of tensors on one device, which is read once."""
    blocks = [[block for (block,) in _blocks(tensor)] for tensor in tensors]
    figures = [_figures(block) for own in blocks for block in own]
    rows = iter(read(torch.stack(figures)) if figures else ())
    totals = [Tally()] * len(tensors)
    for number, own in enumerate(blocks):
        for block in own:
            totals[number] = totals[number].then(_tally(block.numel(), *next(rows)))
    return totals


def _figures(block: Any) -> Any:
    values = _widened(block).flatten()
    is_finite = values.isfinite()
    finite = torch.where(is_finite, values, 0)
    tests = values.isnan(), values == math.inf, values == -math.inf, values == 0
    counts = *(each.sum() for each in tests), is_finite.view(torch.uint8).argmin()
    low = torch.where(is_finite, values, math.inf).min()
    high = torch.where(is_finite, values, -math.inf).max()
    floats = torch.stack([low, high, finite.sum(), finite.mul_(_SHRINK).sum()])
    return torch.cat([torch.stack(counts).to(values.dtype), floats])


def _tally(numel: int, *figures: float) -> Tally:
    nan, pos_inf, neg_inf, zero, first = map(int, figures[:5])
    low, high, total, shrunk = figures[5:]
    tally = Tally(numel, nan, pos_inf, neg_inf, zero)
    if tally.finite < numel:
        tally = tally._replace(first_bad=first)
    if not tally.finite:
        return tally
    mean = total / tally.finite if math.isfinite(total) else shrunk / tally.finite / _SHRINK
    return tally._replace(min=low, max=high, mean=min(max(mean, low), high))


def _widened(block: Any) -> Any:
    """Values, or magnitudes. Finite stays finite."""
    if not block.is_complex():
        return block.to(_master(block) if block.is_floating_point() else _widest(block))
    parts = torch.view_as_real(block).to(_widest(block))
    size = torch.hypot(*parts.unbind(-1))
    largest = torch.finfo(size.dtype).max
    size = torch.where(parts.isfinite().all(-1), size.clamp(max=largest), size)
    return torch.where(parts.isnan().any(-1), math.nan, size)


def _master(tensor: Any) -> Any:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _widest(tensor: Any) -> Any:
    return torch.float32 if tensor.is_mps else torch.float64


class Factor:
    """``1 / scale`` in each master precision. A bad scale on the device scales nothing."""

    def __init__(self, scale: Any) -> None:
        self._scale = scale
        self._known: dict[Any, Any] = {}
        self.marks: list[Any] = []
        """NaN if the scale is bad."""

    def of(self, tensor: Any) -> Any:
        if (dtype := _master(tensor)) not in self._known:
            self._known[dtype] = self._in(dtype)
        return self._known[dtype]

    def _in(self, dtype: Any) -> Any:
        if isinstance(scale := self._scale, float):
            return 1 / scale if dtype == torch.float64 else float(np.float32(1 / scale))
        factor = scale.reshape(()).to(_widest(scale)).reciprocal().to(dtype)
        is_good = (factor > 0) & (factor < math.inf)
        self.marks.append(torch.where(is_good, 0.0, math.nan).reshape(1))
        return torch.where(is_good, factor, 1)


def multiply(sources: Sequence[Any], targets: Sequence[Any], factor: Factor) -> None:
    """Real sources of one dtype into targets of one. A target may be its source."""
    master, number = _master(sources[0]), factor.of(sources[0])
    if targets[0].dtype == master:
        for source, target in zip(sources, targets, strict=True):
            if source is not target:
                target.copy_(source)
        compat.foreach_mul_(list(targets), number)
        return
    # Not in the narrow type, into which some devices would round the factor first.
    convert = _rounded if targets[0].element_size() > 1 else _by_table
    for pair in zip(sources, targets, strict=True):
        for source, target in _blocks(*pair):
            convert(source, target, number)


def _rounded(source: Any, target: Any, factor: Any) -> None:
    target.copy_(source.to(_master(source)) * factor)


def _by_table(source: Any, target: Any, factor: Any) -> None:
    """Some versions of torch round an overflow of float8 to its largest number, which hides it."""
    dtype = memory.FORMAT_OF[source.dtype].dtype
    with np.errstate(all="ignore"):
        values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
        results = (values * np.float32(float(factor))).astype(dtype).view(np.uint8)
    table = torch.from_numpy(results).to(source.device)
    target.view(torch.uint8).copy_(table[source.view(torch.uint8).long()])


def _blocks(*tensors: Any) -> Iterator[Sequence[Any]]:
    """Matching views of bounded size, in row-major order."""
    numel = tensors[0].numel()
    if numel <= _BLOCK:
        yield from [tensors] if numel else ()
        return
    rows = _BLOCK // (numel // len(tensors[0]))
    for views in zip(*(x.split(rows) if rows else x.unbind() for x in tensors), strict=True):
        yield from _blocks(*views)
