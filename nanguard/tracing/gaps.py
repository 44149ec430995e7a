"""What a trace could not follow, because a tracer failed or a framework lacks what it needs."""

from __future__ import annotations

import contextlib
import dataclasses

from ..base import stack
from ..base.failures import problem_of
from ..base.private import Unsupported
from ..report.finding import Event, Finding
from ..report.render.summary import plural
from .causes import Cause, Code

_MOST_KEPT = 64
_MOST_CANDIDATES = 3
_CURE = "try a newer nanguard, and report this if it does the same"


class Gaps:
    def __init__(self) -> None:
        self.events: dict[tuple[str, str | None, int | None], Event] = {}

    def add(self, op: str, error: Exception, step: int) -> None:
        what, line = str(error), None
        if not isinstance(error, Unsupported):
            what = f"{op} ran untraced, because {_reason(error)}"
            with contextlib.suppress(Exception):  # This may be what failed.
                site = stack.here(op)
                line = site.line or site.inside
        file, number = line or (None, None)
        if len(self.events) < _MOST_KEPT:
            event = Event(what, op, "forward", None, file, number, step)
            self.events.setdefault((what, file, number), event)

    def summary(self) -> str:
        """One message for them all, or none."""
        if not self.events:
            return ""
        first, *others = self.events.values()
        more = f"; and {plural(len(others), 'other gap')}" if others else ""
        return f"the trace is incomplete, and may have missed a bad value: {first}{more}"

    def qualified(self, finding: Finding) -> Finding:
        """A bad value that seems to come from nowhere may have come from a gap."""
        if not self.events or finding.op != "input":
            return finding
        return dataclasses.replace(
            finding,
            code=Code.UNTRACED.value,
            cause=f"not known, since part of the program ran untraced. If that did not make it, "
            f"then {finding.cause}",
            hint=f"pass the data to nanguard.check. If that is clean, {_CURE}",
            candidates=(*finding.candidates, *list(self.events.values())[:_MOST_CANDIDATES]),
        )


def cause_of(op: str, error: Exception) -> Cause:
    """For a bad value in the result of an op that could not be traced."""
    return Cause(
        Code.UNTRACED,
        f"not known: {op} ran untraced, and may have made it or only passed it on. This is because "
        f"{_reason(error)}",
        f"pass its inputs to nanguard.check, to see which; or {_CURE}",
    )


def _reason(error: Exception) -> str:
    if isinstance(error, Unsupported):
        return str(error)
    return f"nanguard failed on it with {problem_of(error)}"
