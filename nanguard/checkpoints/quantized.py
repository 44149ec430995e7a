"""Floats that are saved as integers, and packed codes that are saved as floats.

Where the file shows what a tensor is, it is read as that. Where a name only hints at it, and the
answer would decide the verdict, the tensor is unread.
"""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..base.errors import UnreadableError
from ..devices.formats import FORMATS
from .archive import MemberName
from .bundles import Bundle, Found, unbundled
from .stored import Entry, Stored, Strided
from .stream import in_memory

_BNB_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__[nf][fp]4")
_BNB_SCALES = ".absmax", ".quant_state.absmax"
_LARGEST_BNB_STATE = 4096
_LEAST_BNB_CODES = 1024

_SCALES = re.compile(r"(.*?)[._]_?scale(s|_inv|_e8m0)?")
_CODES = "_blocks", ".blocks", ".weight", "_packed", ".qdata", "_qdata", "._data"
_CODE_BITS = {"uint8": 8, "uint32": 32, "float8_e4m3fn": 8, "float8_e5m2": 8, "float4_e2m1fn": 4}
_SECOND_SCALES = "_scale_2", "_global_scale", ".per_tensor_scale", "_per_tensor_scale"
# An MX block is 32 codes of 4, 6 or 8 bits, and a block of NVFP4 is 16 codes of 4.
_MX_BITS, _NVFP4_BITS = (128, 192, 256), 64
_E8M0, _E4M3 = "float8_e8m0fnu", "float8_e4m3fn"

_HIDING = "uint8", "uint16"
_LEARNED = re.compile(r"(?<![a-z])(weights?|bias|kernel|[wb]_\d+|moment\d)(_[a-z]*_?\d\w*)?$")

_Tensors = Mapping[str, Stored]


class Doubt(NamedTuple):
    reading: Stored
    """What the tensor may be. The doubt matters only if this has NaN or Inf."""
    reason: str


def as_meant(found: list[Found]) -> list[Found]:
    return [*_as_meant([*unbundled(found)])] if any(map(_is_hint, found)) else found


def _is_hint(found: Found) -> bool:
    """Every rule here needs one of these."""
    if isinstance(found, Bundle):
        names, dtypes = " ".join(found.names), {each.format.name for each in set(found.layouts)}
        has_codes = not dtypes.isdisjoint(_HIDING)
    else:
        names, content = found
        has_codes = isinstance(content, Strided) and content.dtype in _HIDING
    return has_codes or ".absmax" in names or ".bitsandbytes__" in names


def _as_meant(entries: Sequence[Entry]) -> Iterator[Entry]:
    tensors = {name: content for name, content in entries if isinstance(content, Stored)}
    states = {name: m[1] for name in tensors if (m := _BNB_STATE.fullmatch(name))}
    packed = set(states.values())
    for name, content in entries:
        if not isinstance(content, Strided):
            yield name, content
        elif _is_column(content) and (name in packed or _has_bnb_scales(name, tensors)):
            shape = content.shape[0] * content.format.size, 1
            yield name, Strided(content.source, content.offset, FORMATS["uint8"], shape)
        elif content.dtype == "uint8" and (dtype := _scale_type(name, content, tensors)):
            yield name, _viewed(content, dtype)
        else:
            yield name, content
        if name in states and isinstance(content, Strided):
            yield from _offset(_beside(name, "nested_offset"), content)


def doubts(found: Sequence[Found]) -> dict[Stored, Doubt]:
    if not any(map(_is_hint, found)):
        return {}
    entries = list(unbundled(found))
    tensors = {name: content for name, content in entries if isinstance(content, Stored)}
    has_4_bits = any(map(_BNB_STATE.fullmatch, tensors))
    return {
        tensor: doubt
        for name, tensor in entries
        if isinstance(tensor, Strided) and (doubt := _doubt(name, tensor, tensors, has_4_bits))
    }


