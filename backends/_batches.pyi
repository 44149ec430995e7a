from collections.abc import Container, Iterable
from typing import Any

class Group:
    device: Any
    dtype: Any
    tensors: list[Any]
    storages: list[Any]
    spans: bytes

class Sorter:
    def __init__(
        self,
        tensor: type,
        parameter: type,
        storage: type,
        sizes: dict[Any, int],
        base: str,
        passed_over: Container[str],
        capsule: object,
    ) -> None: ...
    def sort(self, items: Iterable[Any], writes: bool) -> tuple[list[Group], list[Any]]: ...

def are_apart(groups: list[Group], address: int, size: int) -> bool: ...
def dense_jobs(spans: bytes, size: int, tile_bytes: int, axis: int) -> tuple[bytes, int]: ...
