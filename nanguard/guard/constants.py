"""Non-finite values that are part of a program's set-up, and so are no incident."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .. import frameworks, nest
from ..errors import quoted
from ..report.document import Line
from ..report.log import log
from .subject import Named, bad_tally

_MOST_NAMED = 3


def note(names: Iterable[str], since: str) -> None:
    names = list(names)
    if names and not frameworks.rank():
        more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
        shown = ", ".join(map(quoted, names[:_MOST_NAMED])) + more
        log([Line(f"{shown} held NaN or Inf {since}. That is no incident until it does harm.")])


class _Infinity(NamedTuple):
    value: float
    holder: Any


class StateConstants:
    """The 0-d Infs that a step is given at its first call and hands back, as a best loss so far."""

    def __init__(self) -> None:
        self.arguments: dict[str, float] = {}
        self.results: dict[str, float] = {}
        """Those that came back from the last call."""
        self._is_first, self._noted = True, set[str]()
        self._given: dict[str, _Infinity] | None = None

    def begin(self, arguments: Callable[[], Named]) -> None:
        """Before the call, which may donate its arguments."""
        self._given = None
        if self._is_first:
            self._is_first, self._given = False, _infinities(arguments())
            self.arguments = {name: each.value for name, each in self._given.items()}

    def removed_from(
        self,
        bad: Named,
        result: Any,
        arguments: Callable[[], Named],
        is_computed: Callable[[Named], bool],
    ) -> Named:
        """``bad`` is of ``result``. ``is_computed`` asks a replay, where no name can tell."""
        found = _infinities(bad) if self.arguments else {}
        kept = {n: x.value for n, x in found.items() if self.results.get(n) == x.value}
        if new := {name: each for name, each in found.items() if name not in kept}:
            given = _infinities(arguments()) if self._given is None else self._given
            given = {n: x for n, x in given.items() if self.arguments.get(n) == x.value}
            kept |= _handed_back(given, new, kept, lambda names: is_computed(_only(bad, names)))
        # One whose name excuses it, as "best" does, is not among the bad ones.
        first = _infinities({"result": result}) if self._given else {}
        excused = [name for name in first if any(_rhyme(each, name) for each in self.arguments)]
        note(sorted({*kept, *excused} - self._noted), "from the first call")
        self._noted.update(kept, excused)
        self.results = kept
        return _only(bad, bad.keys() - kept.keys())


def _handed_back(
    given: dict[str, _Infinity],
    returned: dict[str, _Infinity],
    known: dict[str, float],
    is_computed: Callable[[list[str]], bool],
) -> dict[str, float]:
    """Each argument accounts for one result. ``known`` have been accounted for already."""
    spare, matched, unsure = dict(given), {}, []
    for name, each in returned.items():
        alike = (n for n, x in spare.items() if x.value == each.value)
        same = next((n for n in alike if spare[n].holder is each.holder or _rhyme(n, name)), None)
        if same is None:
            unsure.append(name)
        else:
            matched[name] = spare.pop(same).value
    left = [each.value for each in spare.values()]
    needed = [*known.values(), *(returned[name].value for name in unsure)]
    if unsure and all(needed.count(v) <= left.count(v) for v in needed) and not is_computed(unsure):
        matched |= {name: returned[name].value for name in unsure}
    return matched


def _rhyme(argument: str, result: str) -> bool:
    """Whether they end in the same name. A position says nothing."""
    last = argument.rpartition(".")[2]
    return last == result.rpartition(".")[2] and not last.isdecimal()


def _infinities(named: Named) -> dict[str, _Infinity]:
    found = {}
    for leaf in nest.walk(named, enter_iterators=False):
        is_scalar = leaf.adapter is not None and not len(getattr(leaf.value, "shape", ()))
        if is_scalar and (tally := bad_tally(leaf.value)) is not None and not tally.nan:
            found[leaf.name] = _Infinity(math.inf if tally.pos_inf else -math.inf, leaf.value)
    return found


def _only(named: Named, names: Iterable[str]) -> Named:
    wanted = set(names)
    return {name: value for name, value in named.items() if name in wanted}
