"""Knows a file's format by its content, and hands it to the reader for that."""

from __future__ import annotations

import os
import pickletools
import zipfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..errors import UnreadableError
from . import npy, safetensors
from .stream import Entry, Progress, Stream, reason

if TYPE_CHECKING:
    from .discovery import WeightFile

HEAD = 512
_READERS = (npy, safetensors)
_ZIP = (b"PK\x03\x04", b"PK\x05\x06")
_NOT_YET = "which nanguard cannot read yet; load it, and pass the result to nanguard.scan"
_OTHER_FORMATS = {
    b"GGUF": "a GGUF file",
    b"\x89HDF\r\n": "an HDF5 file",
    **{b"\x80" + bytes([protocol]): "a pickle" for protocol in (2, 3, 4, 5)},
}
_IMPOSTORS = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself; run git lfs pull",
    b"<!doctype html": "it is an HTML page, not weights; the download probably failed",
    b"<html": "it is an HTML page, not weights; the download probably failed",
}
_LARGEST_SETTINGS_PICKLE = 1 << 20


def looks_like_weights(head: bytes) -> bool:
    """For a file whose name says nothing."""
    if head.startswith(_ZIP):  # The first member's name follows a 30-byte header.
        return head[30 : 30 + int.from_bytes(head[26:28], "little")].endswith((b".npy", b".pkl"))
    return any(reader.matches(head) for reader in _READERS) or head.startswith((*_OTHER_FORMATS,))


def read(file: WeightFile, progress: Progress | None = None) -> Iterator[Entry]:
    """Each tensor must be used before the next is asked for. Problems are entries too."""
    missing = set(file.expected)
    try:
        with open(file.path, "rb", buffering=0) as handle:
            for name, content in _entries(
                Stream(handle, os.fstat(handle.fileno()).st_size, progress)
            ):
                missing.discard(name)
                yield name, content
    except UnreadableError as error:
        yield "", error.reason
    except OSError as error:
        yield "", f"it could not be read: {reason(error)}"
    else:
        for name in sorted(missing):
            yield name, "the index lists it in this file, but it is not there"


def _entries(stream: Stream) -> Iterator[Entry]:
    head = stream.head(HEAD)
    for reader in _READERS:
        if reader.matches(head):
            yield from reader.read(stream)
            return
    if not head.startswith(_ZIP):
        raise UnreadableError(_what_it_is(head))
    try:
        archive = zipfile.ZipFile(stream.file)
    except Exception as error:
        raise UnreadableError("it is a zip archive that is truncated or corrupt") from error
    with archive:
        names = archive.namelist()
        if any(name.endswith(".npy") for name in names) or not names:
            yield from npy.read_archive(stream, archive)
        elif not any(name.endswith("/data.pkl") for name in names):
            raise UnreadableError(f"it is a zip archive with no .npy files in it, {_NOT_YET}")
        elif not _holds_only_settings(archive):
            raise UnreadableError(f"it is a torch checkpoint, {_NOT_YET}")


def _what_it_is(head: bytes) -> str:
    if not head:
        return "it is empty"
    for start, text in _IMPOSTORS.items():
        if head.lstrip().lower().startswith(start):
            return text
    for start, kind in _OTHER_FORMATS.items():
        if head.startswith(start):
            return f"it is {kind}, {_NOT_YET}"
    if len(head) <= 8:
        return f"it is truncated: it has only {len(head)} bytes"
    return "it is not in a format that nanguard reads (safetensors, .npy or .npz)"


def _holds_only_settings(archive: zipfile.ZipFile) -> bool:
    """Whether a torch file names no type of floats, as training_args.bin and rng_state.pth do."""
    pickles = [info for info in archive.infolist() if info.filename.endswith(".pkl")]
    if len(pickles) != 1 or pickles[0].file_size > _LARGEST_SETTINGS_PICKLE:
        return False
    try:
        words = [str(arg) for _, arg, _ in pickletools.genops(archive.read(pickles[0]))]
    except Exception:
        return False
    harmless = tuple(f"{kind}Storage" for kind in ("Byte", "Char", "Short", "Int", "Long", "Bool"))
    return not any(
        (word.endswith("Storage") and not word.endswith(harmless))
        or word in ("f2", "f4", "f8", "f16", "c8", "c16", "c32")
        or "ml_dtypes" in word
        or "_rebuild_qtensor" in word
        for word in words
    )
