"""Paddle tensors, layers and optimizers."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import paddle

from ...base.errors import UnreadableError
from ...devices import registry
from ...devices.formats import FORMATS, Format
from ...devices.protocol import Buffer, Reader
from ...tensors import objects
from ...tensors.adapter import (
    NO_ATTRIBUTES,
    Adapter,
    Attributes,
    Destination,
    Kind,
    Member,
    Role,
    gradient_members,
    has_backend,
    model_members,
    unknown_dtype,
    via_host,
)
from ...tensors.views import View, sparse
from . import compat


class PaddleAdapter(Adapter):
    parameter_class = compat.Parameter

    def owns(self, cls: type) -> bool:
        return issubclass(cls, (paddle.Tensor, paddle.nn.Layer, paddle.optimizer.Optimizer))

    def view(self, tensor: Any) -> View:
        values = _values(tensor)
        device = _device(values)
        if values.is_dense() and not self.is_sparse(tensor):
            if has_backend(device):
                return _dense(values)
            return via_host(_format(values).name, values.shape, device, lambda: _on_host(values))
        indices = functools.cache(lambda: _indices(tensor))
        return sparse(
            _dense(_workable(values)),
            _logical_shape(tensor),
            lambda: _on_host(values),
            lambda entries: list(indices()[:, entries]),
        )._replace(device=device)

    def sources(self, tensor: Any) -> Sequence[Buffer]:
        return [_dense(_workable(_values(tensor)))]

    def overwrite(self, tensor: Any) -> Destination:
        values = _values(tensor)
        workable = _workable(values)

        def finish() -> Any:
            if workable is not values:
                paddle.assign(workable.to(values.place), values.detach())
            if tensor.is_dense():
                compat.increment_version(tensor)  # So that autograd does not use stale values.
            return tensor

        return Destination([_dense(workable)], finish)

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        values = _values(tensor)
        memory = paddle.empty(
            values.shape,
            fmt.name,
            device=str(values.place).removeprefix("Place(").removesuffix(")"),
        )
        destination = self.overwrite(memory)
        return destination._replace(finish=lambda: _with_values(tensor, destination.finish()))

    def members(self, obj: Any) -> Iterable[Member] | None:
        if isinstance(obj, paddle.Tensor):
            return None
        if isinstance(obj, paddle.nn.Layer):
            buffers = (pair for pair in obj.named_buffers() if not _is_placeholder(pair[1]))
            return model_members(self, obj.named_parameters(), buffers)
        # The schedule is left out: ReduceOnPlateau starts its best value at Inf.
        state = obj.state_dict().items()
        return [Member(name, value, Role.PLAIN) for name, value in state if name != "LR_Scheduler"]

    def gradients(self, obj: Any) -> Iterable[Member] | None:
        if isinstance(obj, paddle.Tensor):
            return None
        if isinstance(obj, paddle.nn.Layer):
            return gradient_members(self, obj.named_parameters(), obj.named_buffers())
        return gradient_members(self, optimizer_parameters(obj))

    def kind(self, cls: type) -> Kind:
        if issubclass(cls, paddle.Tensor):
            return Kind.TENSOR
        return Kind.MODEL if issubclass(cls, paddle.nn.Layer) else Kind.OPTIMIZER

    def attributes(self, obj: Any) -> Attributes:
        if type(obj) is paddle.Tensor:
            return NO_ATTRIBUTES
        if isinstance(obj, paddle.Tensor):
            return Attributes(objects.public(obj))
        if isinstance(obj, paddle.nn.Layer):
            layers = list(obj.named_sublayers(include_self=True))
            own = [
                m
                for path, layer in layers
                for m in objects.attributes(layer, path, compat.REGISTRIES)
            ]
            names = objects.hook_names(obj)
            own += [m for path, layer in layers for m in objects.hooks(layer, path, names)]
            return Attributes(own, [layer for _, layer in layers])
        parameters = [parameter for _, parameter in optimizer_parameters(obj)]
        own = objects.attributes(obj, "", compat.PARAMETER_LISTS)
        return Attributes(own, parameters, of_optimizer=True)

    def gradient(self, tensor: Any) -> Any:
        return tensor.grad if not tensor.stop_gradient and tensor.is_leaf else None

    def has_values(self, tensor: Any) -> bool:
        return bool(not tensor.is_dense() or compat.is_initialized(tensor))

    def place(self, tensor: Any) -> Hashable | None:
        try:
            return _dense(_values(tensor))._replace(owner=None)
        except UnreadableError:
            return None

    def is_parameter(self, tensor: Any) -> bool:
        # A gradient is also a leaf whose stop_gradient is false, so only the class can tell.
        return isinstance(tensor, compat.Parameter)

    def from_numpy(self, values: Any, device: str, requires_grad: bool) -> Any:
        if values.dtype.name == "bfloat16":  # Paddle takes uint16 to mean that.
            values = values.view(np.uint16)
        place = paddle.CPUPlace() if device == "cpu" else None
        return paddle.to_tensor(values, place=place, stop_gradient=not requires_grad)

    def is_sparse(self, tensor: Any) -> bool:
        return bool(tensor.is_selected_rows() or tensor.is_sparse())

    def reader(self, cls: type) -> Reader | None:
        return Reader(_plain) if issubclass(cls, paddle.Tensor) else None

    def rank(self) -> int | None:
        return int(paddle.distributed.get_rank()) if paddle.distributed.is_initialized() else None


def _is_placeholder(buffer: Any) -> bool:
    """As a recurrent layer's dropout state is: bytes that only cuDNN ever allocates."""
    return bool(buffer.dtype == paddle.uint8 and not compat.is_initialized(buffer))


