"""torch's tensors, from the records of a pickle."""

from __future__ import annotations

import dataclasses
import functools
import math
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS, Format
from ...devices.protocol import dense_strides
from .. import limits
from ..layouts import Box
from ..sparse import Sparse
from ..stored import Assembled, Computed, Stored, Strided, packed
from ..stream import Source, in_memory
from .records import Global, Record, Reference
from .unpickling import fields, malformed, sizes

_STORAGE_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "QInt8": "int8",
    "QInt32": "int32",
    **dict.fromkeys(["Untyped", "_Untyped", "QUInt8", "QUInt4x2", "QUInt2x4"], "uint8"),
}
_QUANTIZED_BITS = {"QUInt4x2": 4, "QUInt2x4": 2}
_MOST_LAYOUTS = 4096
_FLOAT4 = "torch.float4_e2m1fn_x2"
DENSE = frozenset(f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3"))


@dataclasses.dataclass(slots=True)
class Storage:
    kind: str
    format: Format
    source: Source
    swapped: bool


def describe(reference: Reference) -> tuple[str, str]:
    """A storage's key, and its kind."""
    parts = reference.id
    if type(parts) in (tuple, list) and len(parts) >= 5 and parts[0] == "storage":
        kind, key = parts[1], parts[2]
        if (
            type(kind) is Global
            and isinstance(parts[4], int)
            and (type(key) is str or _is_number(key))
        ):
            return str(key), _kind(kind.name)
    raise UnreadableError("it refers to data that is kept outside the pickle")


@functools.lru_cache(maxsize=64)
def _kind(name: str) -> str:
    if (kind := name.rpartition(".")[2].removesuffix("Storage")) not in _STORAGE_TYPES:
        raise UnreadableError(f"it has an unknown dtype, {name}")
    return kind


def _is_number(key: Any) -> bool:
    """torch.package numbers its storages."""
    return isinstance(key, int) and 0 <= key < 2**64


def storage_format(kind: str) -> Format:
    return FORMATS[_STORAGE_TYPES[kind]]


class Tensors:
    """``find`` gives the storage that a value of the pickle stands for."""

    def __init__(self, find: Callable[[Any], Storage]) -> None:
        self._find = find
        self._made: dict[tuple[Any, ...], Strided] = {}
        self._layouts: dict[tuple[int, int, int], tuple[Any, ...]] = {}
        """By the ids of a shape and its strides, which tensors that are alike share."""

    def rebuild(self, record: Record) -> Stored | None:
        """``None`` if the record is not of a tensor with a storage of its own."""
        if record.maker in DENSE:
            return self.dense(record)
        match record.maker.removeprefix("torch._utils._rebuild_"), record.args:
            case "qtensor", (storage, offset, shape, strides, (_, scale, zero, *axis), *_):
                return self._quantized(
                    self._find(storage), offset, shape, strides, scale, zero, axis
                )
            case "sparse_tensor" | "sparse_csr_tensor", (Record(args=(str(layout),)), tuple(data)):
                return self._sparse(layout.removeprefix("torch.sparse_"), data)
            case "nested_tensor", (buffer, *tables) if len(tables) == 3:
                return self._nested(self._plain(buffer), *map(self._table, tables))
            case "meta_tensor_no_storage", _:
                raise UnreadableError("it was saved from the meta device, and has no values")
        return None

    def whole(self, value: Any) -> Stored:
        """A storage that no tensor we know of gives a shape to."""
        storage = self._find(value)
        if storage.format.always_finite and storage.kind not in ("Long", "Bool"):
            raise UnreadableError("it is a storage of raw bytes, whose dtype is unknown")
        count = storage.source.size // storage.format.size
        return self._view(storage, storage.format, 0, (count,), (1,))

    def dense(self, record: Record) -> Stored:
        args, typed = record.args, record.maker[-1] == "3"
        if len(args) < (7 if typed else 4):
            raise malformed()
        storage, dtype = self._find(args[0]), args[6] if typed else None
        fmt = _format(dtype) if typed else storage.format
        tensor = self._view(storage, fmt, args[1], args[2], args[3])
        if type(dtype) is Global and dtype.name == _FLOAT4:
            if tensor.shape and tensor.strides == dense_strides(tensor.shape, 1):
                shape = (*tensor.shape[:-1], 2 * tensor.shape[-1])
                return packed(tensor, FORMATS["float4_e2m1fn"], 4, shape)
            return tensor  # As bytes. No pattern of them is non-finite.
        if len(args) <= 6 + typed:
            return tensor
        flags = fields(args[-1])
        negated, conjugated = flags.get("neg") is True, flags.get("conj") is True
        if not (negated or conjugated) or fmt.dtype.kind not in "fc":
            return tensor

        def resolved(box: Box) -> NDArray[Any]:
            values = tensor.region(box).conj() if conjugated else tensor.region(box)
            return -values if negated else values

        return Computed(fmt.name, tensor.shape, tensor, resolved)

    def _view(self, storage: Storage, fmt: Format, offset: Any, shape: Any, steps: Any) -> Strided:
        """Tied weights give one object, which is then measured once."""
        if type(offset) is not int or not 0 <= offset < 2**63:
            raise malformed()
        ids = id(shape), id(steps), fmt.size
        if (layout := self._layouts.get(ids)) is None:
            if len(self._layouts) >= _MOST_LAYOUTS:
                self._layouts.clear()
            strides = tuple([fmt.size * step for step in sizes(steps)])
            # The last two are held so that no other objects take their ids.
            layout = self._layouts[ids] = sizes(shape), strides, shape, steps
        if len(layout[0]) != len(layout[1]):
            raise malformed()
        place = storage.source, offset * fmt.size, fmt, layout[0], layout[1], storage.swapped
        if (tensor := self._made.get(place)) is None:
            tensor = self._made[place] = Strided(*place)
        return tensor

    def _plain(self, value: Any) -> Strided:
        match value:
            case Record(maker="torch._utils._rebuild_parameter", args=(inner, *_)):
                value = inner
        tensor = self.dense(value) if type(value) is Record and value.maker in DENSE else None
        if not isinstance(tensor, Strided):
            raise malformed()
        return tensor

    def _table(self, value: Any) -> list[Any]:
        table = self._plain(value)
        if not table.shape or math.prod(filter(None, table.shape)) > limits.MOST_TENSORS:
            raise malformed()
        return list(table.region(Box((0,) * len(table.shape), table.shape)).tolist())

    def _sparse(self, layout: str, data: tuple[Any, ...]) -> Stored:
        count = 1 if layout == "coo" else 2
        if len(data) < count + 2:
            raise malformed()
        *indices, values = map(self._plain, data[: count + 1])
        return Sparse(layout, sizes(data[count + 1]), indices, values)

    def _nested(
        self, buffer: Strided, shapes: list[Any], strides: list[Any], offsets: list[Any]
    ) -> Stored:
        if not len(shapes) == len(strides) == len(offsets):
            raise malformed()
        rows, size = [], buffer.format.size
        for number, (shape, steps) in enumerate(zip(map(sizes, shapes), strides, strict=True)):
            offset, *steps = (size * n for n in sizes((offsets[number], *sizes(steps))))
            if len(steps) != len(shape):
                raise malformed()
            place = buffer.source, offset, buffer.format
            row = Strided(*place, (1, *shape), (0, *steps), buffer.swapped)
            rows.append(((number, *[0] * len(shape)), row))
        longest = map(max, zip(*shapes, strict=True))
        return Assembled((len(rows), *longest), rows) if rows else buffer

    def _quantized(
        self,
        storage: Storage,
        offset: Any,
        shape: Any,
        steps: Any,
        scale: Any,
        zero: Any,
        axis: Any,
    ) -> Stored:
        """The values that the integers stand for, which a bad scale spoils."""
        if bits := _QUANTIZED_BITS.get(storage.kind):
            shape = sizes(shape)
            data = Strided(storage.source, 0, storage.format, (-(-math.prod(shape) * bits // 8),))
            integers = packed(data, storage.format, bits, shape)
        else:
            integers = self._view(storage, storage.format, offset, shape, steps)
        along = sizes(axis[:1])
        if along and along[0] >= len(integers.shape):
            raise malformed()
        scales, zeros = (self._channels(each, integers.shape, along) for each in (scale, zero))

        def values(box: Box) -> NDArray[np.float32]:
            width = tuple(n if number in along else 1 for number, n in enumerate(box.shape))
            own = Box(tuple(box.origin[n] for n in along), tuple(width[n] for n in along))
            factor, shift = (
                t.region(own).astype(np.float32).reshape(width) for t in (scales, zeros)
            )
            return (integers.region(box).astype(np.float32) - shift) * factor

        return Computed("float32", integers.shape, integers, values)

    def _channels(self, value: Any, shape: tuple[int, ...], along: tuple[int, ...]) -> Strided:
        if type(value) is Record:
            tensor = self._plain(value)
        else:
            numbers = value if type(value) is list else [value]
            try:
                data = in_memory(struct.pack(f"{len(numbers)}d", *numbers))
            except (struct.error, OverflowError):
                raise malformed() from None
            tensor = Strided(data, 0, FORMATS["float64"], (len(numbers),) if along else ())
        if tensor.shape != tuple(shape[axis] for axis in along) or tensor.format.part:
            raise malformed()
        return tensor


def _format(dtype: Any) -> Format:
    if type(dtype) is not Global:
        raise malformed()
    fmt = FORMATS.get("uint8" if dtype.name == _FLOAT4 else dtype.name.removeprefix("torch."))
    if fmt is None:
        raise UnreadableError(f"it has an unknown dtype, {dtype.name}")
    return fmt
