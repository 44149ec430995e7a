"""Builds a Report, tensor by tensor."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, cast

from ..base.errors import UnreadableError
from ..devices.protocol import Buffer, Stats, Tally, dense_strides
from ..tensors import deliberate
from ..tensors.adapter import Role
from ..tensors.measure import Measurement, Nearby, any_nonfinite, measure, of_buffer
from ..tensors.nest import Leaf, join
from ..tensors.views import Shard, View
from .fitting import Fit
from .report import Report
from .series import Checkpoint

Skip = str | Iterable[str]
Matches = Callable[[str], object]
UNNAMED = "tensor"
_MOST_NEARBY = 3


def skipper(skip: Skip) -> Matches | None:
    """Tests a name. A pattern covers the names that it matches, and all beneath them."""
    patterns = (
        [skip] if isinstance(skip, str) else list(skip) if isinstance(skip, Iterable) else [skip]
    )
    if not patterns:
        return None
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip takes name patterns such as '*.mask', not {pattern!r}")
    # A name with brackets in it must also match itself.
    globs = [g for pattern in patterns for g in (pattern, pattern.replace("[", "[[]"))]
    return re.compile(
        "|".join(fnmatch.translate(g + end) for g in globs for end in ("", "[./:]*"))
    ).match


class _Waiting(NamedTuple):
    name: str
    view: View
    role: Role
    shard: Shard | None
    known: Tally | None


def _tally(stats: Stats, view: View, role: Role) -> Tally | None:
    """``Stats`` does not tell the signs of Inf, which matter where it may be deliberate."""
    if not isinstance(view, Buffer) or (view.format.name, view.shape) != (stats.dtype, stats.shape):
        return None
    if stats.num_inf and not stats.num_nan and role is not Role.PLAIN:
        return None
    first = stats.first_bad
    place = None if first is None else sum(map(int.__mul__, first, dense_strides(stats.shape, 1)))
    counts = stats.numel, stats.num_nan, stats.num_inf, 0, stats.num_zero
    return Tally(*counts, stats.min, stats.max, stats.mean, place)


class ReportBuilder:
    """Tensors wait here, so that a backend gets them all in one call."""

    def __init__(self, skip: Skip, strict: bool, *, for_ranks: bool = False) -> None:
        self.shards: dict[str, Shard] | None = {} if for_ranks else None
        self._matches, self._strict, self._any_skipped = skipper(skip), strict, False
        self._waiting: list[_Waiting] = []
        self._tensors: dict[str, Stats] = {}
        self._bad: list[str] = []
        self._unread: dict[str, str] = {}
        self._notes: dict[str, str] = {}
        self._nearby: dict[str, Nearby] = {}
        self._repeats: dict[str, int] = {}
        self.known: Mapping[int, Stats] = {}
        """By the id of a tensor, its figures, if a pass over it has been made already."""

    def add_leaves(self, leaves: Iterable[Leaf], prefix: str = "", *, lenient: bool) -> None:
        """With ``lenient``, what cannot be read is listed instead of raised."""
        for leaf in leaves:
            name = join(prefix, leaf.name) or UNNAMED
            if self.skips(name, leaf.name):
                continue
            try:
                shard = (
                    leaf.adapter.shard(leaf.value)
                    if self.shards is not None and leaf.adapter
                    else None
                )
                view, stats = leaf.view(), self.known.get(id(leaf.value))
                known = None if stats is None else _tally(stats, view, leaf.role)
                self._waiting.append(_Waiting(name, view, leaf.role, shard, known))
            except UnreadableError as error:
                if not lenient:
                    reason = f"{error.reason}. To leave it out, pass skip={name!r}"
                    raise UnreadableError(
                        reason if leaf.name else error.reason, name
                    ) from error.__cause__
                self.add_unread(name, error.reason)
            if leaf.fleeting:
                self._flush()

    def add_stats(self, name: str, stats: Stats) -> str:
        """Gives the name that it is listed under, as ``add_measured`` and ``add_unread`` do."""
        if name in self._tensors or name in self._unread:
            name = self._unique(name)
        self._tensors[name] = stats
        return name

    def add_measured(self, name: str, own_name: str, role: Role, result: Measurement) -> str:
        name = self.add_stats(name, result.stats)
        if result.nearby is None:
            return name
        note = deliberate.excuse(own_name, result.stats.shape, result.tally, role)
        if note is not None:
            self._notes[name] = note
        if note is None or self._strict:
            self._bad.append(name)
            if len(self._bad) <= _MOST_NEARBY:
                self._nearby[name] = result.nearby()
        return name

    def add_unread(self, name: str, reason: str) -> str:
        name = self._unique(name)
        self._unread[name] = reason
        return name

    def add_skipped(self) -> None:
        self._any_skipped = True

    def skips(self, *names: str) -> bool:
        skipped = self._matches is not None and any(map(self._matches, filter(None, names)))
        self._any_skipped |= skipped
        return skipped

    @property
    def skip_test(self) -> Matches | None:
        """It can be sent to another process, and unlike ``skips`` it keeps no account."""
        return self._matches

    def is_empty(self) -> bool:
        """Nothing was added, and nothing was left out on purpose."""
        return not (self._tensors or self._waiting or self._unread or self._any_skipped)

    def is_ok(self) -> bool:
        """What ``report().ok`` would be, with figures only where they decide it."""
        if self._bad or self._unread:
            return False
        if any_nonfinite(each.view for each in self._waiting if each.role is Role.PLAIN):
            return False
        excusable = [each for each in self._waiting if each.role is not Role.PLAIN]
        views = [each.view for each in excusable]
        if not any_nonfinite(views):
            return True
        return not self._strict and all(
            stats.first_bad is None or deliberate.excuse(each.name, stats.shape, tally, each.role)
            for each, (stats, tally, _) in zip(excusable, measure(views), strict=True)
        )

    def report(self, checkpoints: Iterable[Checkpoint] = (), fit: Fit | None = None) -> Report:
        self._flush()
        return Report(
            self._tensors,
            self._bad,
            unread=self._unread,
            notes=self._notes,
            nearby=self._nearby,
            checkpoints=checkpoints,
            fit=fit,
        )

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        fresh = iter(measure([each.view for each in waiting if each.known is None]))
        for each in waiting:
            result = (
                next(fresh)
                if each.known is None
                else of_buffer(cast(Buffer, each.view), each.known)
            )
            self.add_measured(each.name, each.name, each.role, result)
            if self.shards is not None and each.shard is not None:
                self.shards[next(reversed(self._tensors))] = each.shard

    def _unique(self, name: str) -> str:
        """Keys such as 1 and "1" give one name, and neither tensor may hide the other."""
        unique = name
        while unique in self._tensors or unique in self._unread:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}#{self._repeats[name]}"
        return unique
