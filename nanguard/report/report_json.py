"""A Report as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from types import NoneType
from typing import Any

from ..devices.protocol import Stats
from .contents import Contents
from .fitting import Fit, Losses, target
from .series import Checkpoint, last_clean
from .storage import NUMBER, field, parse, stats_from_data, stats_to_data

VERSION = 1

_CHECKPOINT_FIELDS: dict[str, tuple[type, ...]] = {
    "name": (str,),
    "run": (str,),
    "step": (int, NoneType),
    "epoch": (int, NoneType),
    "ordered": (bool,),
    "verdict": (str,),
    "num_tensors": (int,),
    "num_bad": (int,),
    "largest": NUMBER,
    "first_problem": (str, NoneType),
}


def dumps(report: Contents) -> str:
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
        data["checkpoints"] = [
            {key: value for key, value in each._asdict().items() if key != "lacks" or value}
            for each in report._checkpoints
        ]
        data["last_clean"] = last_clean(report._checkpoints)
    if (fit := report._fit) is not None:
        misfits = {name: losses._asdict() for name, losses in fit.misfits.items()}
        data["fits"] = {"format": fit.format, "ok": not misfits, "tensors": misfits}
    return json.dumps(data, allow_nan=False, check_circular=False)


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
        listed = field(data, "checkpoints", list) if "checkpoints" in data else ()
        checkpoints = list(map(_checkpoint, listed))
        fit = _fit(data["fits"], tensors) if "fits" in data else None
    except ValueError as error:
        raise ValueError(f"this is not a nanguard report: {error}") from None
    found = {"tensors": tensors, "bad": bad, "unread": unread, "notes": notes}
    return found | {"ranks": ranks, "checkpoints": checkpoints, "fit": fit}


def _checkpoint(data: Any) -> Checkpoint:
    found = Checkpoint(*(field(data, key, *kinds) for key, kinds in _CHECKPOINT_FIELDS.items()))
    lacks = field(data, "lacks", list) if "lacks" in data else ()
    if not all(isinstance(each, str) for each in lacks):
        raise ValueError("'lacks' must hold strings")
    return found._replace(lacks=tuple(lacks))


def _fit(data: Any, tensors: Mapping[str, Stats]) -> Fit:
    misfits = {
        name: Losses(*(field(each, key, int) for key in Losses._fields))
        for name, each in field(data, "tensors", dict).items()
    }
    if misfits.keys() - tensors.keys():
        raise ValueError("'fits' names a tensor that is not in 'tensors'")
    return Fit(target(field(data, "format", str), "the format in 'fits'").name, misfits)