def optimizer_parameters(optimizer: Any) -> Iterator[tuple[str, Any]]:
    for entry in compat.optimizer_entries(optimizer) or ():
        for parameter in entry["params"] if isinstance(entry, dict) else [entry]:
            yield parameter.name, parameter


def _values(tensor: Any) -> Any:
    """The dense tensor that shares the memory of the stored values."""
    if tensor.is_selected_rows():  # A sparse embedding's gradient. Its is_sparse() is false.
        return compat.values_of_rows(tensor)
    if tensor.is_sparse():
        return tensor.values()
    if tensor.is_dist():
        return compat.local_value(tensor)
    if not tensor.is_dense() or not (compat.is_initialized(tensor) or 0 in tensor.shape):
        raise UnreadableError("it has no memory: it was freed, or is not initialised yet")
    return tensor


def _format(values: Any) -> Format:
    name = values.dtype.name.lower()
    if name not in FORMATS:
        raise unknown_dtype(values.dtype)
    return FORMATS[name]


def _device(values: Any) -> str:
    place = values.place
    if 0 in values.shape or place.is_cpu_place() or place.is_cuda_pinned_place():
        return "cpu"
    return str(place).removeprefix("Place(").removesuffix(")").replace("gpu:", "cuda:")


def _dense(values: Any) -> Buffer:
    """By pointer: ``numpy()`` would give bfloat16 as uint16, which looks finite."""
    fmt, shape = _format(values), tuple(values.shape)
    strides = tuple(fmt.size * step for step in values.strides)
    if 0 in shape:
        return Buffer(0, fmt, shape, (0,) * len(shape), values, True)
    buffer = Buffer(values.data_ptr(), fmt, shape, strides, values, True, _device(values))
    if buffer.device.startswith("cuda"):
        place = paddle.CUDAPlace(values.place.gpu_device_id())  # A tensor's own is refused.
        stream = paddle.device.current_stream(place).stream_base.raw_stream
        buffer = buffer._replace(stream=stream)
    start = buffer.address - values.offset
    low, high = buffer.bounds()
    if low < start or high > start + compat.allocated_bytes(values):
        raise UnreadableError("its storage has been freed, or is smaller than its shape needs")
    return buffer


def _plain(tensor: Any) -> Buffer | None:
    try:
        is_plain = (
            tensor.is_dense() and compat.is_initialized(tensor) and tensor.place.is_cpu_place()
        )
        return _dense(tensor) if is_plain else None
    except UnreadableError:
        return None


def _on_host(values: Any) -> Buffer:
    return _dense(values.cpu())


def _workable(values: Any) -> Any:
    if has_backend(device := _device(values)):
        return values
    registry.warn_of_host_copy(device)
    return values.cpu()


def _logical_shape(tensor: Any) -> tuple[int, ...]:
    if tensor.is_selected_rows():
        return (tensor.get_selected_rows().height(), *tensor.shape[1:])
    return tuple(tensor.shape)


def _indices(tensor: Any) -> Any:
    """One row for each sparse axis, and one column for each stored entry."""
    if tensor.is_selected_rows():
        return np.array([tensor.rows()])
    if tensor.is_sparse_coo():
        return tensor.indices().numpy()
    rows = tensor.shape[-2]
    counts = np.diff(tensor.crows().numpy().reshape(-1, rows + 1)).ravel()
    outer = np.unravel_index(np.repeat(np.arange(counts.size), counts), tuple(tensor.shape)[:-1])
    return np.array([*outer, tensor.cols().numpy()])


def _with_values(tensor: Any, values: Any) -> Any:
    """A tensor with the structure of ``tensor`` that holds ``values``."""
    if tensor.is_selected_rows():
        return compat.selected_rows(values, tensor.rows(), _logical_shape(tensor)[0])
    if tensor.is_sparse_coo():
        return paddle.sparse.sparse_coo_tensor(tensor.indices(), values, list(tensor.shape))
    if tensor.is_sparse_csr():
        shape = list(tensor.shape)
        return paddle.sparse.sparse_csr_tensor(tensor.crows(), tensor.cols(), values, shape)
    return values


ADAPTER = PaddleAdapter()
