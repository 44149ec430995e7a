"""Files made of pickles: plain ones, Paddle's, and torch's legacy format."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

from ...base.errors import UnreadableError
from ...tensors.nest import join
from ..bundles import Found, unbundled
from ..pickle import joblib, torch, unpickling
from ..pickle.objects import FROM_BYTES, Embedded, Walk
from ..pickle.records import Record, Reference
from ..pickle.state_dicts import Bundler, Place
from ..pickle.torch import Storage
from ..pickle.unpickling import Pickle
from ..stored import Entry
from ..stream import Source, Window
from .context import Context

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_PADDLE_SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".pdstates", ".pdtensor")

Open = Callable[[str], Source]
"""Gives the bytes of the storage that has a key."""


def confirms(head: bytes, file: IO[bytes]) -> bool:
    """Among thousands of raw chunks, some begin with the two bytes that a pickle does."""
    file.seek(-1, os.SEEK_END)
    return file.read(1) == b"." or _LEGACY_MAGIC.to_bytes(10, "little") in head[:32]


def is_named_for_paddle(context: Context) -> bool:
    return context.path is not None and context.path.suffix.lower() in _PADDLE_SUFFIXES


def read(source: Source, context: Context) -> Iterator[Entry]:
    """``pickle.dump`` and ``torch.save`` on an open file append, so more may follow the first."""
    paddle = is_named_for_paddle(context)
    offset = number = 0
    while offset < source.size:
        if not unpickling.matches(source.read(offset, min(2, source.size - offset))):
            raise UnreadableError(f"it has {source.size - offset:,} bytes after its pickle")
        pickle, storages = _next(source, offset)
        own = str(number) if number or pickle.end < source.size else ""
        plain = not (paddle or pickle.references)
        found = walk(pickle.value, storages, context.embedded, paddle=paddle, plain=plain)
        yield from ((join(own, name), content) for name, content in found)
        offset, number = pickle.end, number + 1


def walk(
    value: Any, storages: Storages, embedded: Embedded, *, paddle: bool = False, plain: bool = False
) -> Iterator[Entry]:
    return unbundled(walk_bundled(value, storages, embedded, paddle=paddle, plain=plain))


def walk_bundled(
    value: Any, storages: Storages, embedded: Embedded, *, paddle: bool = False, plain: bool = False
) -> Iterator[Found]:
    return Walk(storages.find, storages.bundler, embedded, paddle=paddle, plain=plain).entries(
        value
    )


def _missing(key: str) -> Source:
    raise UnreadableError("its storage is missing from the file")


class Storages:
    def __init__(
        self, open_storage: Open = _missing, order: str = "little", place: Place | None = None
    ) -> None:
        self._open, self._swapped = open_storage, order != sys.byteorder
        self.bundler = Bundler(place, self._swapped)
        self._sources: dict[str, Source] = {}

    def find(self, value: Any) -> Storage:
        if type(value) is Reference:
            return self._referred(value)
        match value:
            # A tensor under pickle.dump carries its storage as a legacy file.
            case Record(args=(data,)) if value.maker == FROM_BYTES:
                if source := unpickling.as_bytes(data):
                    pickle, storages = _next(source, 0)
                    if type(pickle.value) is Reference:
                        return storages.find(pickle.value)
        raise unpickling.malformed()

    def _referred(self, reference: Reference) -> Storage:
        key, kind = torch.describe(reference)
        if (source := self._sources.get(key)) is None:
            source = self._sources[key] = self._open(key)
        fmt = torch.storage_format(kind)
        match reference.id[5:]:
            case ((_, *view),):  # Before torch 0.4, a storage could be a part of another.
                start, count = (*unpickling.sizes(view), 0, 0)[:2]
                source = Window(source, start * fmt.size, count * fmt.size)
        return Storage(kind, fmt, source, self._swapped)


def _next(source: Source, offset: int) -> tuple[Pickle, Storages]:
    """A plain pickle; or a legacy file: five pickles, then each storage after its length."""
    pickle = unpickling.load(source, offset, joblib.array_after)
    if type(pickle.value) is not int or pickle.value != _LEGACY_MAGIC:
        return pickle, Storages()
    for _ in ("version", "system", "content"):
        pickle = unpickling.load(source, pickle.end)
    keys, offset, _ = unpickling.load(source, pickle.end)
    kinds: dict[str, str] = {}
    for reference in pickle.references:
        match reference.id:
            case ("storage", *_):
                kinds.setdefault(*torch.describe(reference))
    if type(keys) is not list or not all(type(key) is str and key in kinds for key in keys):
        raise UnreadableError("its list of storages is corrupt")
    windows = {}
    for key in keys:
        count = int.from_bytes(source.read(offset, 8), "little")
        size = count * torch.storage_format(kinds[key]).size
        windows[key], offset = Window(source, offset + 8, size), offset + 8 + size
    return pickle._replace(end=offset), Storages(lambda key: windows.get(key) or _missing(key))
