"""Lists of ordinary torch tensors on devices, checked and unscaled with no ``Buffer`` for each."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch

from ...base.errors import UnreadableError
from ...base.private import Missing
from ...devices import registry
from ...devices.protocol import Batch, Buffer, TakesBatches, Verdict, defines
from ...devices.verdicts import any_of
from . import compat, memory, native, operators

_SIZES = {dtype: dtype.itemsize for dtype in operators.FLOATS}
_UNBATCHED = ("cpu", "meta", *memory.OPAQUE)


def find(tensors: Sequence[Any]) -> tuple[list[Verdict], Sequence[Any]]:
    if (native := _native()) is None:
        return [], tensors
    groups, others = _sorted(native[1], tensors, writes=False)
    verdicts = []
    for device, own in _by_device(groups).items():
        if (verdict := _find(device, own)) is None:
            others += [tensor for group in own for tensor in group.tensors]
        else:
            verdicts.append(verdict)
    return verdicts, others


def unscale_(tensors: Sequence[Any], given: Any) -> Verdict | None:
    """It declines whatever is not plainly fine, so that errors are worded in one place."""
    if (native := _native()) is None or isinstance(compat.base_of, Missing):
        return None
    if (scale := _plain_scale(given)) is None:
        return None
    groups, others = _sorted(native[1], tensors, writes=True)
    if others or len(devices := _by_device(groups)) != 1:
        return None
    (device,) = devices
    if isinstance(scale, Buffer):
        is_usable = scale.device == device and isinstance(scale.owner, torch.Tensor)
        if not (is_usable and native[0].are_apart(groups, scale.address, scale.format.size)):
            return None
    elif not native[0].are_apart(groups, 0, 0):
        return None
    for group in groups:  # First, so that no interrupt can come between this and the write.
        torch.autograd.graph.increment_version(group.tensors)
    verdict = None
    if (backend := _kernels(device, "unscale")) is not None:
        if hasattr(backend, "unscale_batches"):
            verdict = backend.unscale_batches(*_described(device, groups), scale)
    elif (own := _operators(device, groups)) is not None:
        alike = [group.tensors for group in groups]
        # Kernels scale memory as it lies, whatever its sign. Foreach operators refuse such a view.
        is_negated = any(any(map(torch.Tensor.is_neg, each)) for each in alike)
        if not is_negated and (not isinstance(scale, Buffer) or own.accepts_scale(scale)):
            verdict = own.unscale_alike(alike, scale)
    return verdict if verdict is None else any_of([verdict])


def _plain_scale(scale: Any) -> float | Buffer | None:
    """It may be as the caller gave it, since reading a tensor in the usual way takes long."""
    if type(scale) in (float, int):
        return float(scale) if 1e-30 < scale < 1e30 else None  # Well inside float32.
    if type(scale) is torch.Tensor and scale.dtype in _SIZES and not scale.is_cpu:
        with contextlib.suppress(UnreadableError):
            return memory.dense(scale) if scale.numel() == 1 and not scale.is_neg() else None
    return scale if isinstance(scale, Buffer) else None


def _sorted(sorter: Any, tensors: Sequence[Any], *, writes: bool) -> Any:
    # Under a mode, as after torch.set_default_device, each question would go through Python.
    with compat.without_overrides():
        return sorter.sort(tensors, writes)


def _find(device: str, groups: list[Any]) -> Verdict | None:
    if (backend := _kernels(device, "find_nonfinite")) is not None:
        takes_them = hasattr(backend, "find_in_batches")
        return backend.find_in_batches(*_described(device, groups)) if takes_them else None
    own = _operators(device, groups)
    return None if own is None else own.find_in_alike([group.tensors for group in groups])


def _kernels(device: str, operation: str) -> TakesBatches | None:
    backend = registry.backend_for(device)
    return cast(TakesBatches, backend) if backend and defines(backend, operation) else None


def _operators(device: str, groups: list[Any]) -> operators.Operators | None:
    own = operators.for_kind(device.partition(":")[0])
    return own if all(own.works(group.device, group.dtype) for group in groups) else None


def _described(device: str, groups: list[Any]) -> tuple[str, int, tuple[Batch, ...], object]:
    batches = tuple([Batch(memory.FORMAT_OF[group.dtype], group.spans) for group in groups])
    return device, memory.stream_of(groups[0].device), batches, groups


def _by_device(groups: list[Any]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for group in groups:
        found[str(group.device)].append(group)
    return found


@functools.cache
def _native() -> tuple[Any, Any] | None:
    """The compiled module and its sorter. An installation without a compiler has neither."""
    try:
        module = importlib.import_module("nanguard_backends._batches")
    except ImportError:
        return None
    capsule = native.exchange_capsule()
    classes = torch.Tensor, torch.nn.Parameter, torch.UntypedStorage
    return module, module.Sorter(*classes, _SIZES, compat.BASE, _UNBATCHED, capsule)
