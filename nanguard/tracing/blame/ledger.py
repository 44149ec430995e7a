"""Remembers, for each allocation that holds bad values, where they came from."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ...devices.protocol import Buffer
from ...report import finding as findings
from ...report.finding import Event, Finding
from ..causes import Entry
from ..operands import LARGEST_MAPPED, Kinds, Map, Operand

_MOST_TRAILS = 8  # In one allocation: each has a bit of an element's label.
_MOST_CANDIDATES = 3
_MOST_UNANCHORED = 4096


@dataclass(frozen=True)
class Trail:
    """The history of some bad values. It refers to no tensor."""

    origin: Finding
    serial: int
    intended: bool = False
    """An Inf that the user wrote. If it turns into NaN, the op that turned it is to blame."""
    tolerated: bool = False
    """An Inf that is harmless anywhere but in a loss or a gradient."""
    silent: bool = False
    """The user asked not to hear of its op."""
    turned: Event | None = None
    entry: Entry | None = None
    """For values that no traced op made, while it is still open what they are."""
    device: str = ""
    """Where one program runs on several devices, the one that made them."""

    @property
    def source(self) -> Hashable:
        """Equal for the trails that one line makes again and again, and for all masks."""
        origin = self.origin
        place = origin.module, origin.file, origin.line, self.device
        return self.intended or (origin.op, origin.phase, *place)

    def rivalled_by(self, others: Sequence[Trail]) -> Trail:
        """With other origins that cannot be ruled out."""
        rivals = {
            t.source: findings.origin_of(t.origin)
            for t in others
            if not t.intended and not t.silent
        }
        rivals.pop(self.source, None)
        candidates = tuple(dict.fromkeys([*rivals.values(), *self.origin.candidates]))
        return replace(self, origin=replace(self.origin, candidates=candidates[:_MOST_CANDIDATES]))


class Mark(NamedTuple):
    """A trail, and the elements of a tensor that it explains."""

    trail: Trail
    kinds: Kinds
    where: Map | None = None
    """``None`` means every element of those kinds."""


class Deferred:
    """Marks that are made when they are first read. Those of fresh memory seldom are."""

    def __init__(self, make: Callable[[], list[Mark]]) -> None:
        self._make = make
        self._marks: list[Mark] = []

    def __iter__(self) -> Iterator[Mark]:
        self._marks = self._marks or self._make()
        return iter(self._marks)


class _Entry(NamedTuple):
    marks: Iterable[Mark]
    labels: Map | None
    """For each element of the allocation. Kept only if kinds cannot tell the trails apart."""
    watcher: object


class Ledger:
    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}

    def read(self, operand: Operand) -> list[Mark]:
        entry = self.entries.get(operand.storage.key) if operand.storage else None
        if entry is None:
            return []
        marks = [Mark(trail, kinds & operand.kinds) for trail, kinds, _ in entry.marks]
        labels = None if entry.labels is None else _in_view(entry.labels, operand)
        if labels is not None and (kind_map := operand.kind_map()) is not None:
            for bit, (trail, kinds, _) in enumerate(marks):
                where = (labels >> bit & 1 != 0) & (kind_map & int(kinds) != 0)
                marks[bit] = Mark(trail, kinds_in(kind_map, where), where)
        return [mark for mark in marks if mark.kinds]

    def write(self, operand: Operand, marks: Sequence[Mark]) -> None:
        """The operand was written. Marks on the rest of its allocation stay."""
        storage, view = operand.storage, operand.view
        if storage is None:
            return
        marks = sorted(marks, key=lambda mark: mark.trail.serial)[:_MOST_TRAILS]
        old = None if _is_whole(operand) else self.entries.get(storage.key)
        if not marks:
            if old is None:
                self.entries.pop(storage.key, None)
            return

        kept, labels = (list(old.marks), old.labels) if old else ([], None)
        fresh = [mark for mark in marks if _position(kept, mark) is None]
        dropped = max(len(kept) + len(fresh) - _MOST_TRAILS, 0)
        kept, earlier = kept[dropped:], len(kept) - dropped
        bits = []
        for mark in marks:
            if (bit := _position(kept, mark)) is None:
                bit = len(kept)
                kept.append(mark)
            kept[bit] = Mark(mark.trail, mark.kinds | kept[bit].kinds)
            bits.append(bit)
        kept = kept[:_MOST_TRAILS]

        count = storage.size // view.format.size if isinstance(view, Buffer) else 0
        if not (_is_ambiguous(kept) and 0 < count <= LARGEST_MAPPED):
            labels = None
        elif labels is None or labels.shape != (count,):
            labels = operand.new_labels(count, (1 << earlier) - 1)
        elif dropped:
            labels = labels >> dropped
        own = None if labels is None else _in_view(labels, operand)
        if own is not None:
            own[...] = 0
            for bit, mark in zip(bits, marks, strict=True):
                label = np.uint8(1 << bit & 0xFF)
                own[...] = own | (label if mark.where is None else mark.where * label)
        self.put(storage.key, storage.anchor, kept, None if own is None else labels)

    def put(
        self, key: Hashable, anchor: Any, marks: Iterable[Mark], labels: Map | None = None
    ) -> None:
        entries = self.entries
        entries.pop(key, None)
        if anchor is None and len(entries) >= _MOST_UNANCHORED:
            oldest = next((k for k, entry in list(entries.items()) if entry.watcher is None), None)
            entries.pop(oldest, None)
        watcher = None if anchor is None else weakref.ref(anchor, lambda _: entries.pop(key, None))
        entries[key] = _Entry(marks, labels, watcher)


def kinds_in(kind_map: Map, where: Map) -> Kinds:
    chosen, kinds = (
        where * np.uint8(Kinds.ALL) & kind_map,
        (Kinds.NAN, Kinds.POS_INF, Kinds.NEG_INF),
    )
    return Kinds(sum(kind for kind in kinds if (chosen == kind).any()))


def kinds_of(marks: Iterable[Mark]) -> Kinds:
    return functools.reduce(operator.or_, (mark.kinds for mark in marks), Kinds.NONE)


def _position(marks: list[Mark], mark: Mark) -> int | None:
    def identity(trail: Trail) -> Hashable:
        """One op may make NaN for one cause and Inf for another."""
        return trail.source, trail.turned is None, trail.origin.kind == "NaN"

    return next((n for n, m in enumerate(marks) if identity(m.trail) == identity(mark.trail)), None)


def _is_ambiguous(marks: list[Mark]) -> bool:
    return any(a.kinds & b.kinds and a.trail.source != b.trail.source for a in marks for b in marks)


def _is_whole(operand: Operand) -> bool:
    view, storage = operand.view, operand.storage
    return not (
        isinstance(view, Buffer) and storage and view.numel * view.format.size < storage.size
    )


def _in_view(labels: Map, operand: Operand) -> Map | None:
    """The labels of the operand's own elements, in its shape."""
    view, storage = operand.view, operand.storage
    if not isinstance(view, Buffer) or storage is None:
        return None
    size = view.format.size
    if labels.shape != (storage.size // size,):
        return None
    offset, strides = (view.address - storage.start) // size, [s // size for s in view.strides]
    return operand.own_labels(labels, offset, strides)
