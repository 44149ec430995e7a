"""The options of a trace, from arguments, our environment variables, or Paddle's."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Container, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..report import Level
from ..report.finding import Finding
from . import opnames

_PHASES = {
    name: name for name in ("input", "forward", "backward", "optimizer", "loss", "communication")
}
_PADDLE_ROLES = {
    "forward": "forward",
    "backward": "backward",
    "optimize": "optimizer",
    "rpc": "communication",
    "dist": "communication",
    "lrsched": "",
    "loss": "loss",
    "default": "",
}
_PADDLE_VARIABLES = {
    "level": "FLAGS_check_nan_inf_level",
    "skip_ops": "PADDLE_INF_NAN_SKIP_OP",
    "skip_phases": "PADDLE_INF_NAN_SKIP_ROLE",
    "skip_tensors": "PADDLE_INF_NAN_SKIP_VAR",
}
_BOOLEANS = dict.fromkeys(("1", "true", "yes", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "no", "off"), False)
NAMES = (
    "level",
    "stop_at_first",
    "only_ops",
    "skip_ops",
    "skip_phases",
    "skip_tensors",
    "steps",
    "log",
)


class Command(Protocol):
    """``nanguard run``, as the trace of one of its processes sees it."""

    message: str
    """If there is one, the command prints the findings, and the error carries this instead."""

    def found(self, finding: Finding) -> None:
        """Called at once, since the process may be killed before its trace ends."""

    def ran_eagerly(self, compiler: str) -> None:
        """The script has called something that this would have compiled."""

    def log_path(self, path: Path, rank: int | None) -> Path:
        """One that no other process of the command writes to."""


@dataclass(frozen=True)
class Options:
    level: Level
    stop_at_first: bool
    only_ops: frozenset[str]
    skip_ops: frozenset[str]
    skip_phases: frozenset[str]
    skip_tensors: tuple[tuple[str, str], ...]
    steps: tuple[Container[int], ...] | None
    log: Path | None
    paddle_format: bool
    is_silent: bool = False
    command: Command | None = None

    @classmethod
    def silent(cls) -> Options:
        """For a replay, which must neither raise nor print, whatever the environment says."""
        none: frozenset[str] = frozenset()
        return cls(Level.WARN, False, none, none, none, (), None, None, False, is_silent=True)

    @classmethod
    def parse(cls, **given: Any) -> Options:
        if unknown := sorted(set(given) - set(NAMES)):
            raise TypeError(f"{unknown[0]!r} is not an option; choose from: {', '.join(NAMES)}")
        found = {name: _lookup(name, given.get(name)) for name in (*NAMES, "format")}
        log, log_source = found["log"]
        if log is not None and not isinstance(log, (str, os.PathLike)):
            raise TypeError(f"{log_source} must be a path, not {log!r}")
        roles = _PADDLE_ROLES if found["skip_phases"][1].startswith("PADDLE") else _PHASES
        level, level_source = found["level"]
        return cls(
            Level.parse("raise" if level is None else level, level_source),
            _choice(*found["stop_at_first"], _BOOLEANS) or False,
            frozenset(map(opnames.plain, _items(*found["only_ops"]))),
            frozenset(map(opnames.plain, _items(*found["skip_ops"]))),
            frozenset(
                _choice(item, found["skip_phases"][1], roles)
                for item in _items(*found["skip_phases"])
            ),
            tuple(
                _tensor_rule(item, found["skip_tensors"][1])
                for item in _items(*found["skip_tensors"])
            ),
            _steps(*found["steps"]),
            None if log is None else Path(log).expanduser().absolute(),
            _choice(*found["format"], {"default": False, "paddle": True}) or False,
        )

    def covers_step(self, step: int) -> bool:
        return self.steps is None or any(step in span for span in self.steps)

    def skips(self, op: str, phase: str, tensor: str) -> bool:
        """Whether the user asked not to hear of this output of this op."""
        if not (self.only_ops or self.skip_ops or self.skip_phases or self.skip_tensors):
            return False
        names = {opnames.plain(op), opnames.canonical(op)}
        if phase == "backward":  # Paddle's name for it.
            names |= {f"{name}_grad" for name in names}
        if self.only_ops and not _named(self.only_ops, names):
            return True
        if _named(self.skip_ops, names) or {phase, opnames.role(op)} & self.skip_phases:
            return True
        return any(
            (rule == "*" or _named([rule], names)) and part in tensor.lower()
            for rule, part in self.skip_tensors
        )


def _named(wanted: Iterable[str], names: set[str]) -> bool:
    return any(each in names or opnames.canonical(each) in names for each in wanted)


def _lookup(name: str, value: Any) -> tuple[Any, str]:
    """The value, and where it came from."""
    if value is not None:
        return value, name
    for variable in (f"NANGUARD_{name.upper()}", _PADDLE_VARIABLES.get(name, "")):
        if text := os.environ.get(variable, "").strip():
            return text, variable
    return None, name


def _items(value: Any, source: str) -> list[str]:
    if value is None:
        return []
    parts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise TypeError(f"{source} takes names, in a list or separated by commas, not {value!r}")
    return [item for part in parts for each in part.split(",") if (item := each.strip().lower())]


def _choice(value: Any, source: str, choices: dict[str, Any]) -> Any:
    if value is None:
        return None
    if (key := str(value).strip().lower()) not in choices:
        raise ValueError(f"{source} cannot be {value!r}; choose from: {', '.join(choices)}")
    return choices[key]


def _tensor_rule(item: str, source: str) -> tuple[str, str]:
    op, _, name = (part.strip() for part in item.replace("aten::", "").partition(":"))
    if not op or not name or ":" in name:
        raise ValueError(
            f"{source} cannot be {item!r}; each item is op:name, such as 'mul:encoder.0', "
            "or *:name for any op"
        )
    return opnames.plain(op), name


def _steps(value: Any, source: str) -> tuple[Container[int], ...] | None:
    if value is None:
        return None
    if isinstance(value, range):
        return (value,)
    parts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    spans = []
    for item in _items(list(map(str, parts)), source) or [""]:
        match = re.fullmatch(r"([0-9]+)\s*(-\s*([0-9]*))?", item)
        last = match and (match[3] or (sys.maxsize if match[2] else match[1]))
        if not match or not last or int(last) < int(match[1]):
            raise ValueError(
                f"{source} cannot be {value!r}; give a step, a list or range of steps, or text "
                "such as '3', '10-20' or '100-'"
            )
        spans.append(range(int(match[1]), int(last) + 1))
    return tuple(spans)
