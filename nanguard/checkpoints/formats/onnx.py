"""ONNX models, through onnx: every tensor in a graph, its subgraphs and its functions."""

from __future__ import annotations

import collections
import functools
import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS, Format
from ...tensors.adapter import Role
from ...tensors.nest import join
from .. import beside, chunked, limits, stored
from ..chunked import Chunked, failing_as
from ..layouts import Box
from ..stored import Entry, Stored, Strided
from ..stream import Reopened, Source, Window
from .context import Context
from .extras import require

# The version of the format, and then the tag of one of the model's other fields. A SavedModel
# begins as version 1 would.
_START = re.compile(rb"\x08[\x02-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")
_LOCATION = b"\n\x08location"
_LARGEST = (2 << 30) - 1
_BLOCK = 1 << 20
_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2, "float4_e2m1fn": 4}
_PACKED_BITS |= {"float6_e2m3fn": 6, "float6_e3m2fn": 6}
# These take Inf as a bound, as the value to fill with, or to test for it.
_LITERAL_USES = {"Clip", "Min", "Max", "Where", "Pad", "Expand", "CastLike", "Equal"}
_LITERAL_USES |= {"Less", "LessOrEqual", "Greater", "GreaterOrEqual"}

_Found = Iterator[tuple[str, Any, bool]]
"""Each name and TensorProto, and whether it is written in the program, if it is one number."""


def matches(head: bytes) -> bool:
    return _START.match(head) is not None


def confirms(head: bytes, file: IO[bytes]) -> bool:
    """A producer's name, or a graph that begins with a node."""
    return re.match(rb"..(\x12[\0-\x40][ -~]{2}|:[\x80-\xff]{0,4}.\n)", head, re.DOTALL) is not None


def companions(path: Path) -> list[Path]:
    """Most models have no external data, and those are not parsed twice."""
    source = Reopened(path, None)
    starts = range(0, source.size if source.size <= _LARGEST else 0, _BLOCK)
    blocks = (source.read(at, min(_BLOCK + len(_LOCATION), source.size - at)) for at in starts)
    if not any(_LOCATION in block for block in blocks):
        return []
    places = {
        _place(t).get("location", "") for _, t, _ in _in_model(_model(source)) if t.data_location
    }
    return [path.parent / place for place in sorted(places) if _is_allowed(path, place)]


def read(source: Source, context: Context) -> Iterator[Entry]:
    model, files = _model(source), functools.cache(functools.partial(_file, source, context.path))
    for name, proto, is_literal in _in_model(model):
        try:
            with failing_as("its description in the file is corrupt"):
                tensor = _tensor(proto, source, files)
        except UnreadableError as error:
            yield name, error.reason
            continue
        if tensor is not None:
            if is_literal and math.prod(tensor.shape) == 1:
                tensor.role = Role.SETTING
            yield name, tensor


def _model(source: Source) -> Any:
    onnx = require("onnx", "onnx")
    if source.size > _LARGEST:
        raise UnreadableError("it is over the limit of 2 GiB that ONNX sets for a model's own file")
    with failing_as("it is an ONNX model that is truncated or corrupt"):
        data = memoryview(bytearray(source.size))
        source.fill(0, data)
        model = onnx.ModelProto()
        model.ParseFromString(data)
        # The operator sets come after the graph, so this shows a cut between two fields.
        if not model.HasField("graph") or (model.ir_version >= 3 and not model.opset_import):
            raise ValueError("it has no graph, or no operator set")
    return model


def _in_model(model: Any) -> _Found:
    yield from _in_graph(model.graph, "")
    for function in model.functions:
        yield from _in_nodes(function.node, function.name)
        for attribute in function.attribute_proto:
            yield from _in_attribute(attribute, join(function.name, attribute.name), function.name)
    for training in model.training_info:
        yield from _in_graph(training.initialization, "initialization")
        yield from _in_graph(training.algorithm, "algorithm")


def _in_graph(graph: Any, scope: str) -> _Found:
    uses = collections.defaultdict(set)
    for node in graph.node:
        for name in node.input:
            uses[name].add(node.op_type)
    for tensor in graph.initializer:
        # Exporters and optimizers move a graph's constants among its initializers.
        is_literal = tensor.name in uses and uses[tensor.name] <= _LITERAL_USES
        yield join(scope, tensor.name), tensor, is_literal or "Constant_" in str(tensor.name)
    for sparse in graph.sparse_initializer:
        yield from _in_sparse(sparse, join(scope, sparse.values.name))
    yield from _in_nodes(graph.node, scope)


