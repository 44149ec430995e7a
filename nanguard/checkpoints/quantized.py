"""What quantization libraries save under a dtype that is not its own."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Container, Iterator, Sequence

from ..base.errors import UnreadableError
from ..devices.formats import FORMATS
from ..devices.protocol import Stats
from .stored import Entry, Strided
from .stream import in_memory

_BNB_STATE = re.compile(r"(.*)\.quant_state\.bitsandbytes__[nf][fp]4")
_LARGEST_BNB_STATE = 4096
_WEIGHT_SCALE = re.compile(r"weight[._]_?scale(s|_inv|_e8m0)?$")
_SCALES = re.compile(r"(.*)[._]scales?")
_SCALED = ("_blocks", ".blocks", ".weight", ".qdata")
_E8M0_NAN = 255


def with_bitsandbytes_undone(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Its 4-bit codes may be packed into floats, and it keeps one float in JSON."""
    states = {name: m[1] for name, _ in entries if (m := _BNB_STATE.fullmatch(name))}
    packed = set(states.values())
    for name, content in entries:
        if name in packed and isinstance(content, Strided):
            content = _as_bytes(content)
        yield name, content
        if name in states and isinstance(content, Strided):
            yield from _offset(f"{states[name]}.nested_offset", content)


def _as_bytes(codes: Strided) -> Strided:
    """Codes are always one column. Anything else has been dequantized."""
    if codes.shape[1:] != (1,) or codes.strides[0] != codes.format.size:
        return codes
    shape = codes.shape[0] * codes.format.size, 1
    return Strided(codes.source, codes.offset, FORMATS["uint8"], shape)


def _offset(name: str, state: Strided) -> Iterator[Entry]:
    try:
        fields = json.loads(state.source.read(state.offset, min(state.cost, _LARGEST_BNB_STATE)))
        if "nested_offset" in fields:
            value = in_memory(struct.pack("d", fields["nested_offset"]))
            yield name, Strided(value, 0, FORMATS["float64"], ())
    except (UnreadableError, ValueError, TypeError, RecursionError, struct.error):
        yield name, "the JSON in which bitsandbytes keeps it is corrupt"


def doubt(name: str, stats: Stats, others: Container[str]) -> str | None:
    """MX formats often save their E8M0 scales as uint8, and only the name hints at that."""
    if stats.dtype != "uint8" or stats.max != _E8M0_NAN:
        return None
    stem = _SCALES.fullmatch(name)
    if _WEIGHT_SCALE.search(name) or (stem and any(stem[1] + end in others for end in _SCALED)):
        return "it is a scale saved as uint8 that holds 255, which is NaN if its format is E8M0"
    return None
