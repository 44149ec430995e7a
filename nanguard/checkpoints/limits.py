"""What a file may ask of us. Each limit is far above any real file, and stated in the manual."""

from __future__ import annotations

from ..base.errors import UnreadableError

LARGEST_HEADER = 256 << 20
"""Of a zip's directory, a GGUF header, or a pickle without its arrays' bytes."""
MOST_INSTRUCTIONS = 20_000_000
MOST_TENSORS = 2_000_000
MOST_AXES = 32
DEEPEST_NEST = 1000
DEEPEST_FILE = 3
"""Files within files."""

_FREE_EXPANSION = 4 << 30
_EXPANSION = 100


def require_modest(expanded: int, size: int, what: str) -> None:
    """Bounds the work that a small file can cause by compression or by overlapping views."""
    if expanded > max(_FREE_EXPANSION, _EXPANSION * size):
        raise UnreadableError(
            f"{what} to {expanded:,} bytes from {size:,}; the limit is "
            f"{_FREE_EXPANSION >> 30} GiB or {_EXPANSION} times the size, whichever is more"
        )
