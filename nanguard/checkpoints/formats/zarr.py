"""Zarr 2 and 3, through TensorStore: a folder of arrays, each of them metadata and chunks."""

from __future__ import annotations

import collections
import functools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...tensors.nest import join
from .. import beside, chunked, limits
from ..chunked import Chunked, failing_as
from ..layouts import Box
from ..stored import Entry
from ..stream import Progress, Source
from . import zarr_chunks
from .context import Context
from .extras import require

MARKERS = (".zarray", "zarr.json", ".zgroup")
_DRIVERS = {".zarray": "zarr", "zarr.json": "zarr3"}
_CHUNK = re.compile(r"c|(c[./])?\d{1,19}([./]\d{1,19})*")
_TEXT = re.compile(r"[<>|][SUMm].*|string|fixed_length_utf32|null_terminated_bytes|numpy\..*")
_INDEX_CACHE = 16 << 20
_CORRUPT = "its Zarr metadata is corrupt, or of a kind that TensorStore does not read"


def read(source: Source, context: Context) -> Iterator[Entry]:
    assert context.path is not None
    store = Store(context.path, "zarr", source.progress)
    if not store.arrays:
        _metadata(source.head(min(source.size, limits.LARGEST_HEADER)))
    return store.entries(is_complete=False)


def companions(marker: Path) -> list[Path]:
    """Any other file in the folder is no part of the store, and is judged by itself."""
    keys = keys_under(marker.parent)
    own = [key for key in keys if key.rpartition("/")[2] in MARKERS]
    own += [f"{prefix}{chunk}" for prefix, chunks in _chunks(keys).items() for chunk in chunks]
    return [marker.parent / key for key in own]


def keys_under(folder: Path) -> list[str]:
    """A link to a folder is a key itself, and is not followed."""
    keys = []
    for parent, folders, files in os.walk(folder):
        prefix = "".join(f"{part}/" for part in Path(parent).relative_to(folder).parts)
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        keys += [prefix + name for name in files + links]
    return keys


def _chunks(keys: Iterable[str]) -> dict[str, list[str]]:
    """By the folder of metadata that they are in, with its slash."""
    parts = [key.split("/") for key in keys]
    found: dict[str, list[str]] = {_prefix(p[:-1]): [] for p in parts if p[-1] in _DRIVERS}
    for key in parts:
        for depth in reversed(range(len(key))):
            if (prefix := _prefix(key[:depth])) in found:
                if _CHUNK.fullmatch(chunk := "/".join(key[depth:])):
                    found[prefix].append(chunk)
                break
    return found


def _prefix(parts: list[str]) -> str:
    return "".join(f"{part}/" for part in parts)


