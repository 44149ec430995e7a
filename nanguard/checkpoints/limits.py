"""What a file may ask of us. Each limit is far above any real file, and stated in the manual."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..base.errors import UnreadableError

LARGEST_HEADER = 256 << 20
"""Of a zip's directory, a GGUF header, or a pickle without its arrays' bytes."""
MOST_INSTRUCTIONS = 20_000_000
MOST_TENSORS = 2_000_000
MOST_AXES = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
"""NumPy's own limit."""
DEEPEST_NEST = 1000
DEEPEST_FILE = 3
"""Files within files."""
LARGEST_CHUNK = 16 << 30
"""Of what a library must decode in one piece."""
MOST_ABSENT_CHUNKS = 100_000
LARGEST_TAR_HEADER = 64 << 10
LARGEST_DICTIONARY = 128 << 20
"""Of xz, whose highest preset takes half of that."""

_FREE_EXPANSION = 4 << 30
_EXPANSION = 100


def require_decodable(shape: Sequence[int], chunk_size: int, absent_chunks: int) -> None:
    """For a tensor that a library will be asked for."""
    if len(shape) > MOST_AXES:
        raise UnreadableError(f"it has {len(shape)} axes; the limit is {MOST_AXES}")
    if min(shape, default=0) < 0:
        raise UnreadableError(f"its shape, {list(shape)}, is impossible")
    if chunk_size > LARGEST_CHUNK:
        raise UnreadableError(
            f"it claims {chunk_size:,} bytes in one piece; the limit is {LARGEST_CHUNK >> 30} GiB"
        )
    if absent_chunks > MOST_ABSENT_CHUNKS:
        raise UnreadableError(
            f"{absent_chunks:,} of its chunks are not stored; the limit is {MOST_ABSENT_CHUNKS:,}"
        )


def most_expanded(size: int) -> int:
    return max(_FREE_EXPANSION, _EXPANSION * size)


def require_modest(expanded: int, size: int, what: str) -> None:
    """Bounds the work that a small file can cause by compression or by overlapping views."""
    if expanded > most_expanded(size):
        raise UnreadableError(
            f"{what} to {expanded:,} bytes from {size:,}; the limit is "
            f"{_FREE_EXPANSION >> 30} GiB or {_EXPANSION} times the size, whichever is more"
        )
