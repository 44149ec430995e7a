"""Where the values of a torch tensor are, whatever its layout, and whether they exist at all."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...base.private import require
from ...devices.formats import FORMATS
from ...devices.protocol import Buffer
from ...tensors.adapter import unknown_dtype
from ...tensors.views import (
    Composite,
    Coordinates,
    Piece,
    View,
    in_order,
    moved,
    pieces_of,
    scattered,
    sparse,
    unpack,
)
from . import compat

PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
OPAQUE = ("xla", "lazy")
FORMAT_OF = {
    dtype: fmt
    for name, fmt in FORMATS.items()
    if isinstance(dtype := getattr(torch, name, None), torch.dtype)
    # torch's int4 and the like are placeholders with no defined layout.
    and not (fmt.kind == "integer" and name[-4:] in ("int1", "int2", "int4"))
}
DTYPE_OF = {fmt: dtype for dtype, fmt in FORMAT_OF.items()}
_FLOAT4_PAIRS = getattr(torch, "float4_e2m1fn_x2", None)
_PACKED_BLOCK = 1 << 18


def plain(tensor: Any) -> Buffer | None:
    """The usual case, an ordinary dense tensor on the host, with as few questions as will do."""
    if (
        type(tensor) not in PLAIN_CLASSES
        or not tensor.is_cpu
        or tensor.is_neg()
        or tensor.is_conj()
    ):
        return None
    try:
        return dense(tensor, on_cpu=True)
    except UnreadableError:
        return None


def dense(tensor: Any, on_cpu: bool = False) -> Buffer:
    fmt = FORMAT_OF.get(tensor.dtype)
    if fmt is None:
        raise unknown_dtype(tensor.dtype)
    if not (on_cpu or tensor.is_cpu) and is_opaque(tensor):
        layout = str(tensor.device), fmt.dtype, tensor.shape
        return Buffer.on_device(tensor.detach(), *layout, handle=id(tensor))
    size = fmt.size
    try:
        shape, strides = tuple(tensor.shape), tuple([size * step for step in tensor.stride()])
        storage, skipped = tensor.untyped_storage(), tensor.storage_offset() * size
        address, room = tensor.data_ptr(), storage.nbytes() - skipped
    except RuntimeError as error:
        raise UnreadableError(f"this {type(tensor).__name__} has no memory of its own") from error
    if shape and type(shape[0]) is not int:  # Under torch.jit.trace, sizes are tensors.
        shape = tuple(map(int, shape))
    # Not the tensor alone is held: `tensor.data = ...` would free the storage under us.
    if on_cpu or tensor.is_cpu:
        buffer = Buffer(address, fmt, shape, strides, (tensor, storage), True)
    else:
        stream = stream_of(tensor.device)
        # On MPS it is the address of an object, so that tensors which lie apart seem to overlap.
        place = str(tensor.device), False, stream, address - skipped if tensor.is_mps else None
        buffer = Buffer(address, fmt, shape, strides, tensor.detach(), True, *place)
    if 0 not in shape:
        # A freed FSDP shard keeps its shape, and a wrapper or zero tensor even a storage size.
        if room < buffer.bounds()[1] - address:
            raise UnreadableError("its storage has been freed, or is smaller than its shape needs")
        if address <= skipped:
            raise UnreadableError(f"this {type(tensor).__name__} has no memory of its own")
    return buffer


def stream_of(device: Any) -> int:
    return int(compat.raw_stream(device.index)) if device.type == "cuda" else 0


def is_opaque(tensor: Any) -> bool:
    """On a device that builds a graph, as XLA does, a tensor has no address."""
    return type(tensor) in PLAIN_CLASSES and tensor.device.type in OPAQUE


def _unwrap(tensor: Any) -> Any:
    """The tensor inside any wrappers, provided that it has values."""
    if torch.nn.parameter.is_lazy(tensor):
        raise UnreadableError(
            "it is a lazy parameter, and has no values until the first forward pass"
        )
    if isinstance(tensor, compat.FakeTensor):
        raise UnreadableError("it is a fake tensor, which has a shape but no values")
    while compat.is_transformed(tensor):
        if compat.is_functional(tensor):
            compat.apply_pending_writes(tensor)
        tensor = compat.untransformed(tensor)
    sharded = sys.modules.get("torch.distributed.tensor")
    if sharded and isinstance(tensor, sharded.DTensor):
        with torch.no_grad():
            return _unwrap(tensor.to_local())
    if hasattr(type(tensor), "trigger_wait"):  # The result of a collective that is under way.
        return _unwrap(tensor.trigger_wait())
    if tensor.is_meta:
        raise UnreadableError("it is on the meta device, which holds shapes but no values")
    return tensor


def holder(tensor: Any) -> Any:
    """The one dense tensor that holds the values, if there is such a tensor."""
    tensor = tensor if plain(tensor) else _unwrap(tensor)
    if tensor.is_nested:
        return (
            tensor.values() if tensor.layout is torch.jagged or tensor.is_contiguous() else tensor
        )
    is_sparse = tensor.layout is not torch.strided and not tensor.is_mkldnn
    return _stored_values(tensor) if is_sparse else tensor


def parts(tensor: Any) -> list[Any]:
    """The dense tensors that hold the values, for unscaling."""
    if compat.is_transformed(tensor):
        raise UnreadableError("it is inside a torch.func transform; unscale the transform's result")
    tensor = _unwrap(tensor)
    if tensor.is_nested:
        return list(tensor.detach().unbind()) or [torch.empty(0, dtype=tensor.dtype)]
    if tensor.is_mkldnn:
        raise UnreadableError("its mkldnn layout is opaque; call to_dense() first")
    if tensor.is_sparse:
        require(compat.sparse_values)  # What stands in for it gives a copy.
    return [tensor if tensor.layout is torch.strided else _stored_values(tensor)]


def view(tensor: Any) -> View:
    tensor = _unwrap(tensor)
    device, dtype = str(tensor.device), str(tensor.dtype).removeprefix("torch.")
    if tensor.is_nested:
        return _nested(tensor, dtype, device)
    shape = tuple(tensor.shape)
    if tensor.is_mkldnn or tensor.is_quantized:
        # Their memory does not hold the values as they are seen, and a scale may be NaN.
        expand = tensor.detach().to_dense if tensor.is_mkldnn else tensor.dequantize
        return Composite(dtype, shape, device, lambda: pieces_of(dense(expand())))
    if tensor.layout is not torch.strided:
        return _sparse(tensor)
    if tensor.dtype == _FLOAT4_PAIRS:
        return _float4(tensor, device)
    if compat.is_zero_tensor(tensor) and tensor.dtype in FORMAT_OF:
        return dense(torch.zeros((), dtype=tensor.dtype, device=device).expand(shape))
    buffer = dense(tensor)
    if tensor.is_neg() and not tensor.is_complex():
        return Composite(dtype, shape, device, lambda: pieces_of(buffer), negated=True)
    return buffer


def _stored_values(tensor: Any) -> Any:
    # `values()` refuses an uncoalesced tensor, which is what a sparse gradient is.
    return compat.sparse_values(tensor) if tensor.is_sparse else tensor.detach().values()


def _sparse(tensor: Any) -> Composite:
    stored, shape = _stored_values(tensor), tensor.shape
    values = dense(stored)

    def on_host() -> Buffer:
        return dense(stored.cpu())

    if tensor.is_sparse:
        indices = functools.cache(lambda: dense(compat.sparse_indices(tensor).cpu()).as_array())
        return sparse(values, shape, on_host, lambda entries: list(indices()[:, entries]))
    piece = Piece(values, scattered(on_host, lambda at: _compressed_coordinates(tensor, at)))
    return Composite(values.format.name, tuple(shape), values.device, lambda: [piece])


def _compressed_coordinates(tensor: Any, positions: NDArray[np.intp]) -> Coordinates:
    """For CSR, CSC, BSR and BSC, whose values have axes for batch, entry, block and dense part."""
    by_row = tensor.layout in (torch.sparse_csr, torch.sparse_bsr)
    starts = tensor.crow_indices() if by_row else tensor.ccol_indices()
    others = tensor.col_indices() if by_row else tensor.row_indices()
    starts, others = dense(starts.cpu()).as_array(), dense(others.cpu()).as_array()
    shape, batch_axes = tuple(_stored_values(tensor).shape), starts.ndim - 1
    axes = np.unravel_index(positions, shape)
    batch, entry, within = axes[:batch_axes], axes[batch_axes], axes[batch_axes + 1 :]

    # With each batch's entries numbered after those of the one before, one search serves all.
    starts, per_batch = starts.reshape(-1, starts.shape[-1]), shape[batch_axes]
    running = starts + per_batch * np.arange(len(starts))[:, np.newaxis]
    wanted = np.ravel_multi_index((*batch, entry), others.shape)
    major = (np.searchsorted(running.ravel(), wanted, side="right") - 1) % starts.shape[1]
    minor = others[(*batch, entry)].astype(np.intp)
    row, column = (major, minor) if by_row else (minor, major)
    if tensor.layout in (torch.sparse_bsr, torch.sparse_bsc):
        height, width = shape[batch_axes + 1 : batch_axes + 3]
        row, column, within = row * height + within[0], column * width + within[1], within[2:]
    return [*batch, row, column, *within]


def _nested(tensor: Any, dtype: str, device: str) -> Composite:
    """Its shape is given as that of the padded tensor."""
    rows = [view(row) for row in tensor.detach().unbind()]
    longest = map(max, zip(*(row.shape for row in rows), strict=True))

    def pieces() -> Iterator[Piece]:
        for number, row in enumerate(rows):
            for piece in pieces_of(row):
                yield moved(piece, functools.partial(tuple.__add__, (number,)))

    return Composite(dtype, (len(rows), *longest), device, pieces)


def _float4(tensor: Any, device: str) -> Composite:
    """Two values to a byte, so the last axis is twice as long as torch says."""
    *outer, last = tuple(tensor.shape) or (1,)
    shape, fmt = (*outer, 2 * last), FORMATS["float4_e2m1fn"]

    def pieces() -> Iterator[Piece]:
        packed = dense(tensor.detach().view(torch.uint8).cpu()).as_array()
        for start in range(0, packed.size, _PACKED_BLOCK):
            block = np.asarray(packed.flat[start : start + _PACKED_BLOCK])
            yield Piece(unpack(block, 4, fmt), in_order(shape, 2 * start))

    return Composite(fmt.name, shape, device, pieces)
