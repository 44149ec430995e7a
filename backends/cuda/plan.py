"""Lays out the work for one stream as a table of 64-bit words, with one launch per format.

The table starts with the results. ``tiles.cuh`` has the structs that the rest must match.
"""

from __future__ import annotations

import functools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanguard.devices.formats import Format
from nanguard.devices.protocol import Batch, Buffer, Tally

THREADS = 256
TILE_BYTES = THREADS * 4 * 16
SCALE_TYPES = ("number", "float16", "bfloat16", "float32", "float64", "int32", "int64")

_PLANS_KEPT = 32  # A step has a few lists: gradients, weights, and those of each optimizer.
_SPAN_BYTES = 16
_TALLY_WORDS = 9
_TALLY = struct.Struct("=7Q2d")
_ALL_BITS, _SIGN = 2**64 - 1, 2**63


class Launch(NamedTuple):
    kernel: str
    offset: int
    tiles: int


class Plan(NamedTuple):
    words: NDArray[np.int64]
    result_words: int
    launches: list[Launch]


class _Job(NamedTuple):
    source: Buffer
    target: Buffer | None = None
    result: int = 0


_Axis = tuple[int, int, int, int]
"""Its extent, and its strides in the source, in the target and in row-major order."""


def find(buffers: Sequence[Buffer]) -> Plan:
    groups = defaultdict(list)
    for buffer in buffers:
        if not buffer.format.always_finite:
            reals = buffer.as_reals()
            groups[f"find_{reals.format.size}", reals.format].append(_Job(reals))
    return _plan(groups, 1)


def stats(buffers: Sequence[Buffer]) -> Plan:
    groups = defaultdict(list)
    for number, buffer in enumerate(buffers):
        fmt = buffer.format
        kernel = f"stats_complex_{fmt.part.name}" if fmt.part else f"stats_{_family(fmt)}"
        groups[kernel, fmt].append(_Job(buffer, None, number * _TALLY_WORDS))
    return _plan(groups, len(buffers) * _TALLY_WORDS)


def unscale(sources: Sequence[Buffer], targets: Sequence[Buffer], scale: float | Buffer) -> Plan:
    groups = defaultdict(list)
    for whole, whole_target in zip(sources, targets, strict=True):
        source, target = whole.as_reals(), whole_target.as_reals()
        operation = "unscale" if source.format is target.format else "master"
        groups[f"{operation}_{_family(source.format)}", source.format].append(_Job(source, target))
    return _plan(groups, 1, scale_words(scale))


def scale_words(scale: float | Buffer) -> tuple[int, int]:
    if isinstance(scale, Buffer):
        return scale.address, SCALE_TYPES.index(scale.format.name)
    return struct.unpack("q", struct.pack("d", scale))[0], 0


