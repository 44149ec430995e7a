"""Tensors in columns, so that a file of very many needs no object for each."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from .layouts import Layout
from .stored import Entry, Strided
from .stream import Source

MOST_IN_A_BUNDLE = 256


class Bundle(NamedTuple):
    """A reader may give it in place of the entries of strided tensors that have nothing amiss."""

    source: Source
    names: Sequence[str]
    offsets: Sequence[int]
    layouts: Sequence[Layout]

    def entries(self) -> Iterator[Entry]:
        for name, offset, layout in zip(self.names, self.offsets, self.layouts, strict=True):
            yield name, Strided.laid_out(self.source, offset, layout)


Found = Entry | Bundle


def unbundled(found: Iterable[Found]) -> Iterator[Entry]:
    for each in found:
        if isinstance(each, Bundle):
            yield from each.entries()
        else:
            yield each
