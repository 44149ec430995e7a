"""Measures the tensors of one file. Reading costs more than measuring, so threads share it."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ..base.errors import UnreadableError
from ..devices import dispatch, registry
from ..devices.formats import Format
from ..devices.protocol import Buffer, Stats, Tally
from ..report.fitting import Losses, losses
from ..tensors.adapter import Role
from ..tensors.measure import Measurement, Nearby, Partial, combined, of_buffer, tallied
from ..tensors.views import Piece
from . import collector, layouts, neighbours
from .bundles import Bundle
from .neighbours import MOST_IN_A_RUN, Alone, Group, Overlap, Row, Run
from .stored import CHUNKS_IN_A_PART, Part, Stored

_MOST_THREADS = 8
_SHARED_MEMORY = 128 << 20  # For the chunks that all threads hold at once.


class Flagged(NamedTuple):
    """A tensor that has a bad value, or that does not fit the format that was asked about."""

    stats: Stats
    tally: Tally
    nearby: Nearby | None
    losses: Losses | None
    role: Role = Role.STORED


Figures = Stats | Flagged | str
"""Bare ``Stats`` if there is no more to say of a tensor, or the reason why it is unread."""

_Found = dict[int, Figures]
"""By the tensors' numbers."""
_Counted = tuple[Partial, Losses | None]
_Outcome = _Counted | str
Job = TypeVar("Job")
T = TypeVar("T")
# A frozen dataclass takes three times as long to make as this twin, which can then become one.
_Unfrozen = dataclasses.make_dataclass("_Unfrozen", Stats.__slots__, slots=True)


def measured(contents: Iterable[Stored | Bundle], fits: Format | None) -> list[Figures]:
    """For each tensor, in the order given."""
    large: list[Alone] = []
    columns: list[Alone] = []
    overlaps: list[Overlap] = []
    rest: list[Group] = []
    for group in neighbours.grouped(contents):
        if isinstance(group, Alone) and group.tensor.table is not None:
            columns.append(group)
        elif isinstance(group, Alone) and _is_for_threads(group.tensor):
            large.append(group)
        elif isinstance(group, Overlap) and group.root.concurrent:
            overlaps.append(group)
        else:
            rest.append(group)
    figures = _in_order(rest, fits)
    if large or overlaps or columns:
        collector.release()
    for threads, alike in itertools.groupby(sorted(large, key=_threads), _threads):
        parts = {each: list(each.tensor.parts()) for each in alike}
        every = [*itertools.chain(*parts.values())]
        shared = iter(_in_threads(functools.partial(_outcome, fits=fits), every, threads))
        figures |= {n: _total(t, [next(shared) for _ in own]) for (n, t), own in parts.items()}
    for found in _in_threads(functools.partial(_in_one_pass, fits=fits), overlaps, _MOST_THREADS):
        figures |= found
    for _, table in itertools.groupby(columns, lambda each: each.tensor.table):
        figures |= _in_turns(list(table), fits)
    return list(map(figures.__getitem__, range(len(figures))))


def _is_for_threads(tensor: Stored) -> bool:
    return tensor.concurrent and tensor.cost >= layouts.LEAST_LARGE


def _in_order(groups: Iterable[Group], fits: Format | None) -> _Found:
    figures: _Found = {}
    batch = _Batch(figures, fits)
    for group in groups:
        if isinstance(group, Run):
            batch.add(group)
            continue
        collector.release()  # This may take long, and a library's cycles may hold large chunks.
        if isinstance(group, Overlap):
            figures |= _in_one_pass(group, fits)
        else:
            figures[group.number] = _alone(group.tensor, fits)
    batch.flush()
    return figures


class _Batch:
    """Small tensors wait here, so that the backend gets many in one call."""

    def __init__(self, figures: _Found, fits: Format | None) -> None:
        self._figures, self._fits = figures, fits
        self._rows: list[Row] = []
        self._buffers: list[Buffer] = []
        self._bytes = 0

    def add(self, run: Run) -> None:
        try:
            self._buffers += run.buffers()
        except UnreadableError as error:
            if len(run.rows) == 1:
                self._figures[run.rows[0][1]] = error.reason
            else:  # The fault may spare some of them.
                for each in run.apart():
                    self.add(each)
            return
        self._rows += run.rows
        self._bytes += run.end - run.start
        if len(self._rows) >= MOST_IN_A_RUN or self._bytes >= layouts.CHUNK:
            self.flush()

    def flush(self) -> None:
        if self._rows:
            numbers = [row[1] for row in self._rows]
            self._figures.update(zip(numbers, _of_whole(self._buffers, self._fits), strict=True))
        self._rows, self._buffers, self._bytes = [], [], 0


