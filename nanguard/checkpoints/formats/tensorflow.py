"""TensorFlow's checkpoints and SavedModels, through its own reader. No graph is ever run."""

from __future__ import annotations

import collections
import functools
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...tensors.adapter import Role
from .. import beside, chunked, limits
from ..chunked import Chunked, failing_as
from ..layouts import Box
from ..stored import Entry
from ..stream import Progress, Reopened, Source
from .context import Context
from .extras import require

INDEX = ".index"
SAVED_MODEL = "saved_model.pb"
SHARD = re.compile(r"(.*)\.data-(\d{5,})-of-(\d{5,})")
_VARIABLES = f"variables/variables{INDEX}"
_WITHOUT_TENSORS = ("fingerprint.pb", "keras_metadata.pb")
# An index is a table whose first key is empty, and has the number of shards and a version.
_HEADER = re.compile(rb"\0\0[\x06-\x20]\x08([\x80-\xff]{0,2}[\0-\x7f])(\x10\x01)?\x1a.\x08", re.S)
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_LARGEST_GRAPH = 2 << 30
_WILDCARD = re.compile(r"[*?\[\\]" if os.sep == "/" else r"\[")


def matches(head: bytes) -> bool:
    return _HEADER.match(head) is not None


def companions(index: Path) -> list[Path]:
    """Its shards, and the graph that TensorFlow 1 saves with them."""
    prefix = index.name.removesuffix(INDEX)
    names = [n for n in os.listdir(index.parent) if (m := SHARD.fullmatch(n)) and m[1] == prefix]
    return [index.with_name(name) for name in (*sorted(names), f"{prefix}.meta")]


def model_companions(marker: Path) -> list[Path]:
    files = [marker.with_name(name) for name in _WITHOUT_TENSORS]
    index = marker.parent / _VARIABLES
    return [*files, index, *companions(index)] if index.is_file() else files


def read(source: Source, context: Context) -> Iterator[Entry]:
    if (path := context.path) is None or path.suffix != INDEX:
        raise UnreadableError(
            f"it is the index of a TensorFlow checkpoint, which is read only as NAME{INDEX} in a "
            "folder with its shards"
        )
    yield from _variables(path, path, source.progress)
    if os.path.isfile(graph := beside.named(path, path.with_suffix(".meta").name)):
        meta = _message("meta_graph", "MetaGraphDef", Reopened(graph, None), graph.name)
        yield from _constants(meta.graph_def)


def read_model(source: Source, context: Context) -> Iterator[Entry]:
    assert context.path is not None
    model = _message("saved_model", "SavedModel", source, SAVED_MODEL)
    if not (graphs := [each.graph_def for each in model.meta_graphs]):
        raise UnreadableError(f"its {SAVED_MODEL} is empty, or has no graph")
    if os.path.lexists(index := beside.named(context.path, _VARIABLES)):
        yield from _variables(context.path, index, source.progress)
    elif any(node.op in _VARIABLE_OPS for graph in graphs for node in graph.node):
        yield "", f"its {_VARIABLES} is missing"
    for graph in graphs:
        yield from _constants(graph)


def _variables(leader: Path, index: Path, progress: Progress | None) -> Iterator[Entry]:
    tf = require("tensorflow", "tensorflow")
    corrupt = f"its {index.name} is truncated or corrupt"
    with failing_as(corrupt):
        if not index.is_file() or not (header := _HEADER.match(Reopened(index, None).head(16))):
            raise UnreadableError(corrupt)
    count = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(header[1]))
    stem = index.relative_to(leader.parent).as_posix().removesuffix(INDEX)
    endings = [INDEX]
    for number in range(count):
        endings.append(f".data-{number:05}-of-{count:05}")
        if not os.path.isfile(shard := beside.named(leader, stem + endings[-1])):
            raise UnreadableError(f"its shard {shard.name} is missing")
    for other in companions(index):  # A variable may name a shard beyond the count.
        beside.require_within(leader, other)
    with failing_as(corrupt):
        checkpoint = _Checkpoint(tf, index, endings)
        reader = checkpoint.reader
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    with failing_as("a shard of it is truncated or corrupt"):
        names = _names(reader) if shapes.get(_OBJECT_GRAPH) == [] else {}
    for key in sorted(shapes):
        name = names.get(key, key.removesuffix(_VALUE))
        load = functools.partial(_load, functools.partial(checkpoint.values, key))
        if dtypes[key] != tf.string:
            yield name, _tensor(dtypes[key], shapes[key], load, progress)


