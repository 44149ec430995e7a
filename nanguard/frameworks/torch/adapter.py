"""torch tensors, modules and optimizers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ...base.errors import UnreadableError
from ...devices import registry
from ...devices.formats import Format
from ...devices.protocol import Buffer, Reader, Verdict
from ...tensors.adapter import (
    NO_ATTRIBUTES,
    Adapter,
    Attributes,
    Destination,
    Kind,
    Member,
    Role,
    gradient_members,
    model_members,
)
from ...tensors.views import Shard, View
from . import attributes, batches, compat, memory, native, operators, quantized

_LABELS = (torch.dtype, torch.device)  # As in the state_dict of a quantized model.


class TorchAdapter(Adapter):
    parameter_class = torch.nn.Parameter

    def owns(self, cls: type) -> bool:
        return issubclass(cls, (torch.Tensor, torch.nn.Module, torch.optim.Optimizer, *_LABELS))

    def is_text(self, tensor: Any) -> bool:
        return isinstance(tensor, _LABELS)

    def view(self, tensor: Any) -> View:
        return memory.plain(tensor) or memory.view(quantized.as_stored(tensor))

    def sources(self, tensor: Any) -> Sequence[Buffer]:
        if buffer := memory.plain(tensor):
            return [buffer]
        parts = memory.parts(quantized.as_stored(tensor))
        return [memory.dense(_workable(part)) for part in parts]

    def overwrite(self, tensor: Any) -> Destination:
        buffers, copies = [], []
        if buffer := memory.plain(tensor):
            buffers.append(buffer)
        else:
            for part in memory.parts(tensor):
                workable = _workable(part)
                buffers.append(memory.dense(workable))
                if workable is not part:
                    if any(n > 1 and not s for n, s in zip(part.shape, part.stride(), strict=True)):
                        raise UnreadableError("it overlaps itself, as a broadcast view does")
                    copies.append((part, workable))

        def finish() -> Any:
            for part, workable in copies:
                with torch.inference_mode(part.is_inference()):
                    part.detach().copy_(workable)
            # Autograd must learn of a write through a raw pointer, or it would use stale values.
            torch.autograd.graph.increment_version(tensor)
            return tensor

        return Destination(buffers, finish)

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        if tensor.layout is torch.strided and not tensor.is_nested:
            result = torch.empty_like(tensor, dtype=memory.DTYPE_OF[fmt], requires_grad=False)
            if result.is_conj() or result.is_neg():
                result = result.resolve_conj().resolve_neg()
        else:
            result = tensor.detach().to(memory.DTYPE_OF[fmt], copy=True)
        return self.overwrite(result)

    def members(self, obj: Any) -> Iterable[Member] | None:
        if isinstance(obj, (torch.Tensor, *_LABELS)):
            return None
        if isinstance(obj, torch.nn.Module):
            own = model_members(self, obj.named_parameters(), obj.named_buffers())
            return [*own, *quantized.packed_weights(obj)]
        names = {id(parameter): name for name, parameter in optimizer_parameters(obj)}
        return [
            Member(
                f"state.{names.get(id(key), key if isinstance(key, str) else number)}",
                state,
                Role.PLAIN,
            )
            for number, (key, state) in enumerate(obj.state.items())
        ]

    def gradients(self, obj: Any) -> Iterable[Member] | None:
        if isinstance(obj, (torch.Tensor, *_LABELS)):
            return None
        if isinstance(obj, torch.nn.Module):
            return gradient_members(self, obj.named_parameters(), obj.named_buffers())
        return gradient_members(self, optimizer_parameters(obj))

    def kind(self, cls: type) -> Kind:
        if issubclass(cls, torch.nn.Module):
            return Kind.MODEL
        return Kind.OPTIMIZER if issubclass(cls, torch.optim.Optimizer) else Kind.TENSOR

    def attributes(self, obj: Any) -> Attributes:
        if type(obj) is torch.Tensor or isinstance(obj, _LABELS):
            return NO_ATTRIBUTES
        if isinstance(obj, torch.Tensor):
            return attributes.of_tensor(obj)
        if isinstance(obj, torch.nn.Module):
            return attributes.of_model(obj)
        return attributes.of_optimizer(obj)

    def inner_tensors(self, tensor: Any) -> Iterable[Member] | None:
        return None if type(tensor) in memory.PLAIN_CLASSES else quantized.inner_tensors(tensor)

    def decoded(self, state: Mapping[Any, Any]) -> Mapping[Any, Any]:
        return quantized.decoded(state)

    def gradient(self, tensor: Any) -> Any:
        if isinstance(tensor, _LABELS) or not tensor.requires_grad:
            return None
        return tensor.grad if tensor.is_leaf or tensor.retains_grad else None

    def has_values(self, tensor: Any) -> bool:
        return not isinstance(tensor, _LABELS) and attributes.has_values(tensor)

    def base(self, tensor: Any) -> Any:
        base = compat.base_of(tensor)
        return base if base is not None and base.dtype == tensor.dtype else None

    def place(self, tensor: Any) -> Hashable | None:
        return None if isinstance(tensor, _LABELS) else attributes.place(tensor)

    def is_parameter(self, tensor: Any) -> bool:
        if any(isinstance(each, torch.nn.Parameter) for each in (tensor, compat.base_of(tensor))):
            return True
        return bool(tensor.requires_grad and tensor.is_leaf)

    def shard(self, tensor: Any) -> Shard | None:
        sharded = sys.modules.get("torch.distributed.tensor")
        if not (sharded and isinstance(tensor, sharded.DTensor)):
            return None
        if any(placement.is_partial() for placement in tensor.placements):
            return None  # Each rank has a term of a sum, not a part.
        _, start = compat.locate_shard(tensor.shape, tensor.device_mesh, tensor.placements)
        return Shard(tuple(tensor.shape), tuple(start)) if len(start) == tensor.ndim else None

    def from_numpy(self, values: Any, device: str, requires_grad: bool) -> Any:
        dtype = getattr(torch, values.dtype.name)
        if not values.size:
            return torch.empty(values.shape, dtype=dtype, requires_grad=requires_grad)
        tensor = torch.from_numpy(values.reshape(-1).view("uint8")).view(dtype)
        with contextlib.suppress(RuntimeError, AssertionError):  # The device may not be here.
            tensor = tensor.to(device)
        return tensor.reshape(values.shape).requires_grad_(requires_grad)

    def is_sparse(self, tensor: Any) -> bool:
        return tensor.layout is not torch.strided and not tensor.is_nested

    def reader(self, cls: type) -> Reader | None:
        if cls not in memory.PLAIN_CLASSES:
            return None
        return Reader(memory.plain, native.exchange(), writable=cls is torch.Tensor)

    def find_on_devices(self, tensors: Any) -> tuple[list[Verdict], Sequence[Any]]:
        return batches.find(tensors)

    def unscale_on_device(self, tensors: Any, scale: Any) -> Verdict | None:
        return batches.unscale_(tensors, scale)

    def open_opaque(self, obj: Any) -> Iterable[Member] | None:
        return attributes.open_opaque(obj)

    def rank(self) -> int | None:
        distributed = torch.distributed
        running = distributed.is_available() and distributed.is_initialized()
        return int(distributed.get_rank()) if running else None


def _workable(part: Any) -> Any:
    """A dense tensor itself, or a copy if a backend could not work on it where it lies."""
    if part.is_conj() or part.is_neg():
        part = part.detach().resolve_conj().resolve_neg()
    return part


def optimizer_parameters(optimizer: Any) -> Iterator[tuple[str, Any]]:
    """Named as the optimizer knows them, or else numbered as in its ``state_dict``."""
    number = 0
    for group in optimizer.param_groups:
        names = group.get("param_names")
        for place, parameter in enumerate(group["params"]):
            yield (names[place] if names else str(number)), parameter
            number += 1


ADAPTER = TorchAdapter()
registry.offer_operators(torch.Tensor, operators.for_kind)
