"""The CPU backend's way round the frontend, for ordinary host tensors and plain nests of them.

Each function gives ``None`` where the usual route must be taken.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import frameworks, registry
from .protocol import HostBackend, Reader, Shortcuts, Stats

_FACTORS = 1e-30, 1e30  # Well inside float32, in which narrow types are multiplied.


def _reader_for(cls: type) -> Reader | None:
    adapter = frameworks.adapter_for(cls)
    return None if adapter is None else adapter.reader(cls)


class _Undecided:
    """Loads the backend at the first call. One that has no shortcuts is asked again each time."""

    def all_finite(self, x: Any, /) -> bool | None:
        return None if (own := _load()) is None else own.all_finite(x)

    def stats(self, tensors: list[Any], /) -> list[Stats] | None:
        return None if (own := _load()) is None else own.stats(tensors)

    def unscale(self, x: Any, factor: float, /) -> bool | None:
        return None if (own := _load()) is None else own.unscale(x, factor)


_own: Shortcuts = _Undecided()
all_finite: Callable[[Any], bool | None] = _own.all_finite
stats: Callable[[list[Any]], list[Stats] | None] = _own.stats


def _use(shortcuts: Shortcuts) -> None:
    global _own, all_finite, stats
    _own, all_finite, stats = shortcuts, shortcuts.all_finite, shortcuts.stats


def _load() -> Shortcuts | None:
    backend = registry.require("cpu")
    own = backend.shortcuts(_reader_for) if isinstance(backend, HostBackend) else None
    if own is not None:
        _use(own)
    return own


registry.on_change.append(lambda: _use(_Undecided()))


def unscale_(x: Any, scale: Any) -> bool | None:
    if type(scale) in (float, int) and _FACTORS[0] < scale < _FACTORS[1]:
        return _own.unscale(x, 1 / scale)
    return None
