"""The array types that plugins bring."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...base.errors import UnreadableError
from ...devices import dispatch, registry
from ...devices.formats import Format
from ...devices.protocol import Backend, Buffer, defines
from ..adapter import Adapter, Destination

# No plugin is loaded to ask about a generator or a deque.
_STANDARD_MODULES = {"builtins", "collections", "itertools", "array"}


class PluginAdapter(Adapter):
    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def owns(self, cls: type) -> bool:
        return self._backend.owns(cls)

    def view(self, tensor: Any) -> Buffer:
        try:
            return self._backend.as_buffer(tensor)
        except UnreadableError:
            raise
        except Exception as error:
            reason = f"the {self._backend.name} backend could not describe it: {error!r}"
            raise UnreadableError(reason) from error

    def sources(self, tensor: Any) -> Sequence[Buffer]:
        return [self.view(tensor) if self._makes_arrays() else dispatch.on_host(self.view(tensor))]

    def overwrite(self, tensor: Any) -> Destination:
        return Destination([self.view(tensor)], lambda: tensor)

    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        """A plugin that cannot make arrays gets its results as NumPy's."""
        buffer = self.view(tensor)
        if self._makes_arrays():
            return self.overwrite(self._backend.empty_like(buffer, fmt.dtype))
        array = np.empty(buffer.shape, fmt.dtype)
        return Destination([Buffer.from_array(array)], lambda: array)

    def _makes_arrays(self) -> bool:
        return defines(self._backend, "from_numpy") or defines(self._backend, "empty_like")


def adapter_for(cls: type) -> PluginAdapter | None:
    backend = None if cls.__module__ in _STANDARD_MODULES else registry.owner_of(cls)
    return None if backend is None else PluginAdapter(backend)


def broken_note() -> str:
    """For the message about an unknown object, which may be a broken plugin's array."""
    broken = [e.name for e in registry.ENTRIES if e.problem and not e.built_in]
    return f" (the plugin {broken[0]} did not load; see `nanguard backends`)" if broken else ""
