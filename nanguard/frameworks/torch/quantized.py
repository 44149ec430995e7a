"""Quantized weights, which are codes in one tensor and scales in others."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ...base.errors import UnreadableError
from ...tensors.adapter import Member, Refusal, Role
from . import compat, memory

_OWN_WRAPPERS = tuple(
    f"torch.{package}." for package in ("distributed", "nested", "sparse", "masked", "_subclasses")
)
"""What is inside these may be padding, or indices in a float's bits."""

_MARK_OF_4_BITS = ".quant_state.bitsandbytes__"


def is_torchs_wrapper(tensor: Any) -> bool:
    return any(f"{base.__module__}.".startswith(_OWN_WRAPPERS) for base in type(tensor).__mro__)


def as_stored(tensor: Any) -> Any:
    """bitsandbytes may keep 4-bit codes in a float dtype, so that FSDP can shard them."""
    return _as_bytes(tensor) if vars(tensor).get("bnb_quantized") else tensor


def decoded(state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    changes: dict[str, Any] = {}
    for mark in [key for key in state if type(key) is str and _MARK_OF_4_BITS in key]:
        name = mark.partition(_MARK_OF_4_BITS)[0]
        if isinstance(state.get(name), torch.Tensor):
            changes[name] = _as_bytes(state[name])
        if isinstance(state[mark], torch.Tensor) and f"{name}.nested_absmax" in state:
            changes[f"{name}.nested_offset"] = _offset(state[mark])
    return {**state, **changes} if changes else state


def _offset(settings: Any) -> float | Refusal:
    """It is added to every scale, and is saved among the settings, as JSON in a tensor."""
    try:
        return float(json.loads(bytes(settings.tolist()))["nested_offset"])
    except (ValueError, TypeError, KeyError, RuntimeError):
        return Refusal("the settings that hold it are not as bitsandbytes writes them")


def inner_tensors(tensor: Any) -> list[Member] | None:
    """Those of a subclass that has no memory of its own, as torchao's and Quanto's have none."""
    if not hasattr(type(tensor), "__tensor_flatten__") or is_torchs_wrapper(tensor):
        return None
    if _has_memory(tensor):
        return None
    inner = [Member(name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    inner = [member for member in inner if isinstance(member.value, torch.Tensor)]
    if _is_inexact(tensor) and not any(_is_inexact(member.value) for member in inner):
        reason = f"this {type(tensor).__name__} keeps its scales in a packed layout of its own"
        return [Member("", Refusal(reason))]
    return inner or None


def packs_weights(module: Any) -> bool:
    return type(module).__module__.startswith("torch.ao.nn.")


def packed_weights(model: Any) -> Iterator[Member]:
    """Those of torch's own quantized layers, which are neither parameters nor buffers."""
    for prefix, module in model.named_modules():
        if not packs_weights(module):
            continue
        state = compat.own_state(module, f"{prefix}." if prefix else "")
        known = {id(each) for each in (*module.parameters(), *module.buffers())}
        yield from (Member(n, x, Role.PLAIN) for n, x in state.items() if id(x) not in known)


def _as_bytes(tensor: Any) -> Any:
    plain = tensor.as_subclass(torch.Tensor).detach()
    return plain.view(torch.uint8) if plain.is_floating_point() and plain.ndim else plain


def _is_inexact(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def _has_memory(tensor: Any) -> bool:
    try:
        return bool(memory.dense(tensor).address)
    except (UnreadableError, RuntimeError):
        return False
