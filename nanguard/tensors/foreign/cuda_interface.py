"""Reads ``__cuda_array_interface__``, which CuPy, Numba and most other CUDA libraries offer."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...base.errors import UnreadableError
from ...devices import registry
from ...devices.protocol import Buffer
from . import dlpack

NAME = "__cuda_array_interface__"


def export(tensor: Any) -> Buffer | None:
    """``None`` if the tensor has no such interface, or DLPack describes it better."""
    try:
        interface = getattr(tensor, NAME, None)
        if interface is None:
            return None
        # The interface has no names for bfloat16 and float8, and gives them as raw bytes.
        own = getattr(tensor, "dtype", None)
        dtype = own if isinstance(own, np.dtype) else np.dtype(interface["typestr"])
        (address, read_only), shape = interface["data"], tuple(interface["shape"])
    except Exception as error:
        if hasattr(tensor, "__dlpack__"):
            return None
        raise UnreadableError(f"its {NAME} failed: {error}") from error
    if dtype is not own and dtype.kind == "V" and hasattr(tensor, "__dlpack__"):
        return None
    if interface.get("mask") is not None:
        raise UnreadableError("it is a masked CUDA array; pass its valid values")
    if not address and all(shape):
        raise UnreadableError("it has a shape but no memory")
    return Buffer.on_device(
        tensor,
        _device(tensor, address),
        dtype,
        shape,
        strides=interface.get("strides"),
        address=address,
        writable=not read_only,
        stream=interface.get("stream") or 0,
    )


def _device(tensor: Any, address: int) -> str:
    """The interface does not say, but DLPack or the pointer does."""
    if (device := dlpack.device_of(tensor)) != "cpu":
        return device
    locate = getattr(registry.backend_for("cuda"), "device_of", None)
    return locate(address) if locate else "cuda"
