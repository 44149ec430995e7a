"""Bundles the tensors of a state dict, which are most of what torch.save is given."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterator
from typing import Any

from ...base.errors import UnreadableError
from ..bundles import MOST_IN_A_BUNDLE, Bundle
from ..layouts import Layout
from ..stored import Strided
from ..stream import Source
from .records import Record
from .torch import DENSE, Storage, Tensors, describe, storage_format

Place = Callable[[list[str], list[int]], tuple[Source, list[int]] | None]
"""Where the storages with these keys begin, if each is sound and has at least so many bytes."""

_LEAST_BUNDLED = 16
_ENDLESS = Source(2**63, None, False)


class Bundler:
    def __init__(self, place: Place | None, swapped: bool) -> None:
        self._place, self._swapped = place, swapped

    def pairs(
        self, record: Record, special: Container[str]
    ) -> Iterator[tuple[int, tuple[Any, Any]]]:
        """A dict's, numbered. A bundle stands for many tensors whose keys are not ``special``."""
        if self._place is None or len(record.flat_pairs or ()) < 2 * _LEAST_BUNDLED:
            return enumerate(record.pairs())
        return self._bundled(record.flat_pairs or [], special, self._place)

    def _bundled(
        self, flat: list[Any], special: Container[str], place: Place
    ) -> Iterator[tuple[int, tuple[Any, Any]]]:
        for first in range(0, len(flat) // 2, MOST_IN_A_BUNDLE):
            some = flat[2 * first : 2 * (first + MOST_IN_A_BUNDLE)]
            keys, values = some[::2], some[1::2]
            may_join = [
                type(value) is Record
                and value.phrase is not None
                and type(key) is str
                and key not in special
                for key, value in zip(keys, values, strict=True)
            ]
            end = 0
            for may, alike in itertools.groupby(may_join):
                start, end = end, end + len(list(alike))
                own = keys[start:end], values[start:end]
                if may and end - start >= _LEAST_BUNDLED and (bundle := self._bundle(*own, place)):
                    yield first + start, ("", bundle)
                else:
                    yield from enumerate(zip(*own, strict=True), first + start)

    def _bundle(self, names: list[str], records: list[Record], place: Place) -> Bundle | None:
        """If each is a plain tensor at the start of its storage. Otherwise nothing is done."""
        phrases = [record.phrase for record in records]
        alike = dict(zip(phrases, records, strict=True))
        known = {phrase: _layout(record, self._swapped) for phrase, record in alike.items()}
        if len(layouts := list(filter(None, map(known.get, phrases)))) < len(records):
            return None
        found = place([record.key for record in records], [layout.span for layout in layouts])
        return None if found is None else Bundle(found[0], names, found[1], layouts)


def _layout(record: Record, swapped: bool) -> Layout | None:
    if record.phrase is None or record.phrase.offset or record.maker not in DENSE:
        return None
    try:
        kind = describe(record.args[0])[1]
        storage = Storage(kind, storage_format(kind), _ENDLESS, swapped)
        tensor = Tensors(lambda _: storage).dense(record)
    except UnreadableError:
        return None
    return tensor.layout if isinstance(tensor, Strided) else None
