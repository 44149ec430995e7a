"""The CPU backend: vector loops on OpenMP threads."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nanguard.base.errors import BackendError
from nanguard.devices.formats import Format, format_of
from nanguard.devices.protocol import Buffer, HostBackend, Reader, Shortcuts, Tally

from . import openmp

if TYPE_CHECKING:
    from ._native import NativeFormat

_PATTERNS = np.arange(256, dtype=np.uint8)


class CpuBackend(HostBackend):
    """``isa`` and ``threads`` override the choice of vector code and OpenMP's thread count."""

    name = "cpu"

    def __init__(self, isa: str | None = None, threads: int | None = None) -> None:
        openmp.prepare()
        from . import _native

        supported = _native.instruction_sets()
        self._isa = isa or os.environ.get("NANGUARD_ISA", "").strip().lower() or supported[0]
        if self._isa not in supported:
            raise BackendError(
                f"NANGUARD_ISA={self._isa!r} is not an instruction set that this processor runs; "
                f"choose from: {', '.join(supported)}"
            )
        threads = threads or openmp.requested_threads()
        self._engine = _native.Engine(
            supported.index(self._isa), threads, _native_format, _format_as_is
        )
        self._has_openmp = _native.has_openmp()

    def shortcuts(self, reader_for: Callable[[type], Reader | None]) -> Shortcuts:
        from . import _native

        return _native.Shortcuts(self._engine, reader_for)

    def find_nonfinite(self, buffers: Sequence[Buffer]) -> bool:
        return self._engine.find(buffers)

    def stats(self, buffers: Sequence[Buffer]) -> list[Tally]:
        return list(map(Tally._make, self._engine.stats(buffers)))

    def unscale(self, sources: Sequence[Buffer], targets: Sequence[Buffer], scale: float) -> bool:
        one_byte = {target.format for target in targets if target.format.size == 1}
        maps = {fmt: _unscaled_patterns(fmt, 1 / scale) for fmt in one_byte}
        return self._engine.unscale(sources, targets, 1 / scale, maps)

    def instruction_set(self) -> str:
        return self._isa

    def threads(self) -> str:
        return str(self._engine.threads()) if self._has_openmp else "1 (built without OpenMP)"


def _format_as_is(dtype: np.dtype[Any]) -> Format | None:
    return format_of(dtype) if dtype.isnative else None


def _native_format(fmt: Format) -> NativeFormat:
    from ._native import NativeFormat

    real = fmt.real
    values = b""
    if real.size == 1:
        with np.errstate(all="ignore"):
            values = _PATTERNS.view(real.dtype).astype(np.float32).tobytes()
    only_nan = -1 if real.only_nan is None else real.only_nan
    return NativeFormat(
        fmt.name, real.name, real.size, fmt.size // real.size, real.bad_mask, only_nan, values
    )


@functools.lru_cache(maxsize=32)
def _unscaled_patterns(fmt: Format, factor: float) -> bytes:
    """A one-byte type has so few values that every result can be worked out in advance."""
    with np.errstate(all="ignore"):
        products = _PATTERNS.view(fmt.dtype).astype(np.float32) * np.float32(factor)
        return products.astype(fmt.dtype).tobytes()
