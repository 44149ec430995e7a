"""A consolidated TensorDict, which keeps all its tensors in one tensor of bytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS
from ...tensors.nest import join
from ..stored import Stored, Strided
from ..stream import Window
from .records import Record
from .unpickling import fields, malformed, sizes

CONSOLIDATED = "tensordict._reductions._rebuild_tensordict_files_consolidated"

_OWN_KEYS = "leaves", "cls", "cls_metadata", "non_tensors"
_MOST_LEVELS = 100_000
"""Also what ends a pickle that holds itself."""
_LONGEST_NAME = 2000


def children(metadata: Any, storage: Stored | None) -> Iterator[tuple[str, Any]]:
    if not isinstance(storage, Strided) or storage.dtype != "uint8" or storage.strides != (1,):
        raise malformed()
    waiting = [("", metadata)]
    for prefix, level in waiting:
        known = fields(level)
        if len(waiting) > _MOST_LEVELS or type(known.get("leaves")) is not Record:
            raise malformed()
        for name, leaf in fields(known["leaves"]).items():
            try:
                tensor: Any = _leaf(leaf, storage)
            except UnreadableError as error:
                tensor = error
            yield join(prefix, name), tensor
        yield prefix, known.get("non_tensors")
        inner = (key for key in known if key not in _OWN_KEYS)
        waiting += [(join(prefix, key)[:_LONGEST_NAME], known[key]) for key in inner]


def _leaf(leaf: Any, storage: Strided) -> Strided:
    match leaf:
        case (str(dtype), shape, start, stop, *_):
            start, stop = sizes((start, stop))
        case _:
            raise malformed()
    if (fmt := FORMATS.get(dtype.removeprefix("torch."))) is None:
        raise UnreadableError(f"it has an unknown dtype, {dtype}")
    if not start <= stop <= storage.shape[0]:
        raise malformed()
    data = Window(storage.source, storage.offset + start, stop - start)
    return Strided(data, 0, fmt, sizes(shape))
