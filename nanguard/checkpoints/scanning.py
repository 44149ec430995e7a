"""Scans one file: finds its tensors, has them measured, and gives each name its result."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from ..devices.formats import Format
from ..tensors.adapter import Role
from . import collector, measuring, quantized, reading
from .bundles import Bundle, Found, unbundled
from .discovery import WeightFile
from .measuring import Figures, Flagged
from .stored import Stored
from .stream import Progress, Stream, unreadable

Result = tuple[str, Figures | None]
"""A name with its figures, or with ``None`` if it was skipped."""

_Wanted = Bundle | tuple[str, Stored | str | None]


def scan(
    file: WeightFile,
    skips: Callable[[str], object] | None,
    fits: Format | None,
    progress: Progress | None = None,
) -> list[Result]:
    try:
        with open(file.path, "rb", buffering=0) as handle, collector.held_back():
            source = Stream(handle, os.fstat(handle.fileno()).st_size, progress)
            return _results(file, source, skips, fits)
    except OSError as error:
        return [("", unreadable(error).reason)]


def _results(
    file: WeightFile, source: Stream, skips: Callable[[str], object] | None, fits: Format | None
) -> list[Result]:
    found = reading.bundled(file, source)
    doubts = quantized.doubts(found)
    wanted: Sequence[_Wanted] = list(_unless(skips, found)) if skips else found
    bundles = [each for each in wanted if isinstance(each, Bundle)]
    loose = (each[1] for each in wanted if not isinstance(each, Bundle))
    tensors = dict.fromkeys([each for each in loose if isinstance(each, Stored)])
    doubts = {tensor: doubt for tensor, doubt in doubts.items() if tensor in tensors}
    tensors |= dict.fromkeys(doubt.reading for doubt in doubts.values())
    measured = iter(measuring.measured([*tensors, *bundles], fits))
    figures = {tensor: _in_its_role(tensor, next(measured)) for tensor in tensors}
    for tensor, doubt in doubts.items():
        other = figures[doubt.reading]
        if isinstance(other, Flagged) and other.stats.first_bad is not None:
            figures[tensor] = doubt.reason
    results: list[Result] = []
    for each in wanted:
        if isinstance(each, Bundle):
            results += zip(each.names, measured, strict=False)
        else:
            name, content = each
            results.append((name, figures[content] if isinstance(content, Stored) else content))
    return results


def _unless(skips: Callable[[str], object], found: Iterable[Found]) -> Iterator[_Wanted]:
    for each in found:
        if isinstance(each, Bundle) and not any(map(skips, each.names)):
            yield each
        else:
            yield from ((name, None if skips(name) else it) for name, it in unbundled([each]))


def _in_its_role(tensor: Stored, figures: Figures) -> Figures:
    if not isinstance(figures, Flagged):
        return figures
    return figures._replace(role=Role.PLAIN if tensor.is_parameter else tensor.role)
