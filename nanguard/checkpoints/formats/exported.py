"""torch.export's zip: raw storages, and JSON that says which weights and constants they hold."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from ...base.errors import UnreadableError
from ...devices.formats import FORMATS
from ...tensors.nest import join
from .. import limits
from ..archive import Archive
from ..pickle.unpickling import sizes
from ..stored import Entry, Strided
from ..stream import Source
from ..zip_directory import Listed
from .context import Context

MARKER = "archive_format"

_CONFIG = re.compile(r"(data/(weights|constants)/)([^/]+)_\2_config\.json")
_PROGRAM = re.compile(r"models/([^/]+)\.json")
# Sample inputs give only shapes, and are often made with torch.empty.
_UNCHECKED = re.compile(r"data/sample_inputs/|models/[^/]+\.json$|\.data/")
_DTYPES = {
    **dict(enumerate(["uint8", "int8", "int16", "int32", "int64"], 1)),
    **dict(enumerate(["float16", "float32", "float64"], 6)),
    **dict(enumerate(["complex32", "complex64", "complex128", "bool", "bfloat16"], 9)),
    **dict(enumerate(["uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"], 28)),
    **dict(enumerate(["float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"], 32)),
}
_STRIDED = 7


def read(archive: Archive, folder: str, order: str, context: Context) -> Iterator[Entry]:
    members = {info.filename.removeprefix(folder): info for info in archive.members}
    configs = [match for name in members if (match := _CONFIG.fullmatch(name))]
    models = {match[1] for name in members if (match := _PROGRAM.fullmatch(name))}
    for model in sorted(models):  # torch 2.8 has one pickle in place of the JSON.
        if not members.keys() & {
            f"data/weights/{model}{e}" for e in (".pt", "_weights_config.json")
        }:
            raise UnreadableError(f"it is from torch.export, and lacks the weights of {model!r}")
    payloads = _Payloads(archive, members, order != sys.byteorder, context)
    for config in configs:
        prefix = config[3] if len(models) > 1 else ""
        for name, about in _config(payloads.source(config[0])).items():
            try:
                for inner, content in payloads.entries(config[1], about):
                    yield join(join(prefix, name), inner), content
            except UnreadableError as error:
                yield join(prefix, name), error.reason
    others = (k for k in members if k not in payloads.used and not _UNCHECKED.match(k))
    yield from context.members(archive.as_members(members[name] for name in others))


def _config(source: Source) -> dict[str, Any]:
    if source.size > limits.LARGEST_HEADER:
        raise UnreadableError(f"its list of weights is over the limit of {limits.LARGEST_HEADER:,}")
    try:
        return dict(json.loads(source.head(source.size))["config"].items())
    except UnreadableError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise UnreadableError(
            "it is from torch.export, and its list of weights is corrupt"
        ) from None


class _Payloads:
    def __init__(
        self, archive: Archive, members: dict[str, Listed], swapped: bool, context: Context
    ) -> None:
        self._archive, self._members = archive, members
        self._swapped, self._context = swapped, context
        self.used: dict[str, Source | None] = {}
        self._made: dict[tuple[Any, ...], Strided] = {}

    def source(self, name: str) -> Source:
        if name not in self._members:
            raise UnreadableError("its storage is missing from the archive")
        if (source := self.used.setdefault(name, None)) is None:
            source = self.used[name] = self._archive.direct(self._members[name])
        return source

    def entries(self, folder: str, about: Any) -> Iterator[Entry]:
        match about:
            case {"path_name": str(path), "use_pickle": True}:
                source = self._context.spool.seekable(self.source(folder + path))
                yield from self._context.nested(source)
            case {"path_name": str(path), "tensor_meta": meta, "is_param": bool(is_parameter)}:
                tensor = self._tensor(self.source(folder + path), meta)
                tensor.is_parameter |= is_parameter
                yield "", tensor
            case _:
                raise _corrupt()

    def _tensor(self, source: Source, meta: Any) -> Strided:
        """Tied weights give one object, which is then measured once."""
        try:
            code, layout = int(meta["dtype"]), meta["layout"]
            shape, steps = (sizes([n["as_int"] for n in meta[k]]) for k in ("sizes", "strides"))
            (offset,) = sizes([meta["storage_offset"]["as_int"]])
        except (TypeError, KeyError, ValueError, OverflowError):
            raise _corrupt() from None
        if code not in _DTYPES:
            raise UnreadableError(f"it has an unknown dtype, number {code} of torch.export")
        if layout != _STRIDED or len(shape) != len(steps):
            raise _corrupt()
        if not source.size and 0 not in shape:
            raise UnreadableError("it was exported as a fake or meta tensor, and has no values")
        fmt = FORMATS[_DTYPES[code]]
        key = source, offset * fmt.size, fmt, shape, tuple(fmt.size * step for step in steps)
        if key not in self._made:
            self._made[key] = Strided(*key, self._swapped)
        return self._made[key]


def _corrupt() -> UnreadableError:
    return UnreadableError("its record in torch.export's list is corrupt, or of an unknown form")
