"""Knows a file's format by its content, and hands it to the reader for that."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from ...base.errors import UnreadableError
from ...tensors.nest import join
from .. import foreign, limits, quantized
from ..archive import Archive
from ..pickle import unpickling
from ..stored import Entry
from ..stream import Source
from . import distributed, gguf, npy, pickled, safetensors

if TYPE_CHECKING:
    from ..discovery import WeightFile

HEAD = 512
ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_GGUF = b"GGUF"
_FIRST_MEMBER = re.compile(rb"\.(npy|pkl)$|^[^/]+/data/0$")  # The last is of TorchScript.
_PADDLE_SUFFIXES = (".pdparams", ".pdopt", ".pdema", ".pdstates", ".pdtensor")


def looks_like_weights(file: IO[bytes]) -> bool:
    """For a file whose name says nothing."""
    head = file.read(HEAD)
    # Among thousands of raw chunks, some begin with the two bytes that a pickle does.
    if unpickling.matches(head) and not safetensors.matches(head):
        file.seek(-1, os.SEEK_END)
        return file.read(1) == b"." or pickled.is_legacy_torch(head)
    if head.startswith(ZIP):  # The first member's name follows a 30-byte header.
        first = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return _FIRST_MEMBER.search(first) is not None
    return _is_known(head)


def is_distributed_index(head: bytes) -> bool:
    return unpickling.matches(head) and b"torch.distributed.checkpoint.metadata" in head[:64]


def _is_known(head: bytes) -> bool:
    readers = npy, safetensors, unpickling
    return head.startswith((*ZIP, _GGUF)) or any(reader.matches(head) for reader in readers)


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
    entries = list(quantized.with_bitsandbytes_undone(entries))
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
        return pickled.read(source, embedded, paddle=paddle)
    if not head.startswith(ZIP):
        raise UnreadableError(foreign.why_unread(head))
    archive = Archive(source)
    if (folder := pickled.torch_folder(archive)) is not None:
        return pickled.read_torch(archive, folder, embedded)
    if archive.members and not any(info.filename.endswith(".npy") for info in archive.members):
        raise UnreadableError(
            f"it is a zip archive from neither torch.save nor NumPy, {foreign.NOT_READ}"
        )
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
    if foreign.is_flax(head) and not _is_known(head):
        raise UnreadableError(f"it is the bytes of Flax's msgpack, {foreign.NOT_READ}")
    # Two bytes say little, and a digest may begin with them.
    if unpickling.matches(head) and source.size <= 64 and not head.endswith(b"."):
        return None
    return _entries(source, depth) if _is_known(head) else None


def _unpickle(source: Source, offset: int, depth: int) -> tuple[Iterator[Entry], int]:
    value, end, _ = unpickling.load(source, offset)
    return pickled.walk(value, pickled.Storages(), functools.partial(_embedded, depth=depth)), end
