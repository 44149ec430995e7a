"""torch's distributed checkpoints: a ``.metadata`` pickle places zips that lie in other files."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...base.errors import UnreadableError
from ...tensors.nest import join
from ..pickle import unpickling
from ..pickle.records import Record
from ..pickle.unpickling import fields, sizes
from ..stored import Assembled, Entry, Stored, Strided
from ..stream import Reopened, Source, Window, reason
from . import pickled, safetensors
from .context import Context

SHARD_SUFFIX = ".distcp"
_CORRUPT = "its distributed checkpoint metadata is corrupt"


class _Chunk(NamedTuple):
    file: str
    start: int
    length: int
    origin: tuple[int, ...]


def matches(head: bytes) -> bool:
    return unpickling.matches(head) and b"torch.distributed.checkpoint.metadata" in head[:64]


def read(source: Source, context: Context) -> Iterator[Entry]:
    if (path := context.path) is None:  # Within another file, it has no shards beside it.
        yield from pickled.read(source, context)
        return
    metadata = fields(unpickling.load(source).value)
    described = fields(metadata.get("state_dict_metadata"))
    chunks = _chunks(metadata.get("storage_data"))
    if not described or chunks.keys() - described.keys():
        raise UnreadableError(_CORRUPT)

    @functools.cache
    def shard(name: str) -> Source | str:
        if not (path.parent / name).is_file():
            return f"this shard is missing; {path.name} lists it"
        try:
            return Reopened(path.parent / name, source.progress)
        except OSError as error:
            return reason(error)

    def contents(chunk: _Chunk) -> list[Entry]:
        try:
            if isinstance(file := shard(chunk.file), str):
                raise UnreadableError("it is missing")
            return list(context.nested(Window(file, chunk.start, chunk.length)))
        except UnreadableError as error:
            raise UnreadableError(f"a part of it is in {chunk.file}, and {error.reason}") from None

    @functools.cache
    def appended(file: str) -> dict[str, Stored | str]:
        """With safetensors as the format, a shard's tensors follow its other objects, as one file.

        The offsets and lengths in the metadata are then not those of any bytes.
        """
        whole, start = shard(file), ends[file]
        if isinstance(whole, str) or not safetensors.matches(whole.read_at_most(start, 16)):
            return {}
        try:
            return dict(context.nested(Window(whole, start, whole.size - start)))
        except UnreadableError as error:
            return {"": f"a part of it is in {file}, and {error.reason}"}

    def tensor(name: str, chunk: _Chunk) -> Stored:
        if not (found := appended(chunk.file)):
            return _only_tensor(contents(chunk))
        # The file has room for one tensor of each name, so further chunks were overwritten.
        is_alone = sum(other.file == chunk.file for other in chunks[name]) == 1
        missing = found.get("", f"a part of it is missing from {chunk.file}")
        return _only_tensor([(name, found.get(name, missing) if is_alone else missing)])

    ends: dict[str, int] = collections.defaultdict(int)
    for name in chunks:
        for chunk in chunks[name] if "size" not in fields(described[name]) else ():
            ends[chunk.file] = max(ends[chunk.file], chunk.start + chunk.length)
    for file in sorted({chunk.file for own in chunks.values() for chunk in own}):
        if isinstance(problem := shard(file), str):
            yield file, problem
    for name, about in described.items():
        own = sorted(chunks.get(name, []), key=lambda chunk: chunk.origin)
        present = [chunk for chunk in own if not isinstance(shard(chunk.file), str)]
        try:
            if "size" not in fields(about):  # Any other object, as torch.save writes it.
                yield from ((join(name, n), e) for c in present for n, e in contents(c))
                continue
            shape = sizes(fields(about)["size"])
            parts = [(chunk.origin, tensor(name, chunk)) for chunk in present]
            # Each rank may write a metadata file of its own, which lists only its own chunks.
            is_whole = len(present) == len(own) and path.name == ".metadata"
            if is_whole and sum(math.prod(part.shape) for _, part in parts) != math.prod(shape):
                raise UnreadableError("its chunks do not add up to its shape")
            if parts:
                yield name, _assembled(shape, parts)
        except UnreadableError as error:
            yield name, error.reason


def _chunks(table: Any) -> dict[str, list[_Chunk]]:
    chunks: dict[str, list[_Chunk]] = {}
    for index, place in table.pairs() if type(table) is Record else ():
        match fields(index), fields(place):
            case _, {"transform_descriptors": [_, *_]}:
                raise UnreadableError("its chunks were compressed or otherwise transformed")
            case (
                {"fqn": str(name)} as known,
                {"relative_path": str(file), "offset": start, "length": length},
            ) if file.isprintable() and file == Path(file).name and len(file.encode()) < 256:
                origin = () if known.get("offset") is None else sizes(known["offset"])
                start, length = sizes((start, length))
                chunks.setdefault(name, []).append(_Chunk(file, start, length, origin))
            case _:
                raise UnreadableError(_CORRUPT)
    return chunks


def _only_tensor(entries: list[Entry]) -> Stored:
    match entries:
        case [(_, Stored() as tensor)]:
            return tensor
        case [(_, str(problem)), *_]:
            raise UnreadableError(problem)
    raise UnreadableError("a chunk of it is not one tensor")


def _assembled(shape: tuple[int, ...], parts: list[tuple[tuple[int, ...], Stored]]) -> Stored:
    if len(parts) == 1 and parts[0][1].shape == shape:
        return parts[0][1]
    dense = [(origin, part) for origin, part in parts if isinstance(part, Strided)]
    if len(dense) < len(parts):
        raise UnreadableError("it is in several chunks that are not plain tensors")
    return Assembled(shape, dense)
