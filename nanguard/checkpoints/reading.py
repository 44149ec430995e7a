"""Hands a file, and each file within it, to the reader for its format, and enforces the limits."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path

from ..base.errors import UnreadableError
from . import foreign, harmless, limits, members, quantized
from .bundles import Bundle, Found, unbundled
from .discovery import WeightFile
from .formats import compressed, table
from .formats.context import Context
from .pickle import unpickling
from .spool import Spool
from .stored import Entry
from .stream import Source


def read(file: WeightFile, source: Source) -> list[Entry]:
    """Every tensor in a file, none of them read yet. Problems are entries too."""
    return list(unbundled(bundled(file, source)))


def bundled(file: WeightFile, source: Source) -> list[Found]:
    """The same, with the bundles that the reader made."""
    size = max(file.size, source.size)
    found: list[Found] = []
    try:
        found.extend(_within_limits(_found(source, 0, Spool(size), file.path), size))
    except UnreadableError as error:
        # ``quantized.doubts`` can be about a tensor only if it has an object of its own.
        return [*unbundled(found), ("", error.reason)]
    found = quantized.as_meant(found)
    names = (each.names if isinstance(each, Bundle) else each[:1] for each in found)
    missing = sorted(file.expected.difference(*names)) if file.expected else []
    return found + [(n, "the index lists it in this file, but it is not there") for n in missing]


def _within_limits(found: Iterator[Found], size: int) -> Iterator[Found]:
    count, cost, most, seen = 0, 0, limits.most_expanded(size), set()
    for each in found:
        if isinstance(each, Bundle):
            more = sum([layout.cost for layout in each.layouts])
            if count + len(each.names) <= limits.MOST_TENSORS and cost + more <= most:
                count, cost = count + len(each.names), cost + more
                yield each
                continue
        for name, content in each.entries() if isinstance(each, Bundle) else (each,):
            if (count := count + 1) > limits.MOST_TENSORS:
                raise UnreadableError(f"it is over the limit of {limits.MOST_TENSORS:,} tensors")
            if not isinstance(content, str) and content not in seen:
                try:
                    limits.require_modest(cost + content.cost, size, "the file's tensors expand")
                except UnreadableError as error:
                    content = error.reason
                else:
                    cost += content.cost
                    seen.add(content)
            yield name, content


def _entries(source: Source, depth: int, spool: Spool) -> Iterator[Entry]:
    return unbundled(_found(source, depth, spool))


def _found(source: Source, depth: int, spool: Spool, path: Path | None = None) -> Iterator[Found]:
    if depth > limits.DEEPEST_FILE:
        raise UnreadableError(f"files are nested in it beyond the limit of {limits.DEEPEST_FILE}")
    head = source.head(table.HEAD)
    if (found := (path and table.marked_by(path.name)) or table.matching(head)) is None:
        raise UnreadableError(foreign.why_unread(head, [each.name for each in table.FILE_FORMATS]))
    nested = functools.partial(_entries, depth=depth + 1, spool=spool)
    embedded = functools.partial(_embedded, depth=depth + 1, spool=spool)
    in_archive = functools.partial(members.read, nested=nested, spool=spool)
    return found.read(source, Context(path, nested, embedded, in_archive, spool))


def _embedded(source: Source, depth: int, spool: Spool) -> Iterator[Entry] | None:
    if table.matching(head := source.head(table.HEAD)) is None:
        return None
    if compressed.matches(head) and harmless.is_harmless_member("", source, spool):
        return iter(())
    # Two bytes say little, and a digest may begin with them.
    if unpickling.matches(head) and source.size <= 64 and not head.endswith(b"."):
        return None
    return _entries(source, depth, spool)
