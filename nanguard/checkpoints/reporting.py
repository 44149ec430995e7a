"""Scans the files of a listing, and makes one Report of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from pathlib import PurePath

from ..devices.formats import Format
from ..devices.protocol import Stats
from ..report import Report
from ..report.builder import Matches, ReportBuilder
from ..report.fitting import Fit, Losses
from ..tensors.measure import Measurement, Nearby
from . import scanning, verdicts
from .archive import own_name
from .discovery import Listing, WeightFile
from .measuring import Flagged
from .scanning import Result
from .stream import Progress

Spread = Callable[
    [Callable[[WeightFile], list[Result]], Sequence[WeightFile]], Iterable[list[Result]]
]
"""Like ``map``, and in the same order, but perhaps on other machines."""


def report_of(
    listing: Listing,
    builder: ReportBuilder,
    progress: Progress | None = None,
    *,
    fits: Format | None = None,
    spread: Spread = map,
) -> Report:
    matches = builder.skip_test
    names_in: dict[str, list[str]] = {}
    for label, reason in listing.problems.items():
        # Leaving out a file that need not be weights does not excuse a scan of nothing.
        if label in listing.unknown and matches and matches(label):
            continue
        if not builder.skips(label):
            names_in[label] = [builder.add_unread(label, reason)]
    labelled = len(listing.files) + len(listing.problems) - len(listing.unknown) > 1
    files = [file for file in listing.files if not builder.skips(file.label)]
    scan = functools.partial(_scan_file, matches, labelled, fits, progress)
    misfits: dict[str, Losses] = {}
    values: dict[str, int] = {}
    for file, results in zip(files, spread(scan, files), strict=True):
        names = _add_results(builder, file, results, labelled, misfits)
        names_in |= dict.fromkeys((file.label, *file.aliases), names)
        counts = [each.numel for _, each in results if type(each) is Stats]
        counts += [each.stats.numel for _, each in results if type(each) is Flagged]
        if (names or not results) and len(counts) == len(names):
            values |= dict.fromkeys((file.label, *file.aliases), sum(counts))
    checkpoints = list(verdicts.judged(listing, builder.report(), names_in, values, matches))
    if builder.is_empty():
        labels = ", ".join([file.label for file in listing.files][:3] or [*listing.unknown][:3])
        what = "it holds no tensors" if listing.files else "there is no other file to read"
        builder.add_unread(labels, f"{what}, so nothing was checked")
    return builder.report(checkpoints, Fit(fits.name, misfits) if fits else None)


def _scan_file(
    matches: Matches | None,
    labelled: bool,
    fits: Format | None,
    progress: Progress | None,
    file: WeightFile,
) -> list[Result]:
    def skips(inner: str) -> object:
        name = _full_name(file.label, inner, labelled)
        return matches is not None and any(
            map(matches, filter(None, [name, inner, own_name(inner)]))
        )

    return scanning.scan(file, skips if matches else None, fits, progress)


def _add_results(
    builder: ReportBuilder,
    file: WeightFile,
    results: list[Result],
    labelled: bool,
    misfits: dict[str, Losses],
) -> list[str]:
    names = []
    for inner, result in results:
        is_own = type(inner) is str and inner and not labelled
        name = inner if is_own else _full_name(file.label, inner, labelled)
        if isinstance(result, Stats):
            names.append(builder.add_stats(name, result))
        elif result is None:
            builder.add_skipped()
        elif isinstance(result, str):
            names.append(builder.add_unread(name, result))
        else:
            stats, tally, nearby, losses, role = result
            figures = Measurement(stats, tally, nearby and functools.partial(Nearby, *nearby))
            own = own_name(inner) or PurePath(inner or file.path).stem
            names.append(builder.add_measured(name, own, role, figures))
            if losses is not None:
                misfits[names[-1]] = losses
    return names


def _full_name(label: str, inner: str, labelled: bool) -> str:
    return f"{label}:{inner}" if labelled and inner else str(inner) or label