def _of_whole(buffers: list[Buffer], fits: Format | None) -> list[Figures]:
    figures: list[Figures] = []
    own = registry.host_backend()
    measure = own.stats if registry.backend_for("cpu") is own else dispatch.stats
    for buffer, tally in zip(buffers, measure(buffers), strict=True):
        numel, _, _, _, zero, low, high, mean, first_bad = tally
        if fits is None and first_bad is None:
            stats: Any = _Unfrozen(
                buffer[1].name, buffer[2], "cpu", numel, 0, 0, zero, low, high, mean, None
            )
            stats.__class__ = Stats
            figures.append(stats)
        else:
            lost = losses(buffer, fits) if fits else None
            figures.append(_figures(of_buffer(buffer, tally), lost))
    return figures


def _in_one_pass(overlap: Overlap, fits: Format | None) -> _Found:
    figures: _Found = {}
    pieces: dict[int, list[_Counted]] = collections.defaultdict(list)
    try:
        for number, extent, buffer in overlap.buffers():
            if overlap.tensors[number].layout.is_small:
                (figures[number],) = _of_whole([buffer], fits)
            else:
                pieces[number].append(_counted([Piece(buffer, extent.locate)], fits))
    except UnreadableError:  # The fault may spare some of them.
        left = overlap.tensors.keys() - figures.keys()
        return figures | {number: _alone(overlap.tensors[number], fits) for number in sorted(left)}
    for number, own in pieces.items():
        # Part by part, so that the mean is rounded as it would be with no overlap.
        firsts = range(0, len(own), CHUNKS_IN_A_PART)
        parts = (functools.reduce(_then, own[at : at + CHUNKS_IN_A_PART]) for at in firsts)
        figures[number] = _total(overlap.tensors[number], parts)
    return figures


def _then(earlier: _Counted, later: _Counted) -> _Counted:
    (one, lost), (other, more) = earlier, later
    is_later_first = one.first_bad is None or (
        other.first_bad is not None and other.first_bad < one.first_bad
    )
    first = other if is_later_first else one
    return first._replace(tally=one.tally.then(other.tally)), more and more.plus(lost)


def _alone(tensor: Stored, fits: Format | None) -> Figures:
    return _total(tensor, (_outcome(part, fits) for part in tensor.parts()))


def _threads(alone: Alone) -> int:
    return min(max(_SHARED_MEMORY // alone.tensor.footprint, 1), _MOST_THREADS)


def _in_turns(columns: Sequence[Alone], fits: Format | None) -> _Found:
    outcomes: list[list[_Outcome]] = [[] for _ in columns]
    for parts in zip(*(each.tensor.parts() for each in columns), strict=True):
        for own, part in zip(outcomes, parts, strict=True):
            own.append(_outcome(part, fits))
    return {n: _total(tensor, own) for (n, tensor), own in zip(columns, outcomes, strict=True)}


def _figures(result: Measurement, lost: Losses | None) -> Figures:
    stats, tally, nearby = result
    lost = lost if lost is not None and lost.matter else None
    if nearby is None and lost is None:
        return stats
    return Flagged(stats, tally, nearby() if nearby else None, lost)


def _total(tensor: Stored, outcomes: Iterable[_Outcome]) -> Figures:
    partials, lost = [], None
    for outcome in outcomes:
        if isinstance(outcome, str):
            return outcome
        partials.append(outcome[0])
        if outcome[1] is not None:
            lost = outcome[1].plus(lost)
    tensor.settle()
    return _figures(combined(tensor.dtype, tensor.shape, "cpu", partials), lost)


def _outcome(part: Part, fits: Format | None) -> _Outcome:
    try:
        return _counted(part(), fits)
    except UnreadableError as error:
        return error.reason


def _counted(pieces: Iterable[Piece], fits: Format | None) -> _Counted:
    lost = None

    def cast(target: Format) -> Iterator[Piece]:
        nonlocal lost
        for piece in pieces:
            lost = losses(piece.buffer, target).plus(lost)
            yield piece

    return tallied(pieces if fits is None else cast(fits), registry.host_backend().stats), lost


def _in_threads(function: Callable[[Job], T], jobs: Sequence[Job], most: int) -> list[T]:
    waiting = collections.deque(enumerate(jobs))
    outcomes: dict[int, T] = {}

    def work() -> None:
        try:
            while True:
                try:
                    number, job = waiting.popleft()
                except IndexError:
                    return
                outcomes[number] = function(job)
        finally:  # After an interrupt, the others stop too.
            waiting.clear()

    allowed = registry.host_backend().threads() if len(jobs) > 1 else ""
    count = min(int(allowed) if allowed.isdecimal() else 1, len(jobs), most)
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        helpers = [pool.submit(work) for _ in range(count - 1)]
        work()
    for helper in helpers:
        helper.result()
    return [outcomes[number] for number in range(len(jobs))]
