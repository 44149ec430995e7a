"""Keeps the tracer's maps of bad elements on the tensor's device, so that only answers are read."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ...tracing.operands import Kinds, Map, Operand
from .operators import unseen


def _run(function: Callable[..., Any], *args: Any) -> Any:
    """In inference mode, since a map that was made in it could not be written outside it."""
    try:
        with unseen(), torch.inference_mode():
            result = function(*map(_plain, args))
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None
    return DeviceMap(result) if isinstance(result, torch.Tensor) else result


def _plain(value: Any) -> Any:
    if isinstance(value, DeviceMap):
        return value.tensor
    return int(value) if isinstance(value, (Kinds, np.integer)) else value


def _assign(tensor: Any, _: Any, value: Any) -> None:
    """To all of it. torch refuses to write where elements overlap, as in a broadcast view."""
    once = tuple(slice(None if step else 1) for step in tensor.stride())
    tensor[once] = value[once] if isinstance(value, torch.Tensor) else value


def _method(function: Any) -> Callable[..., Any]:
    return lambda *args: _run(function, *args)


def _bitwise(function: Any) -> Callable[..., Any]:
    """Not every device takes a Python number in these."""
    return _method(lambda x, y: function(x, y if torch.is_tensor(y) else x.new_full((), y)))


class DeviceMap:
    """A ``Map``, whose operations no trace sees."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self.shape = tensor, tuple(tensor.shape)

    __eq__, __ne__, __gt__ = map(_method, (operator.eq, operator.ne, operator.gt))
    __and__, __or__, __rshift__ = map(_bitwise, (operator.and_, operator.or_, operator.rshift))
    __getitem__, __setitem__ = map(_method, (operator.getitem, _assign))
    __invert__, __bool__, __int__ = map(_method, (operator.invert, bool, int))
    any, all, sum = map(_method, (torch.any, torch.all, torch.count_nonzero))
    __mul__ = _method(lambda truths, byte: truths.view(torch.uint8) * byte)
    argmax = _method(lambda truths: truths.view(torch.uint8).argmax())


class DeviceOperand(Operand):
    def kind_map(self) -> Map | None:
        if (buffer := self._buffer()) is None:
            return None
        try:
            return _run(_kinds, buffer.owner)
        except MemoryError:
            return None

    def new_labels(self, count: int, label: int) -> Map:
        device = self.stats.device
        return _run(lambda: torch.full((count,), label, dtype=torch.uint8, device=device))

    def own_labels(self, labels: Map, offset: int, strides: list[int]) -> Map | None:
        return _run(torch.as_strided, labels, self.stats.shape, strides, offset)


def as_tensor(mask: Map, device: Any) -> Any:
    return (
        mask.tensor
        if isinstance(mask, DeviceMap)
        else torch.from_numpy(np.asarray(mask)).to(device)
    )


def _kinds(tensor: Any) -> Any:
    if tensor.element_size() == 1:  # float8 has few operators.
        tensor = tensor.to(torch.bfloat16)
    kinds = torch.zeros(tensor.shape, dtype=torch.uint8, device=tensor.device)
    if tensor.is_complex():
        kinds.masked_fill_(tensor.isinf(), int(Kinds.POS_INF))
    else:
        kinds.masked_fill_(tensor == math.inf, int(Kinds.POS_INF))
        kinds.masked_fill_(tensor == -math.inf, int(Kinds.NEG_INF))
    return kinds.masked_fill_(tensor.isnan(), int(Kinds.NAN))
