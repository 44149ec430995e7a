"""safetensors: an 8-byte length, a JSON header of that length, then the tensors end to end."""

from __future__ import annotations

import itertools
import json
import math
import operator
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS
from ..bundles import MOST_IN_A_BUNDLE, Bundle, Found
from ..stored import Stored, Strided, packed
from ..stream import Source
from .context import Context
from .pickled import is_named_for_paddle

LARGEST_HEADER = 100_000_000  # The format's own limit.

DTYPES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
_METADATA = "__metadata__"
_PIECE = 1 << 15
_BETWEEN = re.compile(r'\}, ?(?=")')
_KEYS = "dtype", "shape", "data_offsets"
_SWAPPED = sys.byteorder != "little"
_PADDLE = "pd", "paddle"

_Spec = tuple[int, int, str, str, tuple[int, ...]]


def matches(head: bytes) -> bool:
    # A length that is not absurd keeps text and pickles with a brace there from matching.
    return head[5:8] == bytes(3) and head[8:].lstrip()[:1] == b"{"


def read(stream: Source, context: Context) -> Iterator[Found]:
    start, specs, writer = _header(stream)
    # NumPy has no bfloat16, so Paddle hands it over as uint16, a type that Paddle itself lacks.
    renamed = {"U16": "BF16"} if writer in _PADDLE or is_named_for_paddle(context) else {}
    covered, problem = 0, None
    for first in range(0, len(specs), MOST_IN_A_BUNDLE):
        some = specs[first : first + MOST_IN_A_BUNDLE]
        if some[0][0] == covered and not renamed and (bundle := _bundle(stream, start, some)):
            covered = some[-1][1]
            yield bundle
            continue
        for begin, end, name, dtype, shape in some:
            if start + end > stream.size:
                stream.require(start + max(spec[1] for spec in specs))
            if begin > covered:
                problem = f"its header accounts for no tensor at bytes {covered:,} to {begin:,}"
            elif begin < covered and begin < end:
                problem = f"its header gives {name!r} the same bytes as another tensor"
            covered = max(covered, end)
            yield (
                name,
                _tensor(stream, start + begin, end - begin, renamed.get(dtype, dtype), shape),
            )
    if start + covered < stream.size:
        problem = f"it has {stream.size - start - covered:,} bytes after its last tensor"
    if problem:
        raise UnreadableError(problem)


def _bundle(stream: Source, start: int, specs: list[_Spec]) -> Bundle | None:
    """If they are plain tensors that lie end to end within the file."""
    begins, ends, names, dtypes, shapes = zip(*specs, strict=True)
    if begins[1:] != ends[:-1] or start + ends[-1] > stream.size:
        return None
    kinds = list(zip(dtypes, shapes, map(operator.sub, ends, begins), strict=True))
    layouts = {}
    for dtype, shape, size in set(kinds):
        try:
            tensor = _tensor(stream, start, size, dtype, shape)
        except UnreadableError:
            return None
        if not isinstance(tensor, Strided):
            return None
        layouts[dtype, shape, size] = tensor.layout
    offsets = [start + begin for begin in begins]
    return Bundle(stream, names, offsets, list(map(layouts.__getitem__, kinds)))


def read_header(stream: Source) -> tuple[int, list[_Spec]]:
    """Where the data starts, and each tensor in the order of its bytes."""
    return _header(stream)[:2]


def _header(stream: Source) -> tuple[int, list[_Spec], object]:
    """Also the framework that the file says it is for."""
    length = int.from_bytes(stream.read(0, 8), "little")
    if length > LARGEST_HEADER:
        raise UnreadableError(
            f"its header claims {length:,} bytes; the limit is {LARGEST_HEADER:,}"
        )
    try:
        text = stream.read(8, length).decode()
        specs, metadata = _in_pieces(text) or _at_once(text)
    except UnreadableError:
        raise
    except (ValueError, RecursionError) as error:
        raise UnreadableError(f"its safetensors header is corrupt: {error}") from None
    specs.sort()
    return 8 + length, specs, metadata.get("format") if type(metadata) is dict else None


def _at_once(text: str) -> tuple[list[_Spec], object]:
    header = json.loads(text, object_pairs_hook=_without_repeats)
    metadata = header.pop(_METADATA, None)
    if (specs := _specs(header)) is None:
        name = next(name for name, spec in header.items() if _specs({name: spec}) is None)
        raise UnreadableError(f"its safetensors header is corrupt at {name!r}")
    return specs, metadata


def _in_pieces(text: str) -> tuple[list[_Spec], object] | None:
    """The same, without holding three objects for every tensor at once. ``None`` if it fails.

    A cut that is not between two tensors leaves a piece that is not JSON.
    """
    specs: list[_Spec] = []
    metadata, start = [], 0
    while not start or start < len(text):
        cut = _BETWEEN.search(text, start + _PIECE)
        piece = text[start : cut.start() + 1] + "}" if cut else text[start:]
        try:
            header = _parsed("{" + piece if start else piece)
        except (ValueError, RecursionError):
            return None
        if _METADATA in header:
            metadata.append(header.pop(_METADATA))
        if (own := _specs(header)) is None:
            return None
        specs += own
        start = cut.end() if cut else len(text)
    if len(metadata) > 1 or len(set(map(operator.itemgetter(2), specs))) < len(specs):
        return None
    return specs, metadata[0] if metadata else None


def _specs(header: dict[str, Any]) -> list[_Spec] | None:
    """``None`` if any is corrupt. Each test takes a whole column, as there may be a million."""
    if not header:
        return []
    try:
        dtypes, shapes, places = (
            list(map(operator.itemgetter(key), header.values())) for key in _KEYS
        )
        begins, ends = zip(*places, strict=True)
    except (KeyError, TypeError, ValueError):
        return None
    if not (_are(str, dtypes) and _are(list, shapes) and max(map(len, shapes)) <= 64):
        return None
    extents = [0, *itertools.chain.from_iterable(shapes)]
    if not _are(int, itertools.chain(extents, begins, ends)) or any(map(operator.gt, begins, ends)):
        return None
    if min(min(extents), min(begins)) < 0 or max(max(extents), max(ends)) >= 2**63:
        return None
    return list(zip(begins, ends, header, dtypes, map(tuple, shapes), strict=True))


def _are(kind: type, values: Iterable[Any]) -> bool:
    return set(map(type, values)) == {kind}


def _parsed(text: str) -> Any:
    """A hook doubles the time, and no name can occur twice if each colon has a name of its own."""
    header = json.loads(text)
    values = header.values()
    if _are(dict, values) and text.count(":") == len(header) + sum(map(len, values)):
        return header
    return json.loads(text, object_pairs_hook=_without_repeats)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name occurs twice")
    return found


def _tensor(
    stream: Source, offset: int, size: int, dtype: str, shape: tuple[int, ...]
) -> Stored | str:
    fmt = FORMATS.get(DTYPES.get(dtype, ""))
    if fmt is None:
        return f"it has an unknown dtype, {dtype}"
    bits = _PACKED_BITS.get(dtype, 8 * fmt.size)
    if math.prod(shape) * bits != 8 * size:
        return f"its shape {list(shape)} of {dtype} does not match its {size:,} bytes"
    if dtype in _PACKED_BITS:
        return packed(Strided(stream, offset, FORMATS["uint8"], (size,)), fmt, bits, shape)
    return Strided(stream, offset, fmt, shape, None, _SWAPPED)