def _doubt(name: str, tensor: Strided, tensors: _Tensors, has_4_bits: bool) -> Doubt | None:
    if tensor.dtype == "uint8" and (stem := _SCALES.fullmatch(name)):
        if _bits_per_scale(stem[1], tensor, tensors) == _NVFP4_BITS:
            reason = "it is a scale saved as uint8, and has NaN if its format is NVFP4's E4M3"
            return Doubt(_viewed(tensor, _E4M3), reason)
        if stem[1].endswith("weight") or _has(tensors, stem[1], _CODES):
            reason = "it is a scale saved as uint8 that holds 255, which is NaN if it is E8M0"
            return Doubt(_viewed(tensor, _E8M0), reason)
    if tensor.dtype == "uint16" and _LEARNED.search(name):
        reason = (
            "it is a weight saved as uint16, and has NaN or Inf if it is bfloat16, as in Paddle"
        )
        return Doubt(_viewed(tensor, "bfloat16"), reason)
    is_like_codes = has_4_bits and _is_column(tensor) and tensor.shape[0] >= _LEAST_BNB_CODES
    if is_like_codes and name.endswith("weight"):
        return Doubt(tensor, "it may be bitsandbytes' 4-bit codes, with scales in another file")
    return None


def _has(tensors: _Tensors, stem: str, endings: Sequence[str]) -> bool:
    return any(stem + ending in tensors for ending in endings)


def _has_bnb_scales(name: str, tensors: _Tensors) -> bool:
    """A pickled parameter has its codes twice: as itself, and as the attribute ``data``."""
    return _has(tensors, name.removesuffix(".data"), _BNB_SCALES)


def _viewed(tensor: Strided, dtype: str) -> Strided:
    layout = tensor.shape, tensor.strides, tensor.swapped
    return Strided(tensor.source, tensor.offset, FORMATS[dtype], *layout)


def _scale_type(name: str, scales: Strided, tensors: _Tensors) -> str | None:
    if (stem := _SCALES.fullmatch(name)) is None:
        return None
    bits = _bits_per_scale(stem[1], scales, tensors)
    if _has(tensors, stem[1], _SECOND_SCALES):  # MX has none, but scales that are integers do.
        return _E4M3 if bits == _NVFP4_BITS else None
    return _E8M0 if bits in _MX_BITS or stem[2] == "_e8m0" else None


def _bits_per_scale(stem: str, scales: Strided, tensors: _Tensors) -> float | None:
    """Of the codes that are named after the same stem."""
    endings = ("", *_CODES) if stem.endswith("weight") else _CODES
    for codes in filter(None, (tensors.get(stem + ending) for ending in endings)):
        if codes.dtype in _CODE_BITS and (count := math.prod(scales.shape)):
            return _CODE_BITS[codes.dtype] * math.prod(codes.shape) / count
    return None


def _is_column(tensor: Strided) -> bool:
    """bitsandbytes' codes always are, in whatever float. Anything else has been dequantized."""
    is_dense = tensor.shape[1:] == (1,) and tensor.strides[0] == tensor.format.size
    return is_dense and tensor.format.kind == "float"


def _beside(state: str, attribute: str) -> str:
    if isinstance(state, MemberName):
        return MemberName.of(state.member, _beside(state.own, attribute))
    return f"{state.rpartition('.quant_state.')[0]}.{attribute}"


def _offset(name: str, state: Strided) -> Iterator[Entry]:
    """bitsandbytes keeps this one float in JSON."""
    try:
        fields = json.loads(state.source.read(state.offset, min(state.cost, _LARGEST_BNB_STATE)))
        if "nested_offset" in fields:
            value = in_memory(struct.pack("d", fields["nested_offset"]))
            yield name, Strided(value, 0, FORMATS["float64"], ())
    except (UnreadableError, ValueError, TypeError, RecursionError, struct.error):
        yield name, "the JSON in which bitsandbytes keeps it is corrupt"
