"""Measures the tensors of one file. Reading costs more than measuring, so threads share it."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from ..base.errors import UnreadableError
from ..devices import registry
from ..devices.formats import Format
from ..devices.protocol import Buffer, Stats, Tally
from ..report.fitting import Losses, losses
from ..tensors.measure import Measurement, Nearby, Partial, combined, measure, tallied
from ..tensors.views import Piece
from . import quantized, reading
from .discovery import WeightFile
from .stored import Part, Stored, Strided
from .stream import Progress, Stream, unreadable

_LEAST_SHARED = 128 << 10  # Below it, the time goes to Python, and threads only take turns.
_MOST_THREADS = 8
_BATCH = 64


class Measured(NamedTuple):
    stats: Stats
    tally: Tally
    nearby: Nearby | None
    is_parameter: bool
    losses: Losses | None


Result = tuple[str, Measured | str | None]
"""A name, with the figures, or the reason why it is unread, or ``None`` if it was skipped."""

_Outcome = tuple[Partial, Losses | None] | str


def scan(
    file: WeightFile,
    skips: Callable[[str], object],
    fits: Format | None,
    progress: Progress | None = None,
) -> list[Result]:
    try:
        with open(file.path, "rb", buffering=0) as handle:
            source = Stream(handle, os.fstat(handle.fileno()).st_size, progress)
            entries = [(n, None if skips(n) else each) for n, each in reading.read(file, source)]
            tensors = list(dict.fromkeys(each for _, each in entries if isinstance(each, Stored)))
            figures = _measure(tensors, fits)
    except OSError as error:
        return [("", unreadable(error).reason)]
    names = {name for name, _ in entries}
    results: list[Result] = []
    for name, each in entries:
        result = figures[each] if isinstance(each, Stored) else each
        doubt = isinstance(result, Measured) and quantized.doubt(name, result.stats, names)
        results.append((name, doubt or result))
    return results


def _measure(tensors: Sequence[Stored], fits: Format | None) -> dict[Stored, Measured | str]:
    large = {t: list(t.parts()) for t in tensors if t.concurrent and t.cost >= _LEAST_SHARED}
    shared = iter(_in_threads([part for parts in large.values() for part in parts], fits))
    figures: dict[Stored, Measured | str] = {}
    small: dict[Stored, Buffer] = {}
    # In the file's order, because a compressed source cannot step back.
    for tensor in tensors:
        if tensor in large:
            figures[tensor] = _total(tensor, [next(shared) for _ in large[tensor]])
        elif isinstance(tensor, Strided) and tensor.cost < _LEAST_SHARED:
            try:
                small[tensor] = tensor.whole()
            except UnreadableError as error:
                figures[tensor] = error.reason
        else:
            figures[tensor] = _total(tensor, (_outcome(part, fits) for part in tensor.parts()))
        if len(small) == _BATCH or tensor is tensors[-1]:
            results = measure(list(small.values()))
            for (each, buffer), result in zip(small.items(), results, strict=True):
                figures[each] = _measured(each, result, losses(buffer, fits) if fits else None)
            small.clear()
    return figures


def _measured(tensor: Stored, result: Measurement, lost: Losses | None) -> Measured:
    stats, tally, nearby = result
    return Measured(stats, tally, nearby() if nearby else None, tensor.is_parameter, lost)


def _total(tensor: Stored, outcomes: Iterable[_Outcome]) -> Measured | str:
    partials, lost = [], None
    for outcome in outcomes:
        if isinstance(outcome, str):
            return outcome
        partials.append(outcome[0])
        if outcome[1] is not None:
            lost = outcome[1].plus(lost)
    return _measured(tensor, combined(tensor.dtype, tensor.shape, "cpu", partials), lost)


def _outcome(part: Part, fits: Format | None) -> _Outcome:
    lost = None

    def counted(target: Format) -> Iterator[Piece]:
        nonlocal lost
        for piece in part():
            lost = losses(piece.buffer, target).plus(lost)
            yield piece

    try:
        pieces = part() if fits is None else counted(fits)
        return tallied(pieces, registry.host_backend().stats), lost
    except UnreadableError as error:
        return error.reason


def _in_threads(parts: Sequence[Part], fits: Format | None) -> list[_Outcome]:
    waiting = collections.deque(enumerate(parts))
    outcomes: dict[int, _Outcome] = {}

    def work() -> None:
        try:
            while True:
                try:
                    number, part = waiting.popleft()
                except IndexError:
                    return
                outcomes[number] = _outcome(part, fits)
        finally:  # After an interrupt, the others stop too.
            waiting.clear()

    allowed = registry.host_backend().threads() if len(parts) > 1 else ""
    count = min(int(allowed) if allowed.isdecimal() else 1, len(parts), _MOST_THREADS)
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        helpers = [pool.submit(work) for _ in range(count - 1)]
        work()
    for helper in helpers:
        helper.result()
    return [outcomes[number] for number in range(len(parts))]
