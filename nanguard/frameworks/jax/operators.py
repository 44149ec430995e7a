"""JAX's own operators as a backend, for a device that has no other.

Each shard is worked on by itself, where it lies. A function of the whole array would hold
collectives, and so would hang unless every process called it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from ...base.errors import warn
from ...devices.formats import Format
from ...devices.protocol import PROTOCOL, Backend, Buffer, Tally, Verdict, dense_strides
from ...devices.self_checks import SelfChecks
from ...tensors.views import shifted, unravel
from . import arithmetic, compat, placement

_RUN = 8
"""The most arrays in one call. They have one shape, so that a long list needs few compilations."""
_SMALL, _SMALL_RUN = 1 << 14, 64
"""Arrays of up to that many elements are checked so many at a time, whatever their shapes."""
_SAMPLE = 5000  # Elements: more than one pass of a vector loop or of a block of threads.


@dataclass
class Slot:
    """Owns a buffer that has no address. An array cannot be written, so a result replaces it."""

    array: Any


def buffer_of(array: Any, fmt: Format | None = None) -> Buffer:
    """With a format, it stands for a result that is to be laid out as the array is."""
    layout = placement.device_of(array), fmt.dtype if fmt else array.dtype, array.shape
    return Buffer.on_device(Slot(array), *layout, writable=fmt is not None)


class Flags:
    """Whether any of some booleans, on any devices, is true."""

    def __init__(self, flags: list[Any]) -> None:
        self._flags = flags

    def __bool__(self) -> bool:
        return any(_read(self._flags))


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """Keeps our operations from a trace, a transformation and the program's own settings."""
    with (
        compat.eval_context(),
        compat.without_mesh(),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.numpy_dtype_promotion("standard"),
        jax.transfer_guard("allow"),
    ):
        yield


@contextlib.contextmanager
def _beside(array: Any) -> Iterator[None]:
    """JAX would move an uncommitted array to the default device, and narrow a 64-bit one."""
    with (
        jax.default_device(placement.first_device(array)),
        jax.enable_x64(arithmetic.needs_x64(array)),
    ):
        yield


def _read(results: Any) -> Any:
    """Every copy is started before any is waited for."""
    with jax.transfer_guard("allow"):
        return jax.device_get(results)


def _in_runs(
    work: Callable[[list[Any]], Any], arrays: Sequence[Any], most: int, *, by_shape: bool = True
) -> list[tuple[list[int], Any]]:
    """Calls ``work`` on runs of like arrays. Gives each run's numbers, with its result."""
    alike, done = defaultdict(list), []
    for number, array in enumerate(arrays):
        shape = array.shape if by_shape else None
        alike[array.sharding, array.committed, array.dtype, shape].append(number)
    with _unseen():
        for numbers in alike.values():
            with _beside(arrays[numbers[0]]):
                for start in range(0, len(numbers), most):
                    run = numbers[start : start + most]
                    done.append((run, work([arrays[number] for number in run])))
    return done


def find(arrays: Sequence[Any]) -> Verdict:
    floats = [x for x in arrays if x.size and not arithmetic.format_in(x).always_finite]
    parts = [part.data for array in floats for part in placement.distinct_parts(array)]
    small = sorted((part for part in parts if part.size <= _SMALL), key=lambda part: part.shape)
    done = _in_runs(arithmetic.any_nonfinite, [x for x in parts if x.size > _SMALL], _RUN)
    done += _in_runs(arithmetic.any_nonfinite_in_small, small, _SMALL_RUN, by_shape=False)
    return Flags([flag for _, flag in done]) if done else False


def sizes(arrays: Sequence[Any]) -> list[float]:
    """Each one's largest magnitude, but a real scalar's own value, with one wait for them all."""
    parts = [(n, part.data) for n, x in enumerate(arrays) for part in placement.distinct_parts(x)]
    scalars = {n: x for n, x in parts if not (x.ndim or arithmetic.format_in(x).part)}
    parts = sorted(
        ((n, x) for n, x in parts if x.size and n not in scalars), key=lambda p: p[1].size
    )
    small, large = ([p for p in parts if (p[1].size > _SMALL) is side] for side in (False, True))
    done = [
        _in_runs(arithmetic.peaks_of_small, [x for _, x in small], _SMALL_RUN, by_shape=False),
        _in_runs(arithmetic.peaks, [x for _, x in large], _RUN),
    ]
    values, read = _read((scalars, [[peaks for _, peaks in runs] for runs in done]))
    found = [float(values.get(number, 0.0)) for number in range(len(arrays))]
    for own, runs, results in zip((small, large), done, read, strict=True):
        for (run, _), peaks in zip(runs, results, strict=True):
            for place, peak in zip(run, peaks.tolist(), strict=True):
                number = own[place][0]
                found[number] = math.inf if math.isnan(peak) else max(found[number], peak)
    return found


def copy_out(array: Any, host: NDArray[Any]) -> Callable[[], Any]:
    """Fills ``host``, and gives what makes an array from it that is placed as this one is."""
    host[...] = _read(array)
    sharding, device = array.sharding if array.committed else None, placement.first_device(array)
    is_weak, is_wide = array.weak_type and not array.ndim, arithmetic.needs_x64(array)

    def make() -> Any:
        with _unseen(), jax.default_device(device), jax.enable_x64(is_wide):
            # JAX may adopt the memory, and a scalar that lost its weak type would be traced anew.
            return jax.device_put(host.item() if is_weak else host.copy(), sharding)

    return make


