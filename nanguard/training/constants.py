"""Non-finite values that are part of a program's set-up, and so are no incident."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..base.errors import UnreadableError, quoted
from ..checks import stats
from ..report.log import log
from ..report.render.document import Line
from ..tensors import frameworks, nest
from .recording import Recording
from .state import Rerun
from .values import Named, leaves

_MOST_NAMED = 3
_STAND_IN = 112.0  # Every float type holds it exactly.


def note(names: Iterable[str], since: str) -> None:
    names = list(names)
    if names and not frameworks.rank():
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        shown = ", ".join(map(quoted, names[:_MOST_NAMED])) + more
        log([Line(f"{shown} held NaN or Inf {since}. That is no incident until it does harm.")])


class _Constant(NamedTuple):
    value: float
    argument: str


class StateConstants:
    """The 0-d Infs that a step is given at its first call and hands back, as a best loss so far."""

    def __init__(self) -> None:
        self.arguments: dict[str, float] = {}
        self.results: set[str] = set()
        """Those that came back from the last call."""
        self._known: dict[str, _Constant] | None = None
        """By the name of the result. A first call that fails settles nothing."""
        self._given: Named = {}

    def begin(self, recording: Recording) -> None:
        """Before the call, which may donate its arguments."""
        if self._known is None:
            self._given = leaves(recording.originals())
            self.arguments = _infinities(self._given)

    def removed_from(self, bad: Named, result: Any, recording: Recording, rerun: Rerun) -> Named:
        if self._known is None:
            found = self._find(leaves({"result": result}), bad, recording, rerun)
            self.results, self._given = set(found), {}
            if bad.keys() <= found.keys():
                self._known = found
                note(found, "from the first call")
        else:
            values = _infinities({name: bad[name] for name in bad.keys() & self._known.keys()})
            self.results = {n for n, value in values.items() if self._holds(n, value, recording)}
        return {name: value for name, value in bad.items() if name not in self.results}

    def _holds(self, name: str, value: float, recording: Recording) -> bool:
        """Once it has been finite, it must be handed in again, as in a state that is made anew."""
        assert self._known is not None
        constant = self._known[name]
        if value != constant.value or name in self.results:
            return value == constant.value
        return _number(leaves(recording.originals()).get(constant.argument)) == value

    def _find(
        self, returned: Named, bad: Named, recording: Recording, rerun: Rerun
    ) -> dict[str, _Constant]:
        found: dict[str, _Constant] = {}
        doubtful: dict[str, _Constant] = {}
        for name, value in _infinities(returned).items() if self.arguments else ():
            alike = [argument for argument, given in self.arguments.items() if given == value]
            sure = next((each for each in alike if self._is_same(each, name, returned)), None)
            if sure is not None:
                found[name] = _Constant(value, sure)
            elif alike and name in bad:
                named = (each for each in alike if _last(each) == _last(name))
                doubtful[name] = _Constant(value, next(named, alike[0]))
        if not doubtful:
            return found
        if (again := rerun(_with_stand_ins(recording))) is not None:
            returned = leaves({"result": again})
            return found | {
                name: each
                for name, each in doubtful.items()
                if _number(returned.get(name)) == math.copysign(_STAND_IN, each.value)
            }
        # A Python number is a setting, such as a limit, and what is Inf beside it may be the loss.
        arrays = [name for name in self.arguments if hasattr(self._given[name], "shape")]
        can_pair = len(doubtful) + len(found) <= len(arrays)
        return found | {
            name: each
            for name, each in doubtful.items()
            if can_pair or _last(name) == _last(each.argument)
        }

    def _is_same(self, argument: str, result: str, returned: Named) -> bool:
        """It is the very object, or is at its old place in a state that has come back whole."""
        if self._given[argument] is returned[result]:
            return True
        holder, dot, path = argument.partition(".")
        # A state often has room for the last loss, which each step fills anew.
        if not (path and result.endswith(dot + path)) or _last(result) == "loss":
            return False
        place = result.removesuffix(dot + path)
        inside = (
            name.removeprefix(holder) for name in self._given if name.startswith(holder + dot)
        )
        return all(place + tail in returned for tail in inside)


def _with_stand_ins(recording: Recording) -> Recording:
    """What comes back unchanged will be the stand-in, and what is computed will not."""

    def finite(value: Any) -> Any:
        if not math.isinf(number := _number(value)):
            return value
        is_array = hasattr(value, "clip")
        return value.clip(-_STAND_IN, _STAND_IN) if is_array else math.copysign(_STAND_IN, number)

    changed = copy.copy(recording)
    changed.args, changed.kwargs = nest.mapped((recording.args, recording.kwargs), finite)
    return changed


def _infinities(named: Named) -> dict[str, float]:
    return {name: number for name, leaf in named.items() if math.isinf(number := _number(leaf))}


def _number(value: Any) -> float:
    """Of a real 0-d tensor or a float. For anything else it is NaN, which equals nothing."""
    if isinstance(value, float):
        return value
    if frameworks.adapter_for(type(value)) is None or getattr(value, "ndim", None) != 0:
        return math.nan
    try:
        return float(value.item()) if "float" in stats(value).dtype else math.nan
    except (UnreadableError, TypeError):
        return math.nan


def _last(name: str) -> str:
    """The last part of a name. A position says nothing."""
    last = name.rpartition(".")[2]
    return name if last.isdecimal() else last
