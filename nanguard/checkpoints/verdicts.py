"""Judges each checkpoint of a run by what was found in its files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..report import Report
from ..report.builder import Matches
from ..report.render.summary import is_float, largest
from ..report.series import Checkpoint
from . import completeness, series
from .discovery import Listing


def judged(
    listing: Listing,
    report: Report,
    names_in: Mapping[str, Sequence[str]],
    values: Mapping[str, int],
    matches: Matches | None,
) -> Iterator[Checkpoint]:
    """By label, ``names_in`` has what the report lists of a file, and ``values`` counts those in
    each file that was read whole."""
    found = series.checkpoints(listing)
    labels = [label for saved in found for label in saved.labels] + listing.harmless
    skipped = set(filter(matches, labels)) if matches else set()
    read = {k: [report[name] for name in names_in[k]] for k in labels if k in values}
    hollow = {k for k in read if completeness.is_hollow([*filter(is_float, read[k])])}
    lacking = completeness.lacking(found, listing, values, skipped)
    for saved, lacks in zip(found, lacking, strict=True):
        if kept := [label for label in saved.labels if label in names_in]:
            names = [name for label in kept for name in names_in[label]]
            # A file that was skipped under one link's name leaves the others unchecked.
            whole = all(label in names_in or label in skipped for label in saved.labels)
            checkpoint = Checkpoint(*saved[:5], *_figures(names if whole else [], report))
            is_clean = checkpoint.verdict == "clean"
            if is_clean and completeness.has_no_weights(saved, values, hollow):
                checkpoint = checkpoint._replace(verdict="empty")
            elif is_clean and lacks:
                checkpoint = checkpoint._replace(verdict="incomplete", lacks=tuple(lacks))
            yield checkpoint


def _figures(
    names: Sequence[str], report: Report
) -> tuple[str, int, int, float | None, str | None]:
    """A Checkpoint's verdict and figures, from the names of all that is in its files."""
    bad, unread = report.bad, report.unread
    failed, missed = [n for n in names if n in bad], [n for n in names if n in unread]
    read = (report[name] for name in names if name in report)
    floats = [stats for stats in read if is_float(stats) and stats.numel]
    # A save that died after the random state and the arguments is nothing to resume from.
    verdict = "nonfinite" if failed else "unread" if missed else "clean" if floats else "empty"
    # Single numbers, such as Adam's count of steps or a loss scale, would hide growing weights.
    sized = [stats for stats in floats if stats.numel > 1] or floats
    size = max((largest(stats) for stats in sized if stats.max is not None), default=None)
    return verdict, len(names) - len(missed), len(failed), size, next(iter(failed + missed), None)
