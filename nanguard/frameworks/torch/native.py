"""torch's C interfaces, through which a compiled loop reads a tensor with no call into Python."""

from __future__ import annotations

import ctypes
import inspect
from typing import Any

import torch

from ...base.private import Missing
from ...devices.protocol import Exchange, Extents
from ...tensors.foreign import dlpack
from . import compat

# They are part of libtorch's stable ABI, and take the address of an `at::Tensor`.
_GETTERS = "data_ptr", "storage_offset", "storage_size"


def exchange_capsule() -> Any:
    """DLPack's C interface to tensors. An older torch has none, or has an address."""
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    return capsule if type(capsule).__name__ == "PyCapsule" else None


def exchange() -> Exchange | None:
    if (capsule := exchange_capsule()) is None or _lacks_private_names():
        return None
    if (extents := _extents()) is None:
        return None
    # torch gives its placeholders, such as int4, the codes of int8 and uint8.
    types = {key: fmt for key, fmt in dlpack.TYPES.items() if fmt.name not in ("int8", "uint8")}
    return Exchange(
        capsule,
        types,
        extents,
        storage=torch.Tensor.untyped_storage,
        is_negated=torch.Tensor.is_neg,
        is_tracked=torch.Tensor.requires_grad,
        base=getattr(torch.Tensor, compat.BASE),
        written=compat.increment_version,
    )


def _lacks_private_names() -> bool:
    is_missing = any(isinstance(each, Missing) for each in (compat.base_of, compat.without_modes))
    return is_missing or not inspect.isbuiltin(compat.increment_version)


def _extents() -> Extents | None:
    try:
        # The look-up goes on to the libraries that this one depends on.
        library = ctypes.CDLL(compat.EXTENSION_FILE)
        getters = [library[f"aoti_torch_get_{name}"] for name in _GETTERS]
    except (OSError, AttributeError):
        return None
    handle = _place_of_handle()
    addresses = (ctypes.cast(getter, ctypes.c_void_p).value or 0 for getter in getters)
    return None if handle is None else Extents(handle, *addresses)


def _place_of_handle() -> int | None:
    """An ``at::Tensor`` is one pointer. torch does not promise where a Python tensor keeps it."""
    with compat.without_modes():  # Or make_fx, for one, would record it.
        sample = torch.empty(0, device="cpu")
    word, wanted = ctypes.sizeof(ctypes.c_void_p), compat.implementation_of(sample)
    places = range(object.__basicsize__, type(sample).__basicsize__, word)
    found = [at for at in places if ctypes.c_size_t.from_address(id(sample) + at).value == wanted]
    return found[0] if len(found) == 1 else None
