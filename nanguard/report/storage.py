"""What all that we store has: strict JSON with a version, and a write that is whole or absent."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import NoneType
from typing import Any

from ..devices.protocol import Stats

_DRAFT = ".writing-nanguard-"

NUMBER = (int, float, NoneType)
_STATS_FIELDS: dict[str, tuple[type, ...]] = {
    "dtype": (str,),
    "shape": (list,),
    "device": (str,),
    "numel": (int,),
    "num_nan": (int,),
    "num_inf": (int,),
    "num_zero": (int,),
    "min": NUMBER,
    "max": NUMBER,
    "mean": NUMBER,
    "first_bad": (list, NoneType),
}
_values_of = operator.attrgetter(*_STATS_FIELDS)


def parse(text: str | bytes | Mapping[str, Any], what: str, newest: int) -> Mapping[str, Any]:
    """A JSON object of a version that we can read."""
    try:
        if isinstance(text, str):
            text = text.removeprefix("\N{ZERO WIDTH NO-BREAK SPACE}")
        data = text if isinstance(text, Mapping) else json.loads(text, parse_constant=_refuse)
        version = field(data, "version", int)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not a nanguard {what}: {error}") from None
    if not 1 <= version <= newest:
        raise ValueError(
            f"this {what} has format version {version}, and this nanguard reads up to version "
            f"{newest}; upgrade nanguard"
        )
    return data


def _refuse(constant: str) -> None:
    raise ValueError(f"strict JSON has no {constant}")


def field(data: Any, key: str, *kinds: type) -> Any:
    if not isinstance(data, Mapping) or key not in data:
        raise ValueError(f"it has no {key!r}")
    if type(data[key]) not in kinds:
        raise ValueError(f"its {key!r} is a {type(data[key]).__name__}")
    return data[key]


def stats_to_data(stats: Stats) -> dict[str, Any]:
    return dict(zip(_STATS_FIELDS, _values_of(stats), strict=True))


def stats_from_data(data: Any) -> Stats:
    values = [field(data, name, *kinds) for name, kinds in _STATS_FIELDS.items()]
    if not all(type(n) is int for value in values if isinstance(value, list) for n in value):
        raise ValueError("a shape or an index is not made of whole numbers")
    fields: list[Any] = [tuple(value) if isinstance(value, list) else value for value in values]
    return Stats(*fields)


@contextlib.contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """A private folder inside ``folder``, in which to write what is then renamed into place."""
    with tempfile.TemporaryDirectory("", _DRAFT, folder, ignore_cleanup_errors=True) as private:
        yield Path(private)


def is_draft(folder: Path) -> bool:
    """One of ours, which a kill may have left behind."""
    if folder.name.startswith(_DRAFT):
        return True
    try:  # Those of the first release can be told from a user's folder only by their content.
        return folder.name.startswith(".writing-") and os.listdir(folder) == ["incident"]
    except OSError:
        return False
