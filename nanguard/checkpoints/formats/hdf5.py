"""HDF5, and so Keras's weights, NetCDF-4 and MATLAB 7.3, through h5py."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS, holds_text
from ...tensors.nest import join
from .. import arrays, chunked, limits
from ..chunked import Chunked, failing_as
from ..layouts import Box
from ..stored import Entry, boxes
from ..stream import AsFile, Source
from . import hdf5_chunks
from .context import Context
from .extras import require

_MAGIC = (b"\x89HDF\r\n\x1a\n", b"MATLAB 7.3 MAT-file")
# Deflate, shuffle, Fletcher-32, szip, N-bit, scale-offset and h5py's own LZF.
_BUILT_IN_FILTERS = frozenset({1, 2, 3, 4, 5, 6, 32000})
_NETCDF_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
_NOT_FOLLOWED = "which nanguard does not follow"
_CHUNK_CACHE = 16 << 20


def matches(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def read(source: Source, context: Context) -> Iterator[Entry]:
    h5py = require("h5py", "hdf5")
    links: list[tuple[bytes, int, int]] = []

    def note(name: bytes, link: Any) -> bool | None:
        links.append((name, link.type, link.u))
        return len(links) > limits.MOST_TENSORS or None

    with failing_as("it is an HDF5 file that is truncated, unfinished or corrupt"):
        file = _File(h5py, source)
        file.root.links.visit(note, info=True)
    if len(links) > limits.MOST_TENSORS:
        raise UnreadableError(f"it is over the limit of {limits.MOST_TENSORS:,} tensors")
    seen: dict[int, list[Entry]] = {}
    for path, kind, address in links:
        name = path.decode(errors="backslashreplace")
        if kind == h5py.h5l.TYPE_HARD:
            if address not in seen:
                seen[address] = file.tensors(path)
            yield from ((join(name, field), content) for field, content in seen[address])
        elif kind != h5py.h5l.TYPE_SOFT:  # What a soft link leads to is read under its own name.
            yield name, f"it is an external link to another file, {_NOT_FOLLOWED}"


class _Reader(AsFile):
    """With no copies, since each chunk comes through it."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._bytes = source

    def readinto(self, memory: Any) -> int:
        start, view = self.tell(), memoryview(memory).cast("B")
        self._bytes.require(start + len(view))
        self._bytes.fill(start, view)
        self.seek(start + len(view))
        return len(view)


