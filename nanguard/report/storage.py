"""A Report as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import NoneType
from typing import TYPE_CHECKING, Any

from ..protocol import Stats
from .fitting import Fit, Losses, target
from .series import Checkpoint, last_clean

if TYPE_CHECKING:
    from .report import Report

VERSION = 1

_NUMBER = (int, float, NoneType)
_STATS_FIELDS: dict[str, tuple[type, ...]] = {
    "dtype": (str,),
    "shape": (list,),
    "device": (str,),
    "numel": (int,),
    "num_nan": (int,),
    "num_inf": (int,),
    "num_zero": (int,),
    "min": _NUMBER,
    "max": _NUMBER,
    "mean": _NUMBER,
    "first_bad": (list, NoneType),
}
_CHECKPOINT_FIELDS: dict[str, tuple[type, ...]] = {
    "name": (str,),
    "run": (str,),
    "step": (int, NoneType),
    "epoch": (int, NoneType),
    "ordered": (bool,),
    "verdict": (str,),
    "num_tensors": (int,),
    "num_bad": (int,),
    "largest": _NUMBER,
    "first_problem": (str, NoneType),
}


def dumps(report: Report) -> str:
    data = {
        "version": VERSION,
        "ok": report.ok,
        "tensors": {name: stats_to_data(stats) for name, stats in report.items()},
        "bad": list(report.bad),
        "unread": dict(report.unread),
        "notes": dict(report.notes),
    }
    if report.ranks:
        data["ranks"] = dict(report.ranks)
    if report._checkpoints:
        data["checkpoints"] = [each._asdict() for each in report._checkpoints]
        data["last_clean"] = last_clean(report._checkpoints)
    if (fit := report._fit) is not None:
        misfits = {name: losses._asdict() for name, losses in fit.misfits.items()}
        data["fits"] = {"format": fit.format, "ok": not misfits, "tensors": misfits}
    return json.dumps(data, allow_nan=False)


def loads(text: str | bytes | Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a Report."""
    data = parse(text, "report", VERSION)
    try:
        tensors = {name: stats_from_data(s) for name, s in field(data, "tensors", dict).items()}
        bad, unread = field(data, "bad", list), field(data, "unread", dict)
        notes = field(data, "notes", dict) if "notes" in data else {}
        by_name = field(data, "ranks", dict) if "ranks" in data else {}
        ranks = {name: tuple(field(by_name, name, list)) for name in by_name}
        if not all(isinstance(each, str) for each in [*bad, *unread.values(), *notes.values()]):
            raise ValueError("'bad', 'unread' and 'notes' must hold strings")
        if missing := [name for name in bad if name not in tensors]:
            raise ValueError(f"{missing[0]!r} is in 'bad' but not in 'tensors'")
        if field(data, "ok", bool) != (not bad and not unread):
            raise ValueError("'ok' disagrees with 'bad' and 'unread'")
        checkpoints = [
            Checkpoint(*(field(each, key, *kinds) for key, kinds in _CHECKPOINT_FIELDS.items()))
            for each in (field(data, "checkpoints", list) if "checkpoints" in data else ())
        ]
        fit = _fit(data["fits"], tensors) if "fits" in data else None
    except ValueError as error:
        raise ValueError(f"this is not a nanguard report: {error}") from None
    found = {"tensors": tensors, "bad": bad, "unread": unread, "notes": notes}
    return found | {"ranks": ranks, "checkpoints": checkpoints, "fit": fit}


def _fit(data: Any, tensors: Mapping[str, Stats]) -> Fit:
    misfits = {
        name: Losses(*(field(each, key, int) for key in Losses._fields))
        for name, each in field(data, "tensors", dict).items()
    }
    if misfits.keys() - tensors.keys():
        raise ValueError("'fits' names a tensor that is not in 'tensors'")
    return Fit(target(field(data, "format", str), "the format in 'fits'").name, misfits)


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
    return {name: getattr(stats, name) for name in _STATS_FIELDS}


def stats_from_data(data: Any) -> Stats:
    values = [field(data, name, *kinds) for name, kinds in _STATS_FIELDS.items()]
    if not all(type(n) is int for value in values if isinstance(value, list) for n in value):
        raise ValueError("a shape or an index is not made of whole numbers")
    fields: list[Any] = [tuple(value) if isinstance(value, list) else value for value in values]
    return Stats(*fields)
