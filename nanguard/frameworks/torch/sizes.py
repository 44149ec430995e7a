"""The largest magnitude of each of some tensors, left on their device."""

from __future__ import annotations

import math
import operator
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...training import values
from . import compat, operators

_KIND = operator.attrgetter("__class__", "dtype", "device", "layout")
_PLAIN = torch.Tensor, torch.nn.Parameter


def peaks(tensors: Sequence[Any], device: Any, otherwise: Callable[[Any, Any], Any]) -> Any:
    """As float32. One is not finite if its tensor is not, and is 0 for ``None``."""
    tensors, places = [_values(each) for each in tensors], defaultdict(list)
    for place, tensor in enumerate(tensors):
        if tensor is not None and tensor.numel():
            places[_KIND(tensor)].append(place)
    found = [torch.zeros((), dtype=torch.float32, device=device)] * len(tensors)
    for (cls, dtype, where, layout), own in places.items():
        alike = [tensors[place] for place in own]
        is_plain = cls in _PLAIN and layout is torch.strided and dtype in operators.FLOATS
        if is_plain and where.type == "cpu":
            sizes = torch.tensor(values.peaks(alike), dtype=torch.float64, device="cpu")
        elif is_plain and operators.for_kind(where.type).passes_nan_on(where, dtype):
            sizes = torch.stack(compat.foreach_norm(alike, math.inf))
        else:
            sizes = torch.stack([otherwise(each, device) for each in alike])
        if sizes.dtype == torch.float64:  # A finite one must stay finite.
            sizes = torch.where(sizes.isfinite(), sizes.clamp(max=3e38), sizes)
        sizes = sizes.to(device, torch.float32)
        if len(own) == len(tensors):
            return sizes
        for place, size in zip(own, sizes.unbind(), strict=True):
            found[place] = size
    return torch.stack(found) if found else torch.zeros(0, dtype=torch.float32, device=device)


def as_float(number: Any, device: Any) -> Any:
    if isinstance(number, torch.Tensor) and not number.is_cpu:
        return local(number).to(device, torch.float32).reshape(())
    return torch.full((), float(number), dtype=torch.float32, device=device)


def local(tensor: Any) -> Any:
    """This rank's shard, in the same memory."""
    sharded = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return tensor.to_local() if isinstance(tensor, sharded) else tensor


def _values(tensor: Any) -> Any:
    if tensor is None or (type(tensor) in _PLAIN and not tensor.is_sparse):
        return tensor
    return compat.sparse_values(tensor) if tensor.is_sparse else local(tensor)