class _File:
    """HDF5 is given bytes and no path, so it takes no lock and can open no other file."""

    def __init__(self, h5py: Any, source: Source) -> None:
        self._h5py, self._source = h5py, source
        file = h5py.File(_Reader(source), "r", rdcc_nbytes=_CHUNK_CACHE)
        weakref.finalize(self, file.close)
        self.root, self._has_user_block = file.id, file.userblock_size > 0
        self._lock = threading.Lock()
        self._placed: dict[bytes, hdf5_chunks.Places] = {}
        self._last: tuple[bytes, Any] = b"", None

    def tensors(self, path: bytes) -> list[Entry]:
        try:
            with failing_as("its description in the file is corrupt"):
                found = self._h5py.h5o.open(self.root, path)
                is_dataset = isinstance(found, self._h5py.h5d.DatasetID)
                return list(self._tensors(path, found)) if is_dataset else []
        except UnreadableError as error:
            return [("", error.reason)]

    def _tensors(self, path: bytes, found: Any) -> Iterator[Entry]:
        h5py, settings = self._h5py, found.get_create_plist()
        # First, because merely asking for a virtual dataset's shape opens the files behind it.
        if settings.get_layout() == h5py.h5d.VIRTUAL:
            raise UnreadableError(f"it is a virtual dataset, a view of others, {_NOT_FOLLOWED}")
        if settings.get_external_count():
            raise UnreadableError(f"it has external storage in other files, {_NOT_FOLLOWED}")
        dataset, shape, dtype = h5py.Dataset(found), found.shape, found.dtype
        if shape is None or not (fields := list(self._fields(dtype, ()))):
            return
        filters = [settings.get_filter(number)[0] for number in range(settings.get_nfilters())]
        if plugins := sorted(set(filters) - _BUILT_IN_FILTERS):
            raise UnreadableError(f"it needs the filter plugin {plugins[0]}, and no plugin is run")
        shown = dtype
        if dtype.kind == "V" and not (dtype.names or dtype.subdtype):
            # Keras saves bfloat16 as opaque bytes, and names the type in an attribute.
            fmt = FORMATS.get(str(dataset.attrs.get("dtype")))
            shown = fmt.dtype if fmt and fmt.size == dtype.itemsize else dtype
        total = math.prod(chunked.counts(shape, dataset.chunks or shape))
        stored = found.get_num_chunks() if dataset.chunks else min(found.get_storage_size(), 1)
        absent = max(total - stored, 0)
        if absent and bytes(dataset.attrs.get("NAME", b"")).startswith(_NETCDF_DIMENSION):
            return
        is_plain = not (absent or dtype.hasobject)  # Its bytes are as NumPy would have them.
        is_plain = is_plain and found.get_type() == h5py.h5t.py_create(dtype, logical=True)
        if is_plain and (offset := found.get_offset()) is not None:
            yield from arrays.tensors(self._source, offset, shown, shape, fortran=False)
            return
        limits.require_modest(math.prod(shape) * dtype.itemsize, self._source.size, "it expands")
        run = next(boxes(shape, max(chunked.TILE // dtype.itemsize, 1)), Box((), shape))
        outer, may_be_bad = dataset.chunks or run.shape, False
        for keys, part in fields:
            name, base = ".".join(keys), part.base if keys or shown is dtype else shown
            if base.hasobject:
                yield name, "its rows vary in length, and nanguard does not read those from HDF5"
                continue
            fmt, inner = chunked.number_format(base), _inner_shape(dtype, keys)
            load = functools.partial(self._load, path, keys, base)
            chunk = (*outer, *inner)
            if is_ours := is_plain and not (keys or inner) and self._can_place(dataset, filters):
                places = functools.partial(self._places, path)
                load = functools.partial(
                    hdf5_chunks.load, self._source, places, filters, base, chunk
                )
            tensor = Chunked(
                fmt, shape + inner, load, self._source.progress, chunk=chunk, absent=absent
            )
            tensor.concurrent = is_ours and self._source.concurrent
            yield name, tensor
            may_be_bad |= not fmt.always_finite
        # NetCDF, and whoever else chooses a fill value, leaves values unwritten on purpose.
        has_fill = settings.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
        if absent and may_be_bad and not has_fill:
            what = f"{absent:,} of its {total:,} chunks were" if stored else "its values were"
            yield chunked.ABSENT, f"{what} never written, as in a save that did not finish"

    def _fields(
        self, dtype: np.dtype[Any], keys: tuple[str, ...]
    ) -> Iterator[tuple[tuple[str, ...], np.dtype[Any]]]:
        """Those of a record that are neither text nor references."""
        base = dtype.base
        if base.names:
            for key in base.names:
                yield from self._fields(base[key], (*keys, key))
        elif base.hasobject:
            item = self._h5py.check_vlen_dtype(base)
            if isinstance(item, np.dtype) and any(self._fields(item, ())):
                yield keys, dtype
        elif not holds_text(base):
            yield keys, dtype

    def _dataset(self, path: bytes) -> Any:
        if self._last[0] != path:  # Each open dataset has a cache, so only one is kept open.
            self._last = path, self._h5py.Dataset(self._h5py.h5o.open(self.root, path))
        return self._last[1]

    def _can_place(self, dataset: Any, filters: list[int]) -> bool:
        """Some versions misplace chunks after a user block, or if a later axis is unlimited."""
        is_usual = not self._has_user_block and None not in dataset.maxshape[1:]
        is_listed = dataset.chunks is not None and hasattr(dataset.id, "chunk_iter")
        return is_usual and is_listed and hdf5_chunks.FILTERS.issuperset(filters)

    def _places(self, path: bytes) -> hdf5_chunks.Places:
        with self._lock:
            if path not in self._placed:
                chunks: list[Any] = []
                self._dataset(path).id.chunk_iter(chunks.append)
                # Threads are still finishing the dataset before this one.
                self._placed = dict(list(self._placed.items())[-1:])
                self._placed[path] = {chunk.chunk_offset: chunk[1:] for chunk in chunks}
            return self._placed[path]

    def _load(
        self, path: bytes, keys: tuple[str, ...], dtype: np.dtype[Any], box: Box
    ) -> NDArray[Any]:
        dataset, slices = self._dataset(path), box.slices()
        view = dataset.fields([keys[0]]) if keys and dataset.dtype.names else dataset
        values: Any = np.asarray(view[slices[: dataset.ndim]])
        for key in keys:
            values = values[key]
        return np.asarray(values[(..., *slices[dataset.ndim :])].view(dtype))


def _inner_shape(dtype: np.dtype[Any], keys: tuple[str, ...]) -> tuple[int, ...]:
    """The axes that an array type adds to the dataset's own."""
    return dtype.shape + (_inner_shape(dtype.base[keys[0]], keys[1:]) if keys else ())
