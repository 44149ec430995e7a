"""The formats that are read. Finding files, knowing them and reading them all go by this table."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from ..bundles import Found
from ..pickle import unpickling
from ..stream import Source
from . import (
    arrow,
    compressed,
    distributed,
    flax,
    gguf,
    hdf5,
    npy,
    onnx,
    orbax,
    parquet,
    pdiparams,
    pickled,
    safetensors,
    tar,
    tensorflow,
    zarr,
    zipped,
)
from .context import Context

HEAD = 512
_TORCH_SUFFIXES = ".pt", ".pth", ".pth.tar", ".pt2", ".ptl", ".bin", ".ckpt", ".torchscript"


class FileFormat(NamedTuple):
    name: str
    suffixes: tuple[str, ...]
    """In lower case. Such a file is never harmless, but its content decides how it is read."""
    matches: Callable[[bytes], bool]
    """It is given the first ``HEAD`` bytes."""
    read: Callable[[Source, Context], Iterator[Found]]
    confirms: Callable[[bytes, IO[bytes]], bool] | None = None
    """A further test of a file whose name says nothing, if other files may begin alike."""
    companions: Callable[[Path], list[Path]] | None = None
    """The other files that are read with one, such as its shards. They need not exist."""
    markers: tuple[str, ...] = ()
    """The names of the files that make a folder one checkpoint. The first there is read."""


def _folder(
    name: str,
    markers: tuple[str, ...],
    read: Callable[[Source, Context], Iterator[Found]],
    companions: Callable[[Path], list[Path]],
) -> FileFormat:
    return FileFormat(name, (), lambda head: False, read, None, companions, markers)


def _by_its_members(head: bytes, file: IO[bytes]) -> bool:
    """An archive may be harmless, so ``harmless.py`` looks into it."""
    return False


# The first match counts. GGUF can pass for safetensors, and safetensors for a pickle.
FILE_FORMATS = [
    FileFormat("tar", (".nemo",), tar.matches, tar.read, _by_its_members),
    FileFormat("npy", (".npy", ".eqx"), npy.matches, npy.read),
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
        (".pkl", ".pickle", ".joblib", ".pdparams", ".pdopt"),
        unpickling.matches,
        pickled.read,
        pickled.confirms,
    ),
    FileFormat(
        "torch or npz or zip",
        (*_TORCH_SUFFIXES, ".npz", ".keras"),
        zipped.matches,
        zipped.read,
        zipped.confirms,
    ),
    FileFormat("HDF5", (".h5", ".hdf5"), hdf5.matches, hdf5.read),
    FileFormat("Parquet", (".parquet",), parquet.matches, parquet.read, parquet.confirms),
    FileFormat("Arrow", (".arrow", ".arrows", ".feather"), arrow.matches, arrow.read),
    FileFormat("ONNX", (".onnx",), onnx.matches, onnx.read, onnx.confirms, onnx.companions),
    FileFormat("TensorFlow", (), tensorflow.matches, tensorflow.read, None, tensorflow.companions),
    FileFormat("Paddle inference", (pdiparams.SUFFIX,), pdiparams.matches, pdiparams.read),
    FileFormat("gzip or bzip2 or xz", (), compressed.matches, compressed.read, _by_its_members),
    FileFormat("Flax msgpack", (".msgpack", ".flax"), flax.matches, flax.read, flax.confirms),
    _folder(
        "SavedModel", (tensorflow.SAVED_MODEL,), tensorflow.read_model, tensorflow.model_companions
    ),
    _folder("Orbax", orbax.MARKERS, orbax.read, orbax.companions),
    _folder("Zarr", zarr.MARKERS, zarr.read, zarr.companions),
]


def matching(head: bytes) -> FileFormat | None:
    return next((each for each in FILE_FORMATS if each.matches(head)), None)


def marked_by(name: str) -> FileFormat | None:
    return next((each for each in FILE_FORMATS if name in each.markers), None)


def markers() -> list[str]:
    return [name for each in FILE_FORMATS for name in each.markers]


def has_suffix(name: str) -> bool:
    name = name.lower()
    return any(name.endswith(each.suffixes) for each in FILE_FORMATS)


def looks_like_weights(file: IO[bytes]) -> bool:
    """For a file whose name says nothing."""
    found = matching(head := file.read(HEAD))
    return found is not None and (found.confirms is None or found.confirms(head, file))
