"""Builds a Report from the tensors of a nest or of files."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..base.errors import UnreadableError
from ..devices.formats import Format
from ..devices.protocol import Stats
from ..tensors import deliberate
from ..tensors.adapter import Role
from ..tensors.measure import Measurement, Nearby, any_nonfinite, measure
from ..tensors.nest import Leaf, join
from ..tensors.views import Shard, View
from . import Report
from .fitting import Fit, Losses
from .render.summary import MOST_NEARBY, is_float
from .series import Checkpoint, judge

if TYPE_CHECKING:
    from ..checkpoints import Listing, Progress, WeightFile
    from ..checkpoints.scanning import Result

    Spread = Callable[
        [Callable[[WeightFile], list[Result]], Sequence[WeightFile]], Iterable[list[Result]]
    ]
    """Like ``map``, and in the same order, but perhaps on other machines."""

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


def _full_name(label: str, inner: str, labelled: bool) -> str:
    return f"{label}:{inner}" if labelled and inner else inner or label


def _scan_file(
    matches: Callable[[str], object] | None,
    labelled: bool,
    fits: Format | None,
    progress: Progress | None,
    file: WeightFile,
) -> list[Result]:
    from ..checkpoints import scanning

    def skips(inner: str) -> object:
        name = _full_name(file.label, inner, labelled)
        return matches is not None and (matches(name) or (inner and matches(inner)))

    return scanning.scan(file, skips, fits, progress)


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
        self._checkpoints: list[Checkpoint] = []
        self._fit: Fit | None = None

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
                self._add_unread(name, error.reason)
            if leaf.fleeting:
                self._flush()

    def add_files(
        self,
        listing: Listing,
        progress: Progress | None = None,
        *,
        fits: Format | None = None,
        spread: Spread = map,
    ) -> None:
        names_in: dict[str, list[str]] = {}
        for label, reason in listing.problems.items():
            # Leaving out a file that need not be weights does not excuse a scan of nothing.
            if label in listing.unknown and self._matches and self._matches(label):
                continue
            if not self._skips(label):
                names_in[label] = [self._add_unread(label, reason)]
        labelled = len(listing.files) + len(listing.problems) - len(listing.unknown) > 1
        files = [file for file in listing.files if not self._skips(file.label)]
        scan = functools.partial(_scan_file, self._matches, labelled, fits, progress)
        misfits: dict[str, Losses] = {}
        values: dict[str, int] = {}
        for file, results in zip(files, spread(scan, files), strict=True):
            names = self._add_results(file, results, labelled, misfits)
            names_in |= dict.fromkeys((file.label, *file.aliases), names)
            if (names or not results) and all(name in self._tensors for name in names):
                count = sum(self._tensors[name].numel for name in names)
                values |= dict.fromkeys((file.label, *file.aliases), count)
        self._fit = Fit(fits.name, misfits) if fits else None
        self._add_checkpoints(listing, names_in, values)
        if not (self._tensors or self._unread or self._any_skipped):
            labels = ", ".join([file.label for file in listing.files][:3] or [*listing.unknown][:3])
            what = "it holds no tensors" if listing.files else "there is no other file to read"
            self._unread[labels] = f"{what}, so nothing was checked"

    def _add_checkpoints(
        self, listing: Listing, names_in: dict[str, list[str]], values: dict[str, int]
    ) -> None:
        from ..checkpoints import completeness, series

        bad, found = set(self._bad), series.checkpoints(listing)
        labels = [label for saved in found for label in saved.labels] + listing.harmless
        skipped = set(filter(self._matches, labels)) if self._matches else set()
        read = {k: [self._tensors[name] for name in names_in[k]] for k in labels if k in values}
        hollow = {k for k in read if completeness.is_hollow([*filter(is_float, read[k])])}
        lacking = completeness.lacking(found, listing, values, skipped)
        for saved, lacks in zip(found, lacking, strict=True):
            if kept := [label for label in saved.labels if label in names_in]:
                names = [name for label in kept for name in names_in[label]]
                # A file that was skipped under one link's name leaves the others unchecked.
                whole = all(label in names_in or label in skipped for label in saved.labels)
                figures = judge(names if whole else [], self._tensors, bad, self._unread)
                checkpoint = Checkpoint(*saved[:5], *figures)
                is_clean = checkpoint.verdict == "clean"
                if is_clean and completeness.has_no_weights(saved, values, hollow):
                    checkpoint = checkpoint._replace(verdict="empty")
                elif is_clean and lacks:
                    checkpoint = checkpoint._replace(verdict="incomplete", lacks=tuple(lacks))
                self._checkpoints.append(checkpoint)

    def _add_results(
        self, file: WeightFile, results: list[Result], labelled: bool, misfits: dict[str, Losses]
    ) -> list[str]:
        names = []
        for inner, result in results:
            name = _full_name(file.label, inner, labelled)
            if result is None:
                self._any_skipped = True
            elif isinstance(result, str):
                names.append(self._add_unread(name, result))
            else:
                stats, tally, nearby, is_parameter, losses = result
                role = Role.PLAIN if is_parameter else Role.STORED
                figures = Measurement(stats, tally, nearby and functools.partial(Nearby, *nearby))
                names.append(self._record(name, inner or file.path.stem, role, figures))
                if losses is not None and losses.matter:
                    misfits[names[-1]] = losses
        return names

    def _add_unread(self, name: str, reason: str) -> str:
        name = self._unique(name)
        self._unread[name] = reason
        return name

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
            self._tensors,
            self._bad,
            unread=self._unread,
            notes=self._notes,
            nearby=self._nearby,
            checkpoints=self._checkpoints,
            fit=self._fit,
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

    def _record(self, name: str, own_name: str, role: Role, result: Measurement) -> str:
        name = self._unique(name)
        self._tensors[name] = result.stats
        if result.nearby is None:
            return name
        note = deliberate.excuse(own_name, result.stats.shape, result.tally, role)
        if note is not None:
            self._notes[name] = note
        if note is None or self._strict:
            self._bad.append(name)
            if len(self._bad) <= MOST_NEARBY:
                self._nearby[name] = result.nearby()
        return name

    def _unique(self, name: str) -> str:
        """Keys such as 1 and "1" give one name, and neither tensor may hide the other."""
        unique = name
        while unique in self._tensors or unique in self._unread:
            self._repeats[name] = self._repeats.get(name, 1) + 1
            unique = f"{name}#{self._repeats[name]}"
        return unique
