"""Reads a DLPack capsule. NumPy's own reader refuses bfloat16, float8 and device memory."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS, Format
from ...devices.protocol import Buffer, dense_strides
from ..adapter import unknown_dtype

_CPU = 1
_DEVICES = {
    2: "cuda",
    4: "opencl",
    7: "vulkan",
    8: "metal",
    10: "rocm",
    13: "cuda",
    14: "oneapi",
    15: "webgpu",
}
_HOST_MEMORY = {_CPU, 3, 11}  # The other two are pinned for CUDA and for ROCm.
_NAMES = {
    0: "int{bits}",
    1: "uint{bits}",
    2: "float{bits}",
    4: "bfloat{bits}",
    5: "complex{bits}",
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
TYPES: dict[tuple[int, int], Format] = {
    (code, bits): fmt
    for code, name in _NAMES.items()
    for bits in (8, 16, 32, 64, 128)
    # DLPack's 128-bit float is IEEE's, which NumPy's float128 is not.
    if (fmt := FORMATS.get(name.format(bits=bits))) and bits == 8 * fmt.size and fmt.real.size <= 8
}
_READ_ONLY, _IS_COPIED = 1, 2
_LEGACY_STREAM = 1  # CUDA's default stream, as DLPack names it.


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("context", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


# Prototypes of our own: the attributes of ctypes.pythonapi are shared with other libraries.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(tensor: Any) -> str:
    try:
        kind, number = tensor.__dlpack_device__()
    except Exception:  # No DLPack for this one; the other protocols are all for host memory.
        return "cpu"
    return _device_name(int(kind), int(number))


def _device_name(kind: int, number: int) -> str:
    return "cpu" if kind in _HOST_MEMORY else f"{_DEVICES.get(kind, f'dlpack{kind}')}:{number}"


def export(tensor: Any, *, to_host: bool = False) -> Buffer:
    """The capsule is left unconsumed, so that it frees the tensor when the Buffer goes."""
    options = {"dl_device": (_CPU, 0), "copy": True} if to_host else {}
    # The producer makes this stream wait for the values, and a backend then works on it.
    order = {"stream": _LEGACY_STREAM} if device_of(tensor)[:4] == "cuda" and not to_host else {}
    try:
        try:
            capsule = tensor.__dlpack__(max_version=(1, 1), **order, **options)
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = tensor.__dlpack__(**order)
        name = _name_of(capsule)
    except Exception as error:
        raise UnreadableError(f"its DLPack export failed: {error}") from error

    pointer = _pointer_of(capsule, name)
    if name == b"dltensor":
        # Before 1.0 there was no way to say that memory must not be written.
        info, writable = _Tensor.from_address(pointer), False
    elif name == b"dltensor_versioned" and (managed := _Versioned.from_address(pointer)).major == 1:
        info, writable = managed.tensor, not managed.flags & (_READ_ONLY | _IS_COPIED)
    else:
        raise UnreadableError("its DLPack capsule is used up, or of an unknown version")

    fmt = TYPES.get((info.code, info.bits))
    if fmt is None or info.lanes != 1:
        raise unknown_dtype(f"DLPack type {info.code} of {info.lanes} × {info.bits} bits")
    shape = tuple(info.shape[: info.ndim])
    strides = dense_strides(shape, fmt.size)
    if info.strides:
        strides = tuple(fmt.size * stride for stride in info.strides[: info.ndim])
    if not info.data and all(shape):
        raise UnreadableError("it has a shape but no memory")
    address = (info.data or 0) + info.byte_offset
    device = _device_name(info.device_type, info.device_id)
    place = device, False, order.get("stream", 0)
    return Buffer(address, fmt, shape, strides, (capsule, tensor), writable, *place)