def _tallies(arrays: Sequence[Any]) -> list[Tally]:
    parts = [
        (number, part)
        for number, array in enumerate(arrays)
        for part in (placement.distinct_parts(array) if array.size else ())
    ]
    # One array to a call, because this function takes the longest to compile.
    done = _in_runs(lambda run: arithmetic.figures(*run), [part.data for _, part in parts], 1)
    totals = [Tally()] * len(arrays)
    for (place,), figures in _read(done):
        number, (data, corner) = parts[place]
        own, first = arithmetic.tally(data.size, *figures), totals[number].first_bad
        if own.first_bad is not None:
            index = shifted(corner, unravel(own.first_bad, data.shape))
            position = int(np.ravel_multi_index(index, arrays[number].shape))
            first = position if first is None else min(first, position)
        totals[number] = totals[number].then(own)._replace(first_bad=first)
    return totals


def _unscaled(arrays: Sequence[Any], scale: float, fmt: Format) -> tuple[list[Any], list[Any]]:
    """The results, and flags that say whether any is not finite."""

    def work(run: list[Any]) -> Any:
        factor = arithmetic.factor(scale, arithmetic.format_in(run[0]), fmt)
        return arithmetic.unscaled(run, factor, fmt)

    local = [placement.local_arrays(array) for array in arrays]
    done = _in_runs(work, [each for own in local for each in own], _RUN)
    numbered = {n: x for run, (results, _) in done for n, x in zip(run, results, strict=True)}
    ordered = (numbered[number] for number in range(len(numbered)))
    results = [
        placement.assembled(array, [next(ordered) for _ in own])
        for array, own in zip(arrays, local, strict=True)
    ]
    return results, [flag for _, (_, flag) in done]


def _elements(array: Any, index: Sequence[NDArray[np.intp]]) -> NDArray[Any]:
    """A few of them, each from the shard that has it."""
    values, pending = np.empty(index[0].shape, array.dtype), []
    for data, corner in placement.distinct_parts(array):
        local = np.stack([axis - start for axis, start in zip(index, corner, strict=True)], -1)
        if (is_here := ((local >= 0) & (local < data.shape)).all(-1)).any():
            with _unseen(), _beside(data):
                pending.append((is_here, arithmetic.elements(data, tuple(local[is_here].T))))
    for is_here, own in _read(pending):
        values[is_here] = own
    return values


class Operators(Backend):
    """A scale is read first. A GPU's or a TPU's own reciprocal of it may be inexact."""

    protocol, name, takes_views = PROTOCOL, "jax", True

    def __init__(self, kind: str) -> None:
        self.device, self._checks = kind, SelfChecks()
        self._warned: set[str] = set()

    def works(self, array: Any) -> bool:
        """Each dtype's operators are tried on first use."""
        if placement.is_offloaded(array):
            which, why = f"in {array.sharding.memory_kind} memory", "JAX does not compute there"
        elif problem := self._checks.problem(array.dtype, lambda: _self_check(array)):
            which, why = f"of {array.dtype}", f"JAX's operators failed on them there: {problem}"
        else:
            return True
        if which not in self._warned:
            self._warned.add(which)
            warn(f"{self.device} arrays {which} are copied to the host, which is slow. {why}")
        return False

    def accepts(self, buffer: Buffer) -> bool:
        return self.works(buffer.owner.array)

    def find_nonfinite(self, buffers: Sequence[Buffer]) -> Verdict:
        return find([buffer.owner.array for buffer in buffers])

    def stats(self, buffers: Sequence[Buffer]) -> list[Tally]:
        return _tallies([buffer.owner.array for buffer in buffers])

    def unscale(self, sources: Sequence[Buffer], targets: Sequence[Buffer], scale: Any) -> Verdict:
        flags = []
        for fmt in dict.fromkeys(target.format for target in targets):
            own = [number for number, target in enumerate(targets) if target.format is fmt]
            results, found = _unscaled([sources[n].owner.array for n in own], scale, fmt)
            flags += found
            for number, result in zip(own, results, strict=True):
                targets[number].owner.array = result
        return Flags(flags)

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        array, size = buffer.owner.array, buffer.format.size
        whole = 0, array.shape, dense_strides(array.shape, size)
        if (buffer.address, buffer.shape, buffer.strides) == whole:
            return np.asarray(_read(array))
        offsets = buffer.address + np.tensordot(buffer.strides, np.indices(buffer.shape), 1)
        if not (array.ndim and self.works(array)):
            return np.asarray(np.take(_read(array), offsets // size))
        return _elements(array, np.unravel_index(offsets // size, array.shape))

    def from_host(self, values: NDArray[Any], buffer: Buffer) -> None:
        like = buffer.owner.array
        with _unseen(), _beside(like):
            buffer.owner.array = jax.device_put(values, like.sharding if like.committed else None)


def _self_check(like: Any) -> str | None:
    fmt = arithmetic.format_in(like)
    clean = np.ones(_SAMPLE, np.float32)
    spoilt = np.append(clean[1:], np.float32(1 if fmt.always_finite else np.nan))
    with _unseen(), _beside(like):
        hosts = [each.astype(fmt.dtype) for each in (clean, spoilt)]
        good, bad = jax.device_put(hosts, placement.first_device(like))
    (tally,) = _tallies([bad])
    if (tally.nan, tally.min, tally.max) != (not fmt.always_finite, 1, 1):
        return f"they gave {tally}"
    if fmt.always_finite:
        return None
    (doubled,), flags = _unscaled([good], 0.5, fmt)
    if Flags(flags) or not (_read(doubled) == 2).all():
        return "they unscaled wrongly"
    return None if find([bad]) and not find([good]) else "they missed a NaN, or made one up"


for_kind: Callable[[str], Operators] = functools.cache(Operators)
