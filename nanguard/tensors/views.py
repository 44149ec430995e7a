"""How a tensor's values lie in memory: one Buffer, or pieces that together make the tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..devices.formats import Format
from ..devices.protocol import Buffer, Index

Locate = Callable[[int], tuple[Index, int]]
"""Takes the position of a piece's first bad element. Gives the lowest index that any of its bad
elements has in the whole tensor, and that element's position in the piece."""

Coordinates = Sequence[NDArray[Any]]
_BLOCK = 1 << 16


class Piece(NamedTuple):
    buffer: Buffer
    locate: Locate


class Shard(NamedTuple):
    """Where this process's part of a tensor lies in the whole."""

    whole_shape: tuple[int, ...]
    start: Index


class Remote(NamedTuple):
    """An array whose blocks are computed elsewhere, and must be measured there."""

    array: Any
    run: Callable[[Sequence[Any], Callable[[View], Any]], list[Blocks]]
    """Applies a function to every block of several such arrays, which may share their work."""


class Blocks(NamedTuple):
    shape: tuple[int, ...]
    results: list[tuple[Index, Any]]
    """Each with the index of its block's first element."""


class Composite(NamedTuple):
    """A tensor that is sparse, masked, sharded, copied from a device or read from a file."""

    dtype: str
    shape: tuple[int, ...]
    device: str
    pieces: Callable[[], Iterable[Piece]]
    """A piece may be overwritten as soon as the next is asked for."""
    negated: bool = False
    """The values are the negatives of those in memory."""
    remote: Remote | None = None


View = Buffer | Composite


def pieces_of(view: View) -> Iterable[Piece]:
    return [Piece(view, in_order(view.shape))] if isinstance(view, Buffer) else view.pieces()


def unravel(position: int, shape: Sequence[int]) -> Index:
    index = []
    for extent in reversed(shape):
        position, last = divmod(position, extent)
        index.append(last)
    return tuple(reversed(index))


def shifted(origin: Index, index: Index) -> Index:
    return tuple(map(int.__add__, origin, index))


def in_order(shape: Sequence[int], start: int = 0) -> Locate:
    """For a piece that holds the elements from ``start`` on, in row-major order."""
    return lambda position: (unravel(start + position, shape), position)


def moved(piece: Piece, move: Callable[[Index], Index]) -> Piece:
    """A piece of a part of a tensor, as a piece of the whole. ``move`` must keep the order."""

    def locate(position: int) -> tuple[Index, int]:
        index, position = piece.locate(position)
        return move(index), position

    return Piece(piece.buffer, locate)


def scattered(
    values: Callable[[], Buffer], place: Callable[[NDArray[np.intp]], Coordinates]
) -> Locate:
    """For a piece in any order. ``place`` gives the coordinates of an array of positions.

    ``values`` gives the piece on the host. Neither is called unless a bad value was found.
    """

    def locate(first: int) -> tuple[Index, int]:
        buffer = values()
        reals = buffer.as_reals().as_array()
        parts = buffer.format.size // buffer.format.real.size
        candidates = []
        for start in range(first, buffer.numel, _BLOCK):
            block = reals.flat[start * parts : (start + _BLOCK) * parts]
            with np.errstate(all="ignore"):
                bad = start + np.flatnonzero(~np.isfinite(block)) // parts
            if bad.size:
                axes = place(bad)
                best = np.lexsort(axes[::-1])[0] if len(axes) else 0
                candidates.append((tuple(int(axis[best]) for axis in axes), int(bad[best])))
        return min(candidates)

    return locate


def sparse(
    values: Buffer,
    shape: Sequence[int],
    on_host: Callable[[], Buffer],
    indices: Callable[[NDArray[np.intp]], Coordinates],
) -> Composite:
    """Stored values, one entry along the first axis. ``indices`` places an array of entries."""

    def place(positions: NDArray[np.intp]) -> Coordinates:
        entries, *within = np.unravel_index(positions, values.shape)
        return [*indices(entries), *within]

    piece = Piece(values, scattered(on_host, place))
    return Composite(values.format.name, tuple(shape), values.device, lambda: [piece])


def unpack(packed: NDArray[np.uint8], bits: int, fmt: Format) -> Buffer:
    """Values narrower than a byte, packed lowest bits first, spread out to one byte each."""
    rows = np.unpackbits(packed, bitorder="little").reshape(-1, bits)
    return Buffer.from_array(np.packbits(rows, axis=1, bitorder="little").ravel().view(fmt.dtype))