def _in_nodes(nodes: Iterable[Any], scope: str) -> _Found:
    """A constant goes by its output's name, as it does for the nodes that use it."""
    for node in nodes:
        own = node.name or next(iter(node.output), node.op_type)
        for attribute in node.attribute:
            is_constant = node.op_type == "Constant" and node.output
            name = node.output[0] if is_constant else join(own, attribute.name)
            yield from _in_attribute(attribute, join(scope, name), scope)
            if is_constant and attribute.type == attribute.FLOAT and not attribute.ref_attr_name:
                yield join(scope, name), _floats([attribute.f], ()), True


def _in_attribute(attribute: Any, name: str, scope: str) -> _Found:
    if attribute.HasField("t"):
        yield name, attribute.t, True
    if attribute.HasField("sparse_tensor"):
        yield from _in_sparse(attribute.sparse_tensor, name)
    if attribute.HasField("g"):
        yield from _in_graph(attribute.g, name)
    if attribute.floats:  # Where ONNX-ML keeps the coefficients of linear models and trees.
        yield name, _floats(attribute.floats, (len(attribute.floats),)), False
    for number, tensor in enumerate(attribute.tensors):
        yield join(name, number), tensor, True
    for number, sparse in enumerate(attribute.sparse_tensors):
        yield from _in_sparse(sparse, join(name, number))
    for number, graph in enumerate(attribute.graphs):
        yield from _in_graph(graph, join(name, number))


def _in_sparse(sparse: Any, name: str) -> _Found:
    yield join(name, "values"), sparse.values, False
    yield join(name, "indices"), sparse.indices, False


def _floats(values: Iterable[float], shape: tuple[int, ...]) -> Any:
    onnx = require("onnx", "onnx")
    return onnx.TensorProto(data_type=onnx.TensorProto.FLOAT, dims=shape, float_data=values)


def _tensor(proto: Any, source: Source, files: Any) -> Stored | None:
    onnx = require("onnx", "onnx")
    if proto.data_type == proto.STRING:
        return None
    if proto.data_type not in onnx.helper.get_all_tensor_dtypes():
        raise UnreadableError(f"its type, number {proto.data_type}, is unknown to this onnx")
    fmt = chunked.number_format(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(proto.data_type)))
    shape = tuple(proto.dims)
    limits.require_decodable(shape, 0, 0)
    if not proto.data_location:
        return Chunked(fmt, shape, functools.partial(_load, onnx, proto), source.progress)
    place = _place(proto)
    location = place.get("location", "")
    file = files(location)
    try:
        return _external(file, place, fmt, shape)
    except UnreadableError as error:
        raise UnreadableError(f"its values are in {location}, and {error.reason}") from None


def _external(file: Source, place: dict[str, str], fmt: Format, shape: tuple[int, ...]) -> Stored:
    bits = _PACKED_BITS.get(fmt.name, 8 * fmt.size)
    offset, size = int(place.get("offset", 0)), -(-math.prod(shape) * bits // 8)
    if offset < 0 or int(place.get("length", size)) != size:
        raise UnreadableError("their place or their length there does not fit its shape")
    if bits >= 8:
        return Strided(file, offset, fmt, shape)
    data = Strided(Window(file, offset, size), 0, FORMATS["uint8"], (size,))
    # With padding at its end, it is taken as bytes. None of these types has a NaN.
    return (
        data if math.prod(shape) * bits % 8 or not size else stored.packed(data, fmt, bits, shape)
    )


def _place(proto: Any) -> dict[str, str]:
    return {entry.key: str(entry.value) for entry in proto.external_data}


def _file(model: Source, path: Path | None, location: str) -> Source:
    if path is None:
        raise UnreadableError("its values are in another file; unpack the archive first")
    if not os.path.isfile(file := beside.named(path, location)):
        raise UnreadableError(f"its values are in {location}, which is missing")
    return Reopened(file, model.progress)


def _is_allowed(path: Path, location: str) -> bool:
    try:
        return os.path.isfile(beside.named(path, location))
    except UnreadableError:
        return False


def _load(onnx: Any, proto: Any, box: Box) -> NDArray[Any]:
    return np.asarray(onnx.numpy_helper.to_array(proto)[box.slices()])
