"""Knows a file's format by its content, and hands it to the reader for that."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import UnreadableError
from ..nest import join
from . import distributed, gguf, limits, npy, pickles, safetensors, unpickling
from .archive import Archive
from .stored import Entry
from .stream import Source

if TYPE_CHECKING:
    from .discovery import WeightFile

HEAD = 512
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_GGUF = b"GGUF"
_NOT_READ = "which nanguard does not read; load it, and pass the result to nanguard.scan"
_OTHER_FORMATS = {b"\x89HDF\r\n": "an HDF5 file"}
_IMPOSTORS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself; run git lfs pull",
    b"<!doctype html": "it is an HTML page, not weights; the download probably failed",
    b"<html": "it is an HTML page, not weights; the download probably failed",
    b"\x1f\x8b": "it is compressed with gzip; unpack it first",
}
_PADDLE_SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".pdstates", ".pdtensor")


def looks_like_weights(head: bytes) -> bool:
    """For a file whose name says nothing."""
    if head.startswith(_ZIP):  # The first member's name follows a 30-byte header.
        return head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith((b".npy", b".pkl"))
    return _is_known(head) or head.startswith((*_OTHER_FORMATS,))


def is_distributed_index(head: bytes) -> bool:
    return unpickling.matches(head) and b"torch.distributed.checkpoint.metadata" in head[:64]


def _is_known(head: bytes) -> bool:
    readers = npy, safetensors, unpickling
    return head.startswith((*_ZIP, _GGUF)) or any(reader.matches(head) for reader in readers)


def read(file: WeightFile, source: Source) -> list[Entry]:
    """Every tensor in a file, none of them read yet. Problems are entries too."""
    entries: list[Entry] = []
    size, cost, seen = max(file.size, source.size), 0, set()
    try:
        if is_distributed_index(source.head(HEAD)):
            found = distributed.read(source, file.path, functools.partial(_entries, depth=1))
        else:
            found = _entries(source, 0, paddle=file.path.suffix.lower() in _PADDLE_SUFFIXES)
        for name, content in found:
            if len(entries) >= limits.MOST_TENSORS:
                raise UnreadableError(f"it is over the limit of {limits.MOST_TENSORS:,} tensors")
            if not isinstance(content, str) and id(content) not in seen:
                try:
                    limits.require_modest(cost + content.cost, size, "the file's tensors expand")
                except UnreadableError as error:
                    content = error.reason
                else:
                    cost += content.cost
                    seen.add(id(content))
            entries.append((name, content))
    except UnreadableError as error:
        return [*entries, ("", error.reason)]
    missing = sorted(file.expected.difference(name for name, _ in entries))
    return entries + [(n, "the index lists it in this file, but it is not there") for n in missing]


def _entries(source: Source, depth: int, *, paddle: bool = False) -> Iterator[Entry]:
    if depth > limits.DEEPEST_FILE:
        raise UnreadableError(f"files are nested in it beyond the limit of {limits.DEEPEST_FILE}")
    head, embedded = source.head(HEAD), functools.partial(_embedded, depth=depth + 1)
    if npy.matches(head):
        return npy.read(source, functools.partial(_unpickle, depth=depth + 1))
    if head.startswith(_GGUF):
        return gguf.read(source)
    if safetensors.matches(head):  # Before pickles: a header's length may begin as one does.
        return safetensors.read(source)
    if unpickling.matches(head):
        return pickles.read(source, embedded, paddle=paddle)
    if not head.startswith(_ZIP):
        raise UnreadableError(_what_it_is(head))
    archive = Archive(source)
    if (folder := pickles.torch_folder(archive)) is not None:
        return pickles.read_torch(archive, folder, embedded)
    if archive.members and not any(info.filename.endswith(".npy") for info in archive.members):
        raise UnreadableError(f"it is a zip archive from neither torch.save nor NumPy, {_NOT_READ}")
    return _members(archive, depth + 1)


def _members(archive: Archive, depth: int) -> Iterator[Entry]:
    for info in archive.members:
        own = info.filename.removesuffix(".npy")
        try:
            for name, content in _entries(archive.checked(info), depth):
                yield join(own, name), content
        except UnreadableError as error:
            yield own, error.reason


def _embedded(source: Source, depth: int) -> Iterator[Entry] | None:
    head = source.head(HEAD)
    # Two bytes say little, and a digest may begin with them.
    if unpickling.matches(head) and source.size <= 64 and not head.endswith(b"."):
        return None
    return _entries(source, depth) if _is_known(head) else None


def _unpickle(source: Source, offset: int, depth: int) -> tuple[Iterator[Entry], int]:
    value, end, _ = unpickling.load(source, offset)
    return pickles.walk(value, pickles.Storages(), functools.partial(_embedded, depth=depth)), end


def _what_it_is(head: bytes) -> str:
    if not head:
        return "it is empty"
    for start, text in _IMPOSTORS.items():
        if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith(start):
            return text
    for start, kind in _OTHER_FORMATS.items():
        if head.startswith(start):
            return f"it is {kind}, {_NOT_READ}"
    if len(head) <= 8:
        return f"it is truncated: it has only {len(head)} bytes"
    if not any(head):
        return "it begins with nothing but zeros, as a save or a copy that never finished does"
    return "it is not in a format that nanguard reads (safetensors, torch, Paddle, GGUF, NumPy)"