class Store:
    """The arrays in a marker's folder, or in the OCDBT database that the folder holds."""

    def __init__(
        self, marker: Path, extra: str, progress: Progress | None, *, ocdbt: bool = False
    ) -> None:
        self._tensorstore, self._progress = require("tensorstore", extra), progress
        keys = keys_under(marker.parent)
        self._irregular = dict(_irregular(marker, keys))
        # Only we name a driver, so nothing in a file can lead TensorStore to a network.
        spec: Any = {"driver": "file", "path": f"{os.path.realpath(marker.parent)}/"}
        if ocdbt and self._irregular:
            raise UnreadableError(next(iter(self._irregular.values())))
        with failing_as("its OCDBT database is corrupt or incomplete"):
            # The database's index is cached. The arrays' chunks, with their own context, are not.
            cached = self._tensorstore.Context({"cache_pool": {"total_bytes_limit": _INDEX_CACHE}})
            self._context = self._tensorstore.Context()
            spec = {"driver": "ocdbt", "base": spec} if ocdbt else spec
            self._kvstore = self._tensorstore.KvStore.open(spec, context=cached).result()
            if ocdbt:
                keys = [key.decode(errors="replace") for key in self._kvstore.list().result()]
        self._chunks = _chunks(keys)
        self.arrays = sorted(key for key in keys if key.rpartition("/")[2] in _DRIVERS)
        """The keys of their metadata, and in Zarr 3 of the groups' too."""

    def entries(self, *, is_complete: bool) -> Iterator[Entry]:
        """An absent chunk stands for the fill value, unless the writer is known to omit none."""
        refused = collections.defaultdict(list)
        for key, problem in self._irregular.items():
            prefixes = (_prefix(key.split("/")[:n]) for n in range(key.count("/"), -1, -1))
            refused[next((p for p in prefixes if p in self._chunks), "")].append(problem)
        if "" not in self._chunks and "" in refused:
            yield "", refused[""][0]
        for key in self.arrays:
            name, _, file = key.rpartition("/")
            try:
                if problems := refused.get(prefix := key.removesuffix(file)):
                    raise UnreadableError(problems[0])
                with failing_as(_CORRUPT):
                    found = list(self._array(prefix, file, is_complete))
            except UnreadableError as error:
                found = [("", error.reason)]
            yield from ((join(name, field), content) for field, content in found)

    def _array(self, prefix: str, file: str, is_complete: bool) -> Iterator[Entry]:
        metadata = _metadata(self._kvstore.read(prefix + file).result().value)
        if metadata.get("node_type") == "group":
            if self._chunks[prefix]:
                yield "", "it has chunks of an array whose Zarr metadata is missing"
            return
        for field in _fields(metadata):
            spec = {"driver": _DRIVERS[file]} | ({"field": field} if field else {})
            array = self._tensorstore.open(
                spec, kvstore=self._kvstore / prefix, context=self._context, read=True, open=True
            ).result()
            fmt, layout = chunked.number_format(array.dtype.numpy_dtype), array.chunk_layout
            shape, axes = tuple(array.shape), len(metadata["shape"])
            # A scalar's chunk has no shape.
            grid = chunked.counts(shape, layout.write_chunk.shape or ())[:axes]
            total = math.prod(grid)
            absent = _absent(self._chunks[prefix], grid, metadata)
            load, chunk = functools.partial(_load, array), layout.read_chunk.shape or ()
            opener = zarr_chunks.opener(self._kvstore / prefix, metadata)
            tensor = Chunked(
                fmt,
                shape,
                load,
                self._progress,
                chunk=chunk,
                absent=absent,
                concurrent=True,
                opener=opener,
            )
            yield field, tensor
            if absent and is_complete:
                what = f"{absent:,} of its {total:,} chunks are"
                what = what if total > 1 else "its only chunk is"
                yield join(field, chunked.ABSENT), f"{what} missing, and Orbax wrote them all"


def _irregular(marker: Path, keys: list[str]) -> Iterator[tuple[str, str]]:
    """TensorStore would follow any link, and wait for ever at a pipe."""
    for key in keys:
        path = marker.parent / key
        try:
            if os.path.islink(path):
                beside.require_within(marker, path)
            if not os.path.isfile(path):
                raise UnreadableError(f"{key} is not a regular file")
        except UnreadableError as error:
            yield key, error.reason


def _metadata(text: bytes) -> dict[str, Any]:
    if len(text) >= limits.LARGEST_HEADER:
        raise UnreadableError(f"its metadata is over the limit of {limits.LARGEST_HEADER:,} bytes")
    with failing_as("its Zarr metadata is truncated or corrupt"):
        return dict(json.loads(text))


def _fields(metadata: dict[str, Any]) -> list[str]:
    """The names of those that are not text. An array of numbers has one, which is empty."""
    dtype = metadata.get("dtype") or metadata["data_type"]
    if isinstance(dtype, list):
        return [name for name, kind, *_ in dtype if not _TEXT.fullmatch(str(kind))]
    if dtype == "|O" and [each["id"] for each in metadata["filters"]] == ["vlen-utf8"]:
        return []
    return [] if _TEXT.fullmatch(dtype["name"] if isinstance(dtype, dict) else dtype) else [""]


def _absent(chunks: list[str], grid: list[int], metadata: dict[str, Any]) -> int:
    """An array that was made smaller may have chunks left beyond its end."""
    count, stray = math.prod(grid), None
    for chunk in chunks:
        index = tuple(int(n) for n in re.findall(r"\d+", chunk)) if grid else ()
        if len(index) != len(grid) or chunk != zarr_chunks.key_of(metadata, index):
            stray = chunk
        else:
            count -= all(map(int.__lt__, index, grid))
    if count and stray:  # Early versions of Zarr 2 did not record that chunks are in folders.
        raise UnreadableError(f"its chunk {stray} is not named as its Zarr metadata says")
    return count


def _load(array: Any, box: Box) -> NDArray[Any]:
    with failing_as("a chunk of it is truncated, corrupt or in a missing file"):
        values: NDArray[Any] = array[box.slices()].read().result()
        return values
