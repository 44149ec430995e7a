"""Measures the tensors of one file. Reading costs more than measuring, so threads share it."""

from __future__ import annotations

import collections
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from .. import registry
from ..errors import UnreadableError
from ..formats import Format
from ..measure import Nearby, Partial, combined, tallied
from ..protocol import Stats, Tally
from ..report.fitting import Losses, losses
from ..views import Piece
from . import readers
from .discovery import WeightFile
from .stored import Part, Stored
from .stream import Progress, Stream, unreadable

_LEAST_SHARED = 128 << 10  # Below it, the time goes to Python, and threads only take turns.
_MOST_THREADS = 8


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
            entries = [(n, None if skips(n) else each) for n, each in readers.read(file, source)]
            tensors = list(dict.fromkeys(each for _, each in entries if isinstance(each, Stored)))
            figures = dict(zip(tensors, _measure(tensors, fits), strict=True))
    except OSError as error:
        return [("", unreadable(error).reason)]
    return [(name, figures[each] if isinstance(each, Stored) else each) for name, each in entries]


def _measure(tensors: Sequence[Stored], fits: Format | None) -> Iterator[Measured | str]:
    large = {t: list(t.parts()) for t in tensors if t.concurrent and t.cost >= _LEAST_SHARED}
    shared = iter(_in_threads([part for parts in large.values() for part in parts], fits))
    for tensor in tensors:
        if tensor in large:
            yield _total(tensor, [next(shared) for _ in large[tensor]])
        else:
            yield _total(tensor, (_outcome(part, fits) for part in tensor.parts()))


def _total(tensor: Stored, outcomes: Iterable[_Outcome]) -> Measured | str:
    partials, lost = [], None
    for outcome in outcomes:
        if isinstance(outcome, str):
            return outcome
        partials.append(outcome[0])
        if outcome[1] is not None:
            lost = outcome[1].plus(lost)
    stats, tally, nearby = combined(tensor.dtype, tensor.shape, "cpu", partials)
    return Measured(stats, tally, nearby() if nearby else None, tensor.is_parameter, lost)


def _outcome(part: Part, fits: Format | None) -> _Outcome:
    lost = None

    def counted(target: Format) -> Iterator[Piece]:
        nonlocal lost
        for piece in part():
            lost = losses(piece.buffer, target).plus(lost)
            yield piece

    try:
        return tallied(part() if fits is None else counted(fits)), lost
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

    allowed = registry.require("cpu").threads() if len(parts) > 1 else ""
    count = min(int(allowed) if allowed.isdecimal() else 1, len(parts), _MOST_THREADS)
    with ThreadPoolExecutor(_MOST_THREADS) as pool:
        helpers = [pool.submit(work) for _ in range(count - 1)]
        work()
    for helper in helpers:
        helper.result()
    return [outcomes[number] for number in range(len(parts))]
