"""Zip archives: torch's, of pickles and their storages; NumPy's .npz; and those of other files."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import IO

from ...base.errors import UnreadableError
from ...tensors.nest import join
from .. import layouts
from ..archive import Archive
from ..bundles import Found, unbundled
from ..pickle import unpickling
from ..stored import Entry
from ..stream import Source
from ..zip_directory import Listed
from . import exported
from .context import Context
from .pickled import Storages, walk_bundled

_FIRST_MEMBER = re.compile(rb"\.(npy|pkl)$|^[^/]+/data/0$")  # The last is of TorchScript.
_PACKAGE_MARKER = ".data/extern_modules"
_TORCH_RECORD = re.compile(
    r"(data|constants|bytecode|code|traced_inputs|callstack_debug_map|mobile_debug_handles)"
    r"(/|\.pkl$)|\.data/|(version|\.format_version|\.storage_alignment)$"
)
# What torch.export wrote before 2.8 is files of torch.save. See exported.py for sample inputs.
_SAMPLE_INPUTS = "serialized_example_inputs.pt"

_Members = dict[str, Listed]


def matches(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def confirms(head: bytes, file: IO[bytes]) -> bool:
    """By the first member's name, which follows a 30-byte header."""
    first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return _FIRST_MEMBER.search(first) is not None


def read(source: Source, context: Context) -> Iterator[Found]:
    archive = Archive(source, context.spool)
    members = {info.filename: info for info in archive.members}
    marked = [name for name in members if name.endswith(_MARKERS)]
    for marker, reader in _TORCH_READERS.items():
        if (folder := _torch_folder(members, marked, marker)) is not None:
            if len(members) < len(archive.members):
                raise UnreadableError("its zip archive has two members of one name")
            return reader(archive, members, folder, context)
    if all(name.endswith(".npy") for name in members):
        return _read_npz(archive, context)
    others = (info for info in archive.members if info.filename != _SAMPLE_INPUTS)
    return context.members(archive.as_members(others))


def _read_npz(archive: Archive, context: Context) -> Iterator[Entry]:
    for info in archive.members:
        own = info.filename.removesuffix(".npy")
        try:
            source = archive.checked(info)
            # zipfile reads 4 KiB of a member to give its header, so a small one is read whole.
            if source.size <= layouts.LEAST_LARGE and context.spool.reserve(source.size):
                source = archive.loaded(info) or source
            for name, content in context.nested(source):
                yield join(own, name), content
        except UnreadableError as error:
            yield own, error.reason


def _torch_folder(members: _Members, marked: list[str], marker: str) -> str | None:
    """torch names the folder after the file, which may since have been renamed or zipped again.

    Anyone may zip a data.pkl, but only torch puts a version beside it.
    """
    found = [name.removesuffix(marker) for name in marked if f"/{name}".endswith(f"/{marker}")]
    found = [at for at in found if f"{at}version" in members or f"{at}.data/version" in members]
    return min(found, key=len, default=None)


def _byte_order(archive: Archive, members: _Members, folder: str) -> str:
    info = members.pop(f"{folder}byteorder", None)
    order = archive.checked(info).head(8) if info else b"little"
    if order not in (b"little", b"big"):
        raise UnreadableError("its byteorder record is corrupt")
    return order.decode()


class _Shelf:
    """The storages in an archive. Each is named by its key with ``around`` on either side, and
    leaves ``members`` once it is used."""

    def __init__(self, archive: Archive, members: _Members, around: tuple[str, str]) -> None:
        self._archive, self._members, self._around = archive, members, around
        self._bundled: _Members = {}
        self._unsorted: list[Listed] = []
        """Bundled too. Few are ever looked for again."""

    def open(self, key: str) -> Source:
        name = key.join(self._around)
        if name not in self._members:
            self._bundled.update((info.filename, info) for info in self._unsorted)
            self._unsorted.clear()
        if (info := self._members.get(name) or self._bundled.get(name)) is None:
            raise UnreadableError("its storage is missing from the archive")
        storage = self._archive.direct(info)
        self._members.pop(name, None)
        return storage

    def place(self, keys: list[str], sizes: list[int]) -> tuple[Source, list[int]] | None:
        names = [key.join(self._around) for key in keys]
        infos = list(filter(None, map(self._members.get, names)))
        if len(infos) < len(names) or len(set(keys)) < len(keys):
            return None
        if (starts := self._archive.starts(infos, sizes)) is None:
            return None
        self._unsorted += map(self._members.pop, names)
        return self._archive.source, starts


def _pickled(source: Source, storages: Storages, context: Context) -> Iterator[Found]:
    return walk_bundled(unpickling.load_saved(source), storages, context.embedded)


def _storages(archive: Archive, members: _Members, around: tuple[str, str], order: str) -> Storages:
    shelf = _Shelf(archive, members, around)
    return Storages(shelf.open, order, shelf.place)


def _read_saved(
    archive: Archive, members: _Members, folder: str, context: Context
) -> Iterator[Found]:
    archive.members.clear()
    order = _byte_order(archive, members, folder)
    for stem in ("data", "constants"):  # TorchScript keeps a traced or frozen tensor in the second.
        if info := members.pop(f"{folder}{stem}.pkl", None):
            storages = _storages(archive, members, (f"{folder}{stem}/", ""), order)
            found = _pickled(archive.checked(info), storages, context)
            yield from (
                found if stem == "data" else ((join(stem, n), each) for n, each in unbundled(found))
            )
    others = []
    for name, info in members.items():
        if name.endswith("/data.pkl"):
            yield name, "it is another checkpoint in the same zip archive; unpack the archive"
        elif not (name.startswith(folder) and _TORCH_RECORD.match(name, len(folder))):
            others.append(info)
    yield from context.members(archive.as_members(others))


def _read_package(
    archive: Archive, members: _Members, folder: str, context: Context
) -> Iterator[Entry]:
    """torch.package: source code, and pickles under any name that share their storages."""
    order = _byte_order(archive, members, folder)
    storages = _storages(archive, members, (f"{folder}.data/", ".storage"), order)
    pickles = [
        name
        for name, info in members.items()
        if not name.endswith((".storage", ".debug_pkl"))
        and unpickling.matches(archive.checked(info).head(2))
    ]
    for path in pickles:
        own = path.removeprefix(folder) if len(pickles) > 1 else ""
        for name, content in unbundled(
            _pickled(archive.checked(members.pop(path)), storages, context)
        ):
            yield join(own, name), content
    yield from context.members(archive.as_members(members.values()))


def _read_exported(
    archive: Archive, members: _Members, folder: str, context: Context
) -> Iterator[Entry]:
    return exported.read(archive, folder, _byte_order(archive, members, folder), context)


_TORCH_READERS: dict[str, Callable[[Archive, _Members, str, Context], Iterator[Found]]] = {
    exported.MARKER: _read_exported,
    _PACKAGE_MARKER: _read_package,
    "data.pkl": _read_saved,
}
_MARKERS = tuple(_TORCH_READERS)
