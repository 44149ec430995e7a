"""Arrays of any other library: through DLPack, CUDA's array interface or the host protocols."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np

from ...base.errors import UnreadableError
from ...devices import dispatch, registry
from ...devices.formats import Format
from ...devices.protocol import Buffer, Index
from ..adapter import Adapter, Destination, has_backend, via_host
from ..views import Composite, Piece, View
from . import cuda_interface, dlpack

_INTERFACES = ("__array_interface__", cuda_interface.NAME)
_PROTOCOLS = ("__dlpack__", "__array__", "__array_struct__", *_INTERFACES)


class ForeignAdapter(Adapter):
    def owns(self, cls: type) -> bool:
        return any(hasattr(cls, name) for name in _PROTOCOLS)

    def accepts(self, obj: Any) -> bool:
        """The buffer protocol, unlike the others, cannot be seen from a class."""
        if self.owns(type(obj)) or any(n in getattr(obj, "__dict__", ()) for n in _INTERFACES):
            return True
        try:
            memoryview(obj).release()
        except (TypeError, ValueError, BufferError):
            return False
        return True

    def view(self, tensor: Any) -> View:
        # CUDA's own interface comes first, because it alone names the owner's stream.
        buffer = cuda_interface.export(tensor)
        if buffer is None:
            if dlpack.device_of(tensor) == "cpu":
                return _host_buffer(tensor)
            buffer = dlpack.export(tensor)
        if has_backend(buffer.device):
            return buffer
        shape, device = buffer.shape, buffer.device
        return via_host(buffer.format.name, shape, device, lambda: _copy_to_host(tensor, device))

    def overwrite(self, tensor: Any) -> Destination:
        view = self.view(tensor)
        if isinstance(view, Composite):
            raise UnreadableError(
                f"it cannot be written on {view.device}. {registry.why_no_backend(view.device)}"
            )
        hidden_queue = view.device != "cpu" and view.owner is not tensor
        return Destination([view], lambda: tensor, must_wait=hidden_queue)

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        """These protocols give no way to make an array, so it is the backend's or NumPy's."""
        view = self.view(tensor)
        if isinstance(view, Composite):
            array = np.empty(view.shape, fmt.dtype)
        elif view.device == "cpu":
            array = np.empty_like(view.as_array(), fmt.dtype)
        else:
            result = dispatch.empty_like(view, fmt)
            return self.overwrite(result)._replace(must_wait=view.owner is not tensor)
        return Destination([Buffer.from_array(array)], lambda: array)


def _host_buffer(tensor: Any) -> Buffer:
    if hasattr(tensor, "__dlpack__"):
        try:
            return dlpack.export(tensor)
        except UnreadableError:
            if not hasattr(tensor, "__array__"):
                raise
    with contextlib.suppress(TypeError, ValueError, BufferError, NotImplementedError):
        return Buffer.from_array(np.asarray(memoryview(tensor)))
    return converted(tensor)


def converted(tensor: Any) -> Buffer:
    """Read-only, because ``__array__`` may have made a copy, and a write to that would be lost."""
    try:
        array = np.asarray(tensor)
    except Exception as error:
        raise UnreadableError(f"it could not be made into an array: {error}") from error
    return Buffer.from_array(array)._replace(writable=False)


def ragged(values: Buffer, lengths: Any) -> View:
    """Rows that lie one after another, as one tensor that is as wide as the longest."""
    lengths = np.asarray(lengths, np.int64)
    ends = np.cumsum(lengths)

    def locate(position: int) -> tuple[Index, int]:
        row = int(np.searchsorted(ends, position, side="right"))
        return (row, position - int(ends[row] - lengths[row])), position

    shape = (len(lengths), int(lengths.max(initial=0)))
    if values.numel == math.prod(shape):
        return Buffer.from_array(values.as_array().reshape(shape))._replace(writable=False)
    return Composite(values.format.name, shape, "cpu", lambda: [Piece(values, locate)])


def _copy_to_host(tensor: Any, device: str) -> Buffer:
    with contextlib.suppress(UnreadableError):
        buffer = dlpack.export(tensor, to_host=True)
        if buffer.device == "cpu":
            return buffer
    try:
        return converted(tensor)
    except UnreadableError as error:
        why = registry.why_no_backend(device)
        raise UnreadableError(f"it is on {device}, and gives no host copy. {why}") from error


ADAPTER = ForeignAdapter()
