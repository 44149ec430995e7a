"""Makes one report of those of several ranks."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..devices.protocol import Stats, Tally
from ..tensors.views import Shard
from .report import Report


class Part(NamedTuple):
    report: Report
    shards: Mapping[str, Shard]


def merged(parts: Mapping[int, Part]) -> Report:
    names = dict.fromkeys(name for part in parts.values() for name in part.report)
    tensors, ranks = {}, {}
    for name in names:
        holders = {rank: part for rank, part in parts.items() if name in part.report}
        tensors[name] = _whole([(p.report[name], p.shards.get(name)) for p in holders.values()])
        if bad := tuple(rank for rank, part in holders.items() if name in part.report.bad):
            ranks[name] = bad
    unread: dict[str, str] = {}
    notes: dict[str, str] = {}
    for rank, (report, _) in parts.items():
        for name, reason in report.unread.items():
            unread.setdefault(name, f"on rank {rank}, {reason}")
        notes |= report.notes
    return Report(tensors, ranks, unread=unread, notes=notes, ranks=ranks)


def _whole(pieces: Sequence[tuple[Stats, Shard | None]]) -> Stats:
    """Shards make up their tensor, each once. Any other tensors of one name are added up."""
    distinct: dict[object, Stats] = {}
    for number, (stats, shard) in enumerate(pieces):
        if shard is not None:
            first = stats.first_bad and tuple(
                map(sum, zip(stats.first_bad, shard.start, strict=True))
            )
            stats = dataclasses.replace(stats, shape=shard.whole_shape, first_bad=first)
        key = number if shard is None else (shard.start, stats.numel)
        if key not in distinct or (distinct[key].first_bad is None and stats.first_bad is not None):
            distinct[key] = stats
    each = list(distinct.values())
    tallies = (
        Tally(s.numel, s.num_nan, s.num_inf, 0, s.num_zero, s.min, s.max, s.mean) for s in each
    )
    total = functools.reduce(Tally.then, tallies)
    first_bad = min((s.first_bad for s in each if s.first_bad is not None), default=None)
    counts = total.numel, total.nan, total.pos_inf, total.zero
    return Stats(each[0].dtype, each[0].shape, each[0].device, *counts, *total[5:8], first_bad)
