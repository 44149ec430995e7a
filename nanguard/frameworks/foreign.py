"""Arrays of any other library: through DLPack, the buffer protocol or ``__array__``."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from ..errors import UnreadableError
from ..formats import Format
from ..protocol import Buffer
from ..views import Composite, View
from . import dlpack
from .base import Adapter, Destination, via_host

_PROTOCOLS = ("__dlpack__", "__array__", "__array_interface__", "__array_struct__")


class ForeignAdapter(Adapter):
    def owns(self, cls: type) -> bool:
        return any(hasattr(cls, name) for name in _PROTOCOLS)

    def accepts(self, obj: Any) -> bool:
        """The buffer protocol, unlike the others, cannot be seen from a class."""
        if self.owns(type(obj)) or "__array_interface__" in getattr(obj, "__dict__", ()):
            return True
        try:
            memoryview(obj).release()
        except (TypeError, ValueError, BufferError):
            return False
        return True

    def view(self, tensor: Any) -> View:
        device = dlpack.device_of(tensor)
        if device == "cpu":
            return _host_buffer(tensor)
        buffer = dlpack.export(tensor)
        return via_host(buffer.format.name, buffer.shape, device, lambda: _copy_to_host(tensor))

    def overwrite(self, tensor: Any) -> Destination:
        view = self.view(tensor)
        if isinstance(view, Composite):
            raise UnreadableError(f"it is on {view.device}, and there is no way to write it back")
        return Destination([view], lambda: tensor)

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        """These protocols give no way to make an array, so the result is NumPy's."""
        view = self.view(tensor)
        if isinstance(view, Buffer):
            array = np.empty_like(view.as_array(), fmt.dtype)
        else:
            array = np.empty(view.shape, fmt.dtype)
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


def _copy_to_host(tensor: Any) -> Buffer:
    with contextlib.suppress(UnreadableError):
        buffer = dlpack.export(tensor, to_host=True)
        if buffer.device == "cpu":
            return buffer
    return converted(tensor)


ADAPTER = ForeignAdapter()
