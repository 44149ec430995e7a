"""Ways round the frontend for ordinary tensors: the CPU backend's, and a framework's on devices.

Each function gives ``None`` where the usual route must be taken.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..base.compiler import never_compiled
from ..devices import registry
from ..devices.protocol import HostBackend, Reader, Shortcuts, Stats, Verdict
from . import frameworks
from .adapter import Adapter


def find_on_devices(x: Any) -> tuple[list[Verdict], Sequence[Any]]:
    """Starts to check what it can of a tensor or a list, and gives all that is left."""
    tensors, adapter = _listed(x)
    return adapter.find_on_devices(tensors) if adapter else ([], tensors)


def unscale_on_device(x: Any, scale: Any) -> Verdict | None:
    tensors, adapter = _listed(x)
    return adapter.unscale_on_device(tensors, scale) if adapter else None


def _listed(x: Any) -> tuple[Sequence[Any], Adapter | None]:
    tensors = x if type(x) in (list, tuple) else [x]
    first = next((each for each in tensors if each is not None), None)
    return tensors, None if first is None else frameworks.adapter_for(type(first))


@never_compiled
def _reader_for(cls: type) -> Reader | None:
    adapter = frameworks.adapter_for(cls)
    return None if adapter is None else adapter.reader(cls)


class _Undecided:
    """Loads the backend at the first call. One that has no shortcuts is asked again each time."""

    @never_compiled
    def all_finite(self, x: Any, /) -> bool | None:
        return None if (own := _load()) is None else own.all_finite(x)

    @never_compiled
    def stats(self, tensors: list[Any], /) -> list[Stats] | None:
        return None if (own := _load()) is None else own.stats(tensors)

    @never_compiled
    def peaks(self, tensors: list[Any], /) -> list[float] | None:
        return None if (own := _load()) is None else own.peaks(tensors)

    @never_compiled
    def unscale_(self, x: Any, scale: Any, /) -> bool | None:
        return None if (own := _load()) is None else own.unscale_(x, scale)


all_finite: Callable[[Any], bool | None]
stats: Callable[[list[Any]], list[Stats] | None]
peaks: Callable[[list[Any]], list[float] | None]
unscale_: Callable[[Any, Any], bool | None]


def _use(own: Shortcuts) -> None:
    """The backend's own methods are the functions, so that no Python frame lies between."""
    global all_finite, stats, peaks, unscale_
    all_finite, stats, peaks, unscale_ = own.all_finite, own.stats, own.peaks, own.unscale_


def _load() -> Shortcuts | None:
    backend = registry.require("cpu")
    own = backend.shortcuts(_reader_for) if isinstance(backend, HostBackend) else None
    if own is not None:
        _use(own)
    return own


_use(_Undecided())
registry.on_change.append(lambda: _use(_Undecided()))
