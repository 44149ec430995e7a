"""Pairs the ops of two trace logs, as they are read."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Hashable, Iterator
from types import NoneType
from typing import NamedTuple

from ..devices.protocol import Stats
from ..report import events, storage
from ..tracing.opnames import canonical

_LOOKAHEAD = 2000
# Their outputs hold whatever was in the memory before.
_UNWRITTEN = ("empty", "new_empty", "resize")


class Op(NamedTuple):
    step: int
    phase: str
    op: str
    kernel: str
    module: str | None
    file: str | None
    line: int | None
    outputs: list[Stats]
    loss_scale: float
    key: Hashable
    """Equal for the same op in two runs. It is ``None`` for an op that is never paired."""


Pair = tuple[Op | None, Op | None]


class Gap(Exception):
    """Stands where a log lost records. It is raised once pairing would need what was there."""

    def __init__(self, count: int) -> None:
        self.count = count


def ops(path: str) -> Iterator[Op | Gap]:
    phase_before, scale, by_scaler = "", 1.0, False
    for record in events.last_run(path):
        if count := events.lost_in(record):
            yield Gap(count)
        if record["type"] != "op":
            continue
        try:
            step = storage.field(record, "step", int, NoneType) or 0
            phase, op, kernel = (storage.field(record, k, str) for k in ("phase", "op", "kernel"))
            module, file = (storage.field(record, k, str, NoneType) for k in ("module", "file"))
            line = storage.field(record, "line", int, NoneType)
            outputs = list(map(storage.stats_from_data, storage.field(record, "outputs", list)))
        except ValueError as error:
            raise ValueError(
                f"{path} has an op that is not as a trace writes it: {error}"
            ) from None
        name = canonical(kernel)
        if name.startswith(_UNWRITTEN) or not outputs:
            continue
        is_scalar = all(stats.numel == 1 for stats in outputs)
        aside = name in ("cast", "clone", "contiguous") or name.startswith("amp_")
        if phase == "optimizer" and is_scalar:  # A scaler's arithmetic, and counters.
            aside, by_scaler = True, by_scaler or name == "mul"
        elif phase == "backward" and phase_before != "backward":
            # The backward pass of a scaled loss begins by multiplying 1 by the scale.
            factor = (outputs[0].max or 0.0) if name == "mul" and is_scalar else 0.0
            is_power = factor > 1 and math.frexp(factor)[0] == 0.5
            scale = factor if factor > 0 and (by_scaler or is_power) else 1.0
            aside, by_scaler = aside or scale == factor, False
        if not aside or phase == "backward":
            phase_before = phase
        # Not the file and line: the two runs may come from two versions of a script.
        key = None if aside else (step, phase, name, module, outputs[0].shape)
        own_scale = scale if phase == "backward" else 1.0
        yield Op(step, phase, op, kernel, module, file, line, outputs, own_scale, key)


class _Queue:
    def __init__(self, source: Iterator[Op | Gap]) -> None:
        self._source = source
        self._waiting: deque[Op] = deque()
        self._keys: deque[Hashable] = deque()

    def key(self, ahead: int) -> Hashable:
        """Of the op that far ahead among those that can be paired; ``None`` past the end."""
        while len(self._keys) <= ahead and (op := next(self._source, None)) is not None:
            if isinstance(op, Gap):
                raise op
            self._waiting.append(op)
            if op.key is not None:
                self._keys.append(op.key)
        return self._keys[ahead] if ahead < len(self._keys) else None

    def asides(self) -> Iterator[Op]:
        self.key(0)
        while self._waiting and self._waiting[0].key is None:
            yield self._waiting.popleft()

    def step(self) -> float:
        return self._waiting[0].step if self._waiting else math.inf

    def take(self) -> Op:
        self._keys.popleft()
        return self._waiting.popleft()


def paired(first: Iterator[Op | Gap], second: Iterator[Op | Gap]) -> Iterator[Pair]:
    """Every op of both, in order, and alone if the other run has none like it."""
    a, b = _Queue(first), _Queue(second)
    skip_a = skip_b = 0
    while True:
        yield from ((op, None) for op in a.asides())
        yield from ((None, op) for op in b.asides())
        if a.key(0) is None and b.key(0) is None:
            return
        if not (skip_a or skip_b) and a.key(0) != b.key(0):
            if a.step() == b.step():
                skip_a, skip_b = _distance_to_a_match(a, b)
            else:
                skip_a, skip_b = int(a.step() < b.step()), int(b.step() < a.step())
        if skip_a:
            skip_a -= 1
            yield a.take(), None
        elif skip_b:
            skip_b -= 1
            yield None, b.take()
        else:
            yield a.take(), b.take()


def _distance_to_a_match(a: _Queue, b: _Queue) -> tuple[int, int]:
    """The fewest ops to pass over in each run before the two are alike again."""
    seen_a: dict[Hashable, int] = {}
    seen_b: dict[Hashable, int] = {}
    best: tuple[int, int] | None = None
    for ahead in range(_LOOKAHEAD):
        keys = a.key(ahead), b.key(ahead)
        if keys == (None, None) or (best is not None and ahead >= sum(best)):
            break
        seen_a.setdefault(keys[0], ahead)
        seen_b.setdefault(keys[1], ahead)
        for key in keys:
            if key is not None and key in seen_a and key in seen_b:
                found = seen_a[key], seen_b[key]
                best = found if best is None else min(best, found, key=sum)
    if best is None:
        room = range(_LOOKAHEAD // 2)
        return sum(a.key(n) is not None for n in room), sum(b.key(n) is not None for n in room)
    return best
