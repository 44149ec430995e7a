"""Zip archives: torch's, of a pickle and its storages, and NumPy's .npz, of .npy files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import IO

from ...base.errors import UnreadableError
from ...tensors.nest import join
from .. import foreign
from ..archive import Archive
from ..pickle import unpickling
from ..stored import Entry
from ..stream import Source
from .context import Context
from .pickled import Open, Storages, walk

_FIRST_MEMBER = re.compile(rb"\.(npy|pkl)$|^[^/]+/data/0$")  # The last is of TorchScript.


def matches(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def confirms(head: bytes, file: IO[bytes]) -> bool:
    """By the first member's name, which follows a 30-byte header."""
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return _FIRST_MEMBER.search(first) is not None


def read(source: Source, context: Context) -> Iterator[Entry]:
    archive = Archive(source)
    if (folder := _torch_folder(archive)) is not None:
        return _read_torch(archive, folder, context)
    if archive.members and not any(info.filename.endswith(".npy") for info in archive.members):
        raise UnreadableError(
            f"it is a zip archive from neither torch.save nor NumPy, {foreign.NOT_READ}"
        )
    return _read_npz(archive, context)


def _read_npz(archive: Archive, context: Context) -> Iterator[Entry]:
    for info in archive.members:
        own = info.filename.removesuffix(".npy")
        try:
            for name, content in context.nested(archive.checked(info)):
                yield join(own, name), content
        except UnreadableError as error:
            yield own, error.reason


def _torch_folder(archive: Archive) -> str | None:
    """torch names the folder after the file, which may since have been renamed or zipped again."""
    found = [info.filename for info in archive.members if f"/{info.filename}".endswith("/data.pkl")]
    return min(found, key=len).removesuffix("data.pkl") if found else None


def _read_torch(archive: Archive, folder: str, context: Context) -> Iterator[Entry]:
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
            for name, content in walk(pickle.value, storages, context.embedded):
                yield join("" if stem == "data" else stem, name), content
    for name in members:
        if name.endswith("/data.pkl") and name != f"{folder}data.pkl":
            yield name, "it is another checkpoint in the same zip archive; unpack the archive"
