from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nanguard.devices.formats import Format
from nanguard.devices.protocol import Buffer, Reader, Stats

def instruction_sets() -> list[str]: ...
def has_openmp() -> bool: ...
def parallel_regions() -> int: ...
def release_threads() -> None: ...
def stay_serial() -> None: ...

class NativeFormat:
    def __init__(
        self,
        name: str,
        part: str,
        size: int,
        parts: int,
        bad_mask: int,
        only_nan: int,
        values: bytes,
    ) -> None: ...

class Engine:
    def __init__(
        self,
        instruction_set: int,
        threads: int,
        make_native: Callable[[Format], NativeFormat],
        format_of: Callable[[np.dtype[Any]], Format | None],
    ) -> None: ...
    def threads(self) -> int: ...
    def find(self, buffers: Sequence[Buffer]) -> bool: ...
    def stats(self, buffers: Sequence[Buffer]) -> list[tuple[Any, ...]]: ...
    def unscale(
        self,
        sources: Sequence[Buffer],
        targets: Sequence[Buffer],
        factor: float,
        byte_maps: dict[Format, bytes],
    ) -> bool: ...

class Shortcuts:
    def __init__(self, engine: Engine, reader_for: Callable[[type], Reader | None]) -> None: ...
    def all_finite(self, x: Any, /) -> bool | None: ...
    def stats(self, tensors: list[Any], /) -> list[Stats] | None: ...
    def unscale_(self, x: Any, scale: Any, /) -> bool | None: ...
