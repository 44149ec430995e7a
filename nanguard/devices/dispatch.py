"""Gives each backend its buffers in one call.

What a device's backend cannot do is left to the operators of the tensor's own framework, and what
those cannot do is done on a host copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import BackendError, quoted
from . import registry
from .formats import Format
from .protocol import Backend, Buffer, Tally, Verdict, defines
from .verdicts import any_of

Routes = tuple[dict[Backend, list[int]], list[int]]
"""The numbers of the buffers that each backend takes, and of those that must be copied."""


class Job(NamedTuple):
    """One tensor to unscale."""

    name: str
    source: Buffer
    target: Buffer


def find_nonfinite(buffers: Sequence[Buffer]) -> Verdict:
    """Every device is started before any is waited for."""
    direct, copied = _route("find_nonfinite", buffers)
    verdicts = [
        _given(backend, backend.find_nonfinite([buffers[n] for n in own]))
        for backend, own in direct.items()
    ]
    copies = (on_host(buffers[number]) for number in copied)
    return any_of([*verdicts, any(registry.host_backend().find_nonfinite([x]) for x in copies)])


def stats(buffers: Sequence[Buffer]) -> list[Tally]:
    direct, copied = _route("stats", buffers)
    tallies: dict[int, Tally] = {}
    for backend, own in direct.items():
        tallies.update(zip(own, backend.stats([buffers[n] for n in own]), strict=True))
    for number in copied:
        (tallies[number],) = registry.host_backend().stats([on_host(buffers[number])])
    return [tallies[number] for number in range(len(buffers))]


def unscale(jobs: Sequence[Job], scale: float | Buffer) -> Verdict:
    """A scale may be a buffer only if the jobs ``can_take`` it."""
    direct, copied = _route_jobs(jobs)
    for name, _, target in (jobs[number] for number in copied):
        if target.device != "cpu" and not defines(_copier(target), "from_host"):
            raise BackendError(
                f"cannot write to {quoted(name)}: the backend for {target.device} has no from_host"
            )
    verdicts = [
        _given(backend, backend.unscale(*_sides(jobs, own), scale))
        for backend, own in direct.items()
    ]
    return any_of(verdicts + [_unscale_on_host(jobs[number], scale) for number in copied])


def may_take(scale: Buffer) -> bool:
    return any(backend.accepts_scale(scale) for backend in registry.backends_of(scale))


def can_take(scale: Buffer, jobs: Sequence[Job]) -> bool:
    """Whether all of this work is done on the scale's device, and none overwrites it."""
    low, high = scale.bounds()
    for _, _, target in jobs:
        start, end = target.bounds()
        overlaps = target.handle == scale.handle and start < high and low < end
        if target.device != scale.device or overlaps:
            return False
    direct, copied = _route_jobs(jobs)
    reach = registry.backends_of(scale)
    return not copied and all(each in reach and each.accepts_scale(scale) for each in direct)


def on_host(buffer: Buffer) -> Buffer:
    if buffer.device == "cpu":
        return buffer
    backend = _copier(buffer)
    copy = Buffer.from_array(np.asarray(backend.to_host(buffer)))
    if (copy.format, copy.shape) != (buffer.format, buffer.shape):
        raise BackendError(
            f"the {backend.name} backend's to_host gave {copy.format.name} of shape {copy.shape} "
            f"for {buffer.format.name} of shape {buffer.shape}"
        )
    return copy


def addressable(buffer: Buffer) -> Buffer:
    """The buffer or a copy of it, of which a part can be taken by address."""
    return buffer if buffer.device == "cpu" or _copier(buffer).takes_views else on_host(buffer)


def empty_like(buffer: Buffer, fmt: Format) -> Any:
    backend = registry.require(buffer.device)
    try:
        return backend.empty_like(buffer, fmt.dtype)
    except NotImplementedError:
        raise BackendError(f"the {backend.name} backend cannot make arrays; pass out=") from None


def has_overflow_flag(backend: Backend | None) -> bool:
    methods = "clear_overflow", "read_overflow"
    return backend is not None and all(defines(backend, method) for method in methods)


class Watch:
    """Clears a device's overflow flag, to be read after some work in place of a scan."""

    def __init__(self, device: str) -> None:
        backend = registry.backend_for(device)
        self._backend = backend if has_overflow_flag(backend) else None
        if self._backend is not None:
            self._backend.clear_overflow()

    def may_have_overflowed(self) -> bool:
        """Without a flag, there is no telling."""
        return self._backend is None or bool(self._backend.read_overflow())


def _given(backend: Backend, verdict: Verdict | None) -> Verdict:
    if verdict is None:  # It would read as clean.
        raise BackendError(f"the {backend.name} backend returned None, not whether it found any")
    return verdict


def _sides(jobs: Sequence[Job], numbers: list[int]) -> tuple[list[Buffer], list[Buffer]]:
    return [jobs[n].source for n in numbers], [jobs[n].target for n in numbers]


def _copier(buffer: Buffer) -> Backend:
    """One that can copy part of a tensor, if there is one."""
    return max(registry.backends_of(buffer), key=lambda backend: backend.takes_views)


def _route(operation: str, buffers: Sequence[Buffer]) -> Routes:
    return _routes(operation, buffers, lambda backend, n: backend.accepts(buffers[n]))


def _route_jobs(jobs: Sequence[Job]) -> Routes:
    def accepts(backend: Backend, number: int) -> bool:
        _, source, target = jobs[number]
        if source is target:
            return backend.accepts(source)
        is_in_reach = backend in registry.backends_of(target)
        return is_in_reach and backend.accepts(source) and backend.accepts(target)

    return _routes("unscale", [job.source for job in jobs], accepts)


def _routes(
    operation: str, buffers: Sequence[Buffer], accepts: Callable[[Backend, int], bool]
) -> Routes:
    alike: defaultdict[tuple[str, type], list[int]] = defaultdict(list)
    for number, buffer in enumerate(buffers):
        alike[buffer.device, type(buffer.owner)].append(number)
    direct: defaultdict[Backend, list[int]] = defaultdict(list)
    copied: list[int] = []
    for numbers in alike.values():
        for backend in registry.backends_of(buffers[numbers[0]]):
            if defines(backend, operation):
                takes_all = not defines(backend, "accepts")
                left = [] if takes_all else [n for n in numbers if not accepts(backend, n)]
                if len(left) < len(numbers):
                    direct[backend] += sorted({*numbers} - {*left}) if left else numbers
                numbers = left
        copied += numbers
    return direct, copied


def _unscale_on_host(job: Job, scale: float | Buffer) -> Verdict:
    _, source, target = job
    if target.device == "cpu":
        return registry.host_backend().unscale([source], [target], scale)
    values = np.empty(target.shape, target.format.dtype)
    found = registry.host_backend().unscale([on_host(source)], [Buffer.from_array(values)], scale)
    _copier(target).from_host(values, target)
    return found
