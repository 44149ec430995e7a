"""Files made of pickles: plain ones, Paddle's, and torch's zip and legacy formats."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from ...base.errors import UnreadableError
from ...tensors.nest import join
from ..pickle import torch, unpickling
from ..pickle.objects import FROM_BYTES, Embedded, Walk
from ..pickle.torch import Storage
from ..pickle.unpickling import Pickle, Record, Reference
from ..stored import Entry
from ..stream import Source, Window

if TYPE_CHECKING:
    from ..archive import Archive

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C

Open = Callable[[str], Source]
"""Gives the bytes of the storage that has a key."""


def read(source: Source, embedded: Embedded, *, paddle: bool = False) -> Iterator[Entry]:
    """``pickle.dump`` and ``torch.save`` on an open file append, so more may follow the first."""
    offset = number = 0
    while offset < source.size:
        if not unpickling.matches(source.read(offset, min(2, source.size - offset))):
            raise UnreadableError(f"it has {source.size - offset:,} bytes after its pickle")
        pickle, storages = _next(source, offset)
        own = str(number) if number or pickle.end < source.size else ""
        plain = not (paddle or pickle.references)
        for name, content in walk(pickle.value, storages, embedded, paddle=paddle, plain=plain):
            yield join(own, name), content
        offset, number = pickle.end, number + 1


def walk(
    value: Any, storages: Storages, embedded: Embedded, *, paddle: bool = False, plain: bool = False
) -> Iterator[Entry]:
    return Walk(storages.find, embedded, paddle=paddle, plain=plain).entries(value)


def is_legacy_torch(head: bytes) -> bool:
    return _LEGACY_MAGIC.to_bytes(10, "little") in head[:32]


def torch_folder(archive: Archive) -> str | None:
    """torch names the folder after the file, which may since have been renamed or zipped again."""
    found = [info.filename for info in archive.members if f"/{info.filename}".endswith("/data.pkl")]
    return min(found, key=len).removesuffix("data.pkl") if found else None


def read_torch(archive: Archive, folder: str, embedded: Embedded) -> Iterator[Entry]:
    members = {info.filename: info for info in archive.members}
    if len(members) < len(archive.members):
        raise UnreadableError("its zip archive has two members of one name")
    archive.members.clear()
    order = b"little"
    if info := members.get(f"{folder}byteorder"):
        order = archive.checked(info).head(8)
    if order not in (b"little", b"big"):
        raise UnreadableError("its byteorder record is corrupt")

    def records(stem: str) -> Open:
        def open_storage(key: str) -> Source:
            if (name := f"{folder}{stem}/{key}") not in members:
                raise UnreadableError("its storage is missing from the archive")
            storage = archive.direct(members[name])
            del members[name]
            return storage

        return open_storage

    for stem in ("data", "constants"):  # TorchScript keeps a traced or frozen tensor in the second.
        if info := members.get(f"{folder}{stem}.pkl"):
            source = archive.checked(info)
            pickle = unpickling.load(source)
            if pickle.end < source.size:
                raise UnreadableError("its pickle is corrupt")
            storages = Storages(records(stem), order.decode())
            for name, content in walk(pickle.value, storages, embedded):
                yield join("" if stem == "data" else stem, name), content
    for name in members:
        if name.endswith("/data.pkl") and name != f"{folder}data.pkl":
            yield name, "it is another checkpoint in the same zip archive; unpack the archive"


def _missing(key: str) -> Source:
    raise UnreadableError("its storage is missing from the file")


class Storages:
    def __init__(self, open_storage: Open = _missing, order: str = "little") -> None:
        self._open, self._swapped = open_storage, order != sys.byteorder
        self._sources: dict[str, Source] = {}

    def find(self, value: Any) -> Storage:
        match value:
            case Reference():
                return self._referred(value)
            # A tensor under pickle.dump carries its storage as a legacy file.
            case Record(args=(data,)) if value.maker == FROM_BYTES:
                if source := unpickling.as_bytes(data):
                    pickle, storages = _next(source, 0)
                    if type(pickle.value) is Reference:
                        return storages.find(pickle.value)
        raise unpickling.malformed()

    def _referred(self, reference: Reference) -> Storage:
        key, kind = torch.describe(reference)
        if key not in self._sources:
            self._sources[key] = self._open(key)
        fmt, source = torch.storage_format(kind), self._sources[key]
        match reference.id[5:]:
            case ((_, *view),):  # Before torch 0.4, a storage could be a part of another.
                start, count = (*unpickling.sizes(view), 0, 0)[:2]
                source = Window(source, start * fmt.size, count * fmt.size)
        return Storage(kind, fmt, source, self._swapped)


def _next(source: Source, offset: int) -> tuple[Pickle, Storages]:
    """A plain pickle; or a legacy file: five pickles, then each storage after its length."""
    pickle = unpickling.load(source, offset)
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
