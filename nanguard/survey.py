"""Builds a Report from the tensors of a nest or of files."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from . import deliberate
from .checkpoints import Listing, Progress, read
from .errors import UnreadableError
from .frameworks.base import Role
from .measure import Measurement, Nearby, any_nonfinite, measure
from .nest import Leaf, join
from .protocol import Stats
from .report import Report
from .report.summary import MOST_NEARBY
from .views import Shard, View

Skip = str | Iterable[str]
UNNAMED = "tensor"


def skipper(skip: Skip) -> Callable[[str], object] | None:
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


class Survey:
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

    def add_leaves(self, leaves: Iterable[Leaf], prefix: str = "", *, lenient: bool) -> None:
        """With ``lenient``, what cannot be read is listed instead of raised."""
        for leaf in leaves:
            name = join(prefix, leaf.name) or UNNAMED
            if self._skips(name, leaf.name):
                continue
            try:
                shard = (
                    leaf.adapter.shard(leaf.value)
                    if self.shards is not None and leaf.adapter
                    else None
                )
                self._waiting.append(_Waiting(name, leaf.view(), leaf.role, shard))
            except UnreadableError as error:
                if not lenient:
                    reason = f"{error.reason}. To leave it out, pass skip={name!r}"
                    raise UnreadableError(
                        reason if leaf.name else error.reason, name
                    ) from error.__cause__
                self._unread[self._unique(name)] = error.reason
            if leaf.fleeting:
                self._flush()

    def add_files(self, listing: Listing, progress: Progress | None = None) -> None:
        for label, reason in listing.problems.items():
            if not self._skips(label):
                self._unread[self._unique(label)] = reason
        labelled = len(listing.files) + len(listing.problems) > 1
        for file in listing.files:
            if self._skips(file.label):
                continue
            for inner, content in read(file, progress):
                name = f"{file.label}:{inner}" if labelled and inner else inner or file.label
                if self._skips(name, inner):
                    continue
                try:
                    if isinstance(content, str):
                        raise UnreadableError(content)
                    self._record(name, inner or file.path.stem, Role.STORED, *measure([content]))
                except UnreadableError as error:
                    self._unread[self._unique(name)] = error.reason
        if not (self._tensors or self._unread or self._any_skipped):
            names = ", ".join(file.label for file in listing.files[:3])
            self._unread[names] = "it holds no tensors, so nothing was checked"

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

    def report(self) -> Report:
        self._flush()
        return Report(
            self._tensors, self._bad, unread=self._unread, notes=self._notes, nearby=self._nearby
        )

    def _skips(self, *names: str) -> bool:
        skipped = self._matches is not None and any(map(self._matches, filter(None, names)))
        self._any_skipped |= skipped
        return skipped

    def _flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        for each, result in zip(waiting, measure([each.view for each in waiting]), strict=True):
            self._record(each.name, each.name, each.role, result)
            if self.shards is not None and each.shard is not None:
                self.shards[next(reversed(self._tensors))] = each.shard

    def _record(self, name: str, own_name: str, role: Role, result: Measurement) -> None:
        name = self._unique(name)
        self._tensors[name] = result.stats
        if result.nearby is None:
            return
        note = deliberate.excuse(own_name, result.stats.shape, result.tally, role)
        if note is not None:
            self._notes[name] = note
        if note is None or self._strict:
            self._bad.append(name)
            if len(self._bad) <= MOST_NEARBY:
                self._nearby[name] = result.nearby()

    def _unique(self, name: str) -> str:
        """Keys such as 1 and "1" give one name, and neither tensor may hide the other."""
        unique = name
        while unique in self._tensors or unique in self._unread:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}#{self._repeats[name]}"
        return unique
