"""The command's options, from its flags, its variables, and a command that started it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...guard.settings import ACTIONS, writable
from .plan import Plan


class Option(NamedTuple):
    name: str
    metavar: str
    about: str
    least: int | None = None
    """For a whole number."""

    @property
    def flag(self) -> str:
        return f"--{self.name.replace('_', '-')}"

    @property
    def variable(self) -> str:
        return f"NANGUARD_{self.name.upper()}"


_OF_TRACE = (
    Option("stop_at_first", "", "stop at the first NaN or Inf, even if it would do no damage"),
    Option(
        "level",
        "LEVEL",
        "raise (the default) stops at the first fault; warn prints it and goes on; overflow also "
        "lists results too large for float16; all lists every op",
    ),
    Option("only_ops", "OPS", "blame only these ops, separated by commas"),
    Option("skip_ops", "OPS", "never blame these ops"),
    Option(
        "skip_phases",
        "PHASES",
        "never blame these phases: input, forward, backward, optimizer, loss or communication",
    ),
    Option("skip_tensors", "OP:NAME", "never blame these ops for tensors whose name contains NAME"),
    Option("steps", "STEPS", "trace only these steps, such as 3, 10-20 or 100-"),
)
_LOG = Option(
    "log",
    "FILE",
    "append every op's figures, for diff, or with --guard the run's history, for plot",
)
_GUARD = Option(
    "guard",
    "{raise,skip,warn}",
    "check each optimizer step in place of every op; on NaN or Inf, stop (raise), skip the "
    "update (skip) or only print (warn)",
)
_OF_GUARD = (
    Option(
        "rollbacks",
        "N",
        "with --guard, take a run that diverges back to earlier weights, at most N times",
        0,
    ),
    Option("max_consecutive", "N", "with --guard skip, stop after N skips in a row", 1),
    Option("dump_dir", "DIR", "with --guard, save the batch of a failing step in this folder"),
)
ALL = (*_OF_TRACE, _LOG, _GUARD, *_OF_GUARD)


def choose(flags: Mapping[str, Any], outer: Plan | None) -> tuple[bool, dict[str, Any]]:
    """Whether to guard, and the options for that or for tracing."""
    of_trace = [each for each in _OF_TRACE if flags[each.name] is not None]
    above = outer.options if outer and not (outer.is_guard and of_trace) else {}
    action, source = _lookup(_GUARD, flags, above)
    if action is not None and of_trace:
        raise ValueError(f"{of_trace[0].flag} is for tracing, and with {source} nothing is traced")
    for each in _OF_GUARD if action is None else ():
        if flags[each.name] is not None:
            raise ValueError(
                f"{each.flag} is for the guard, so it needs --guard raise, skip or warn"
            )

    chosen = {}
    for each in (_GUARD, *_OF_GUARD, _LOG) if action is not None else (_LOG,):
        value, origin = _lookup(each, flags, above)
        if value is not None:
            chosen[each.name] = _checked(each, value, origin)
    if chosen.get("rollbacks") and chosen["guard"] == "warn":
        rollbacks = _lookup(_OF_GUARD[0], flags, above)[1]
        raise ValueError(
            f"{rollbacks} cannot be used when {source} is warn, which lets every update through"
        )
    for each in _OF_TRACE if action is None else ():
        value, origin = _lookup(each, flags, above)
        if value is not None and origin != each.variable:  # A trace reads its own variables.
            chosen[each.name] = value
    return action is not None, chosen


def _lookup(option: Option, flags: Mapping[str, Any], above: Mapping[str, Any]) -> tuple[Any, str]:
    """The value, and where it came from. An outer command's flag beats a variable too."""
    for given in flags, above:
        if given.get(option.name) is not None:
            return given[option.name], option.flag
    return os.environ.get(option.variable, "").strip() or None, option.variable


def _checked(option: Option, value: Any, source: str) -> Any:
    text = str(value).strip().lower()
    if option is _GUARD:
        if text not in ACTIONS:
            raise ValueError(f"{source} cannot be {value!r}; choose from: {', '.join(ACTIONS)}")
        return text
    if option.least is not None:
        if not text.isdecimal() or int(text) < option.least:
            raise ValueError(
                f"{source} cannot be {value!r}; give a whole number, {option.least} or more"
            )
        return int(text)
    return str(writable(value, source, is_folder=option is not _LOG))