class _Checkpoint:
    """TensorFlow takes a path for a pattern, with no way to escape it, so some need an alias."""

    def __init__(self, tf: Any, index: Path, endings: list[str]) -> None:
        # Absolute, because TensorFlow takes a path that begins with a scheme for a URL.
        prefix = own = os.path.join(os.path.realpath(index.parent), index.stem)
        if _WILDCARD.search(own):
            try:
                folder = os.path.realpath(tempfile.mkdtemp())
                weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                prefix = os.path.join(folder, "checkpoint")
                for ending in endings:
                    os.symlink(own + ending, prefix + ending)
            except OSError:
                raise UnreadableError(
                    "TensorFlow takes its path for a pattern, and no link to it could be made in "
                    "the temporary folder; rename it"
                ) from None
        self.reader = tf.compat.v1.train.NewCheckpointReader(prefix)

    def values(self, key: str) -> Any:
        """Shards are opened late, so each tensor keeps the links alive through this method."""
        return self.reader.get_tensor(key)


def _names(reader: Any) -> dict[str, str]:
    """A variable in a list has a key such as variables/3, and its own name says more."""
    module = require("tensorflow.core.protobuf.trackable_object_graph_pb2", "tensorflow")
    graph = module.TrackableObjectGraph.FromString(reader.get_tensor(_OBJECT_GRAPH))
    names = {a.checkpoint_key: a.full_name for node in graph.nodes for a in node.attributes}
    uses = collections.Counter(names.values())
    return {
        key: name
        for key, name in names.items()
        if re.search(r"/\d+$", key.removesuffix(_VALUE)) and "/" in name and uses[name] == 1
    }


def _message(module: str, kind: str, source: Source, name: str) -> Any:
    messages = require(f"tensorflow.core.protobuf.{module}_pb2", "tensorflow")
    if source.size >= _LARGEST_GRAPH:
        raise UnreadableError(f"its {name} is over the limit of 2 GiB that a graph may have")
    with failing_as(f"its {name} is truncated or corrupt"):
        return getattr(messages, kind).FromString(source.head(source.size))


def _constants(graph: Any) -> Iterator[Entry]:
    """Only the floats, since a graph has thousands of shapes and axes."""
    tf = require("tensorflow", "tensorflow")
    scopes: list[tuple[str, Iterable[Any]]] = [("", graph.node)]
    for function in graph.library.function:
        # Its number differs from one export to the next.
        own = re.sub(r"^__inference_+|_\d+$", "", function.signature.name)
        scopes.append((f"{own}/", function.node_def))
    floats = {tf.as_dtype(t).as_datatype_enum: tf.as_dtype(t) for t in _float_types(tf)}
    for scope, nodes in scopes:
        for node in nodes:
            proto = node.attr["value"].tensor if "value" in node.attr else None
            if proto is not None and proto.dtype in floats:
                shape = [axis.size for axis in proto.tensor_shape.dim]
                load = functools.partial(_load, functools.partial(tf.make_ndarray, proto))
                tensor = _tensor(floats[proto.dtype], shape, load, None)
                if not isinstance(tensor, str) and set(shape) <= {1}:
                    tensor.role = Role.SETTING
                yield scope + node.name, tensor


def _float_types(tf: Any) -> Iterator[Any]:
    types = require("tensorflow.core.framework.types_pb2", "tensorflow").DataType
    for name, number in types.items():
        if re.fullmatch(r"DT_(B?FLOAT|DOUBLE|HALF|COMPLEX).*(?<!_REF)", name):
            try:
                yield tf.as_dtype(number)
            except TypeError:
                continue


def _tensor(dtype: Any, shape: list[int], load: Any, progress: Progress | None) -> Chunked | str:
    try:
        if not dtype.is_numpy_compatible:
            raise UnreadableError(f"its dtype, {dtype.name}, may hold any value, and is not read")
        numbers = np.dtype(dtype.as_numpy_dtype)
        fmt = chunked.number_format(numbers[0] if numbers.names else numbers)  # As qint8 is.
        limits.require_decodable(shape, 0, 0)
        return Chunked(fmt, tuple(shape), load, progress)
    except UnreadableError as error:
        return error.reason


def _load(whole: Any, box: Box) -> NDArray[Any]:
    return np.asarray(np.asarray(whole())[box.slices()])
