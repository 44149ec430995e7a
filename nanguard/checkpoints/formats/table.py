"""The formats that are read. Finding files, knowing them and reading them all go by this table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from ..pickle import unpickling
from ..stored import Entry
from ..stream import Source
from . import distributed, gguf, npy, pickled, safetensors, zipped
from .context import Context

HEAD = 512


class FileFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    """In lower case. Such a file is never harmless, but its content decides how it is read."""
    matches: Callable[[bytes], bool]
    """It is given the first ``HEAD`` bytes."""
    read: Callable[[Source, Context], Iterator[Entry]]
    confirms: Callable[[bytes, IO[bytes]], bool] | None = None
    """A further test of a file whose name says nothing, if other files may begin alike."""


# The first match counts. GGUF can pass for safetensors, and safetensors for a pickle.
FILE_FORMATS = [
    FileFormat("npy", (".npy",), npy.matches, npy.read),
    FileFormat("GGUF", (gguf.SUFFIX,), gguf.matches, gguf.read, gguf.confirms),
    FileFormat("safetensors", (".safetensors", ".sft"), safetensors.matches, safetensors.read),
    FileFormat(
        "torch distributed",
        (distributed.SHARD_SUFFIX,),
        distributed.matches,
        distributed.read,
        pickled.confirms,
    ),
    FileFormat(
        "Paddle or pickle",
        (".pkl", ".pickle", ".pdparams", ".pdopt"),
        unpickling.matches,
        pickled.read,
        pickled.confirms,
    ),
    FileFormat(
        "torch or npz",
        (".pt", ".pth", ".pth.tar", ".ptl", ".bin", ".ckpt", ".torchscript", ".npz"),
        zipped.matches,
        zipped.read,
        zipped.confirms,
    ),
]


def matching(head: bytes) -> FileFormat | None:
    return next((each for each in FILE_FORMATS if each.matches(head)), None)


def has_suffix(name: str) -> bool:
    name = name.lower()
    return any(name.endswith(each.suffixes) for each in FILE_FORMATS)


def looks_like_weights(file: IO[bytes]) -> bool:
    """For a file whose name says nothing."""
    found = matching(head := file.read(HEAD))
    return found is not None and (found.confirms is None or found.confirms(head, file))