@functools.lru_cache(maxsize=_PLANS_KEPT)
def of_batches(batches: tuple[Batch, ...], scale: tuple[int, int] | None) -> Plan:
    """To find, or given a scale, to unscale in place.

    A plan is kept under the very addresses and sizes that it holds. So it is only ever given out
    for tensors that lie there now, and it keeps none alive.
    """
    from .._batches import dense_jobs  # Without a compiler there is none, and so are no batches.

    table, launches = bytearray(8), []
    for fmt, spans in batches:
        offset = len(table) // 8
        axis = 0, fmt.size, fmt.size, 0  # All can share it: a first axis's extent is never read.
        jobs, tiles = dense_jobs(spans, fmt.size, TILE_BYTES, offset)
        header = _header(fmt, len(spans) // _SPAN_BYTES, tiles, (0, 0, 0), scale or (0, 0))
        kernel = f"unscale_{fmt.name}" if scale else f"find_{fmt.size}"
        launches.append(Launch(kernel, offset + len(axis), tiles))
        table += struct.pack(f"{len(axis) + len(header)}q", *axis, *header)
        table += jobs
    return Plan(np.frombuffer(table, np.int64), 1, launches)


def tallies(buffers: Sequence[Buffer], results: bytes) -> list[Tally]:
    """Reads what the launches of ``stats`` wrote."""
    found = []
    for buffer, fields in zip(buffers, _TALLY.iter_unpack(results), strict=True):
        nan, pos_inf, neg_inf, zero, top, bottom, first, total, big_total = fields
        repeats = 1  # Each element of a broadcast view was visited once.
        for extent, stride in zip(buffer.shape, buffer.strides, strict=True):
            repeats *= extent if extent and not stride else 1
        counts = (count * repeats for count in (nan, pos_inf, neg_inf, zero))
        tally = Tally(buffer.numel, *counts)._replace(
            first_bad=first ^ _ALL_BITS if first else None
        )
        if finite := tally.finite // repeats:
            low, high = _value_of(bottom ^ _ALL_BITS), _value_of(top)
            mean = min(max(total / finite + big_total / finite * 2.0**64, low), high)
            tally = tally._replace(min=low, max=high, mean=mean)
        found.append(tally)
    return found


def _value_of(key: int) -> float:
    bits = key ^ (_SIGN if key & _SIGN else _ALL_BITS)
    return float(struct.unpack("d", struct.pack("Q", bits))[0])


def _family(fmt: Format) -> str:
    return "byte" if fmt.size == 1 else fmt.name


def _plan(
    groups: dict[tuple[str, Format], list[_Job]], result_words: int, scale: Sequence[int] = (0, 0)
) -> Plan:
    words, launches = [0] * result_words, []
    for (kernel, fmt), jobs in groups.items():
        table = [0, 0, 0]
        if fmt.size == 1 and not kernel.startswith("find"):
            values, steps = _byte_table(fmt)
            table = [len(words), len(words) + len(values), len(steps)]
            words += [*values, *steps]
        records: list[int] = []
        count = tiles = 0
        for source, target, result in jobs:
            if 0 in source.shape:
                continue
            start, target_start, first_rank, axes = _in_memory_order(source, target)
            numel, lead = _extent_and_lead(start, target_start, axes, source, target)
            end = tiles - (-(numel + max(lead, 0)) * fmt.size // TILE_BYTES)
            records += (start, target_start, numel, lead, tiles, end, result)
            records += (first_rank, len(axes), len(words))
            for axis in axes:
                words += axis
            count, tiles = count + 1, end
        if count:
            launches.append(Launch(kernel, len(words), tiles))
            words += (*_header(fmt, count, tiles, table, scale), *records)
    return Plan(np.array(words, np.int64), result_words, launches)


def _header(
    fmt: Format, jobs: int, tiles: int, table: Sequence[int], scale: Sequence[int]
) -> Sequence[int]:
    return jobs, tiles, fmt.bad_mask, fmt.only_nan or 0, *table, *scale


def _in_memory_order(source: Buffer, target: Buffer | None) -> tuple[int, int, int, list[_Axis]]:
    """Where the walk starts in the source, the target and row-major order, and its axes."""
    start, target_start = source.address, target.address if target else 0
    target_strides = target.strides if target else (0,) * len(source.shape)
    leading = 2 if target else 1  # Writes matter more than reads.
    axes, first_rank, rank = [], 0, 1
    for extent, step, target_step in zip(
        source.shape[::-1], source.strides[::-1], target_strides[::-1], strict=True
    ):
        axis = extent, step, target_step, rank
        if axis[leading] < 0:
            start += (extent - 1) * step
            target_start += (extent - 1) * target_step
            first_rank += (extent - 1) * rank
            axis = extent, -step, -target_step, -rank
        if extent > 1 and axis[leading]:
            axes.append(axis)
        rank *= extent
    axes.sort(key=lambda axis: axis[leading])

    joined: list[_Axis] = []
    for axis in axes:
        if joined and axis[1:] == tuple(joined[-1][0] * step for step in joined[-1][1:]):
            joined[-1] = (joined[-1][0] * axis[0], *joined[-1][1:])
        else:
            joined.append(axis)
    return start, target_start, first_rank, joined[::-1]


def _extent_and_lead(
    start: int, target_start: int, axes: list[_Axis], source: Buffer, target: Buffer | None
) -> tuple[int, int]:
    """The number of elements to visit, and ``Job.lead``."""
    size, target_size = source.format.size, target.format.size if target else 0
    numel, dense = 1, start % size == 0
    for extent, step, target_step, _ in reversed(axes):
        dense = dense and (step, target_step) == (numel * size, numel * target_size)
        numel *= extent
    lead = start % 16 // size
    # Stores are vectors too, so the target must reach a 16-byte edge with the source.
    return numel, lead if dense and (target_start - lead * target_size) % 16 == 0 else -1


@functools.cache
def _byte_table(fmt: Format) -> tuple[list[int], list[int]]:
    """``ByteTable``'s values and steps, as NumPy's own casts give them."""
    with np.errstate(all="ignore"):
        values = np.arange(256, dtype=np.uint8).view(fmt.dtype).astype(np.float32).view(np.uint32)
        if fmt.always_finite:
            return values.tolist(), []
        # A tie between two such values fits in 16 bits, so rounding changes only at or after one.
        bits = (
            np.arange(1 << 16, dtype=np.uint32)[:, np.newaxis] << 16 | np.array([0, 1], np.uint32)
        ).ravel()
        rounded = bits.view(np.float32).astype(fmt.dtype).view(np.uint8)
    changes = np.flatnonzero(np.diff(rounded.astype(np.int64), prepend=-1))
    return values.tolist(), (bits[changes].astype(np.int64) << 8 | rounded[changes]).tolist()
