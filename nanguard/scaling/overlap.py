"""Makes sure that every element is written once, and that no write spoils a later read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import quoted
from ..devices.dispatch import Job
from ..devices.protocol import Buffer

_MOST_WORK: Any = 100_000  # The exact test is NP-hard. Views made by slicing take a few steps.


def distinct(jobs: Sequence[Job], *, reads_matter: bool) -> list[Job]:
    """The jobs without their repeats. Raises if any other memory is shared.

    ``reads_matter`` says that a target may be another job's source.
    """
    spaces: dict[object, int] = {}

    def space(buffer: Buffer) -> int:
        return spaces.setdefault((buffer.device, buffer.handle), len(spaces))

    spans = []
    for number, (name, source, target) in enumerate(jobs):
        low, high = target.bounds()
        if low == high:
            continue
        if _overlaps_itself(target):
            raise ValueError(
                f"cannot write to {quoted(name)}: it overlaps itself, as a broadcast view does, "
                "so some values would be scaled more than once"
            )
        spans.append((space(target), low, high, number, True))
        if reads_matter and not _same_layout(source, target):
            spans.append((space(source), *source.bounds(), number, False))

    repeats: set[int] = set()
    arrays: dict[tuple[int, bool], NDArray[Any]] = {}

    def array(number: int, written: bool) -> NDArray[Any]:
        if (number, written) not in arrays:
            job = jobs[number]
            arrays[number, written] = _outline(job.target if written else job.source)
        return arrays[number, written]

    open_spans: list[tuple[int, int, int, int, bool]] = []
    for span in sorted(spans):
        where, low, _, number, written = span
        open_spans = [each for each in open_spans if each[0] == where and each[2] > low]
        for *_, other, other_written in open_spans:
            if number in repeats or other in repeats or not (written or other_written):
                continue
            if not _share(array(number, written), array(other, other_written)):
                continue
            if number == other or not _is_repeat(jobs[number], jobs[other]):
                first, second = (quoted(jobs[n].name) for n in sorted((number, other)))
                pair = f"{first} and its out" if number == other else f"{first} and {second}"
                raise ValueError(f"cannot unscale: {pair} overlap in memory without being the same")
            repeats.add(number)
        if number not in repeats:
            open_spans.append(span)
    return [job for number, job in enumerate(jobs) if number not in repeats]


def _outline(buffer: Buffer) -> NDArray[Any]:
    """An array that must not be read. It is moved, because NumPy takes address 0 for none."""
    return buffer._replace(address=buffer.address + 1).as_array()


def _share(a: NDArray[Any], b: NDArray[Any]) -> bool:
    try:
        return bool(np.shares_memory(a, b, _MOST_WORK))
    except np.exceptions.TooHardError:
        return True


def _axes(buffer: Buffer) -> list[tuple[int, int]]:
    """The stride and extent of each axis that is longer than 1, smallest stride first."""
    pairs = zip(buffer.strides, buffer.shape, strict=True)
    return sorted([(abs(stride), extent) for stride, extent in pairs if extent > 1])


def _overlaps_itself(buffer: Buffer) -> bool:
    reach = buffer.format.size
    for stride, extent in _axes(buffer):
        if stride < reach:
            break
        reach += stride * (extent - 1)
    else:
        return False
    # If two elements meet, so do two that first differ on some axis where one of them is at 0.
    array = _outline(buffer)
    while array.ndim:
        if _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


def _same_layout(a: Buffer, b: Buffer) -> bool:
    """Each index names the same bytes in both, read in the same way."""
    if a is b:
        return True
    mine, theirs = ((x.device, x.handle, x.address, x.format, x.swapped, x.shape) for x in (a, b))
    axes = zip(a.shape, a.strides, b.strides, strict=True)
    return mine == theirs and all(extent == 1 or x == y for extent, x, y in axes)


def _elements(buffer: Buffer) -> tuple[object, ...]:
    """Equal for two views of the same numbers, such as a tensor and its transpose."""
    reals = buffer.as_reals()
    joined: list[tuple[int, int]] = []
    for stride, extent in _axes(reals):
        if joined and joined[-1][0] * joined[-1][1] == stride:
            joined[-1] = joined[-1][0], joined[-1][1] * extent
        else:
            joined.append((stride, extent))
    return reals.bounds(), reals.format, reals.swapped, joined


def _is_repeat(a: Job, b: Job) -> bool:
    if _same_layout(a.source, a.target) and _same_layout(b.source, b.target):
        return _elements(a.target) == _elements(b.target)
    return _same_layout(a.source, b.source) and _same_layout(a.target, b.target)
