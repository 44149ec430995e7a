"""Gives each backend its buffers in one call, and does on a host copy what it cannot do."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..base.errors import BackendError, quoted
from . import registry
from .formats import Format
from .protocol import Backend, Buffer, Tally, Verdict, defines


class Job(NamedTuple):
    """One tensor to unscale."""

    name: str
    source: Buffer
    target: Buffer


def find_nonfinite(buffers: Sequence[Buffer]) -> bool:
    direct, copied = _route("find_nonfinite", buffers)
    # Every device is started before any is waited for.
    verdicts = [
        _given(backend, backend.find_nonfinite([buffers[n] for n in own]))
        for backend, own in direct.items()
    ]
    return any(verdicts) or any(
        registry.host_backend().find_nonfinite([on_host(buffers[number])]) for number in copied
    )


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
        if target.device != "cpu" and not defines(registry.require(target.device), "from_host"):
            raise BackendError(
                f"cannot write to {quoted(name)}: the backend for {target.device} has no from_host"
            )
    verdicts = [
        _given(backend, backend.unscale(*_sides(jobs, own), scale))
        for backend, own in direct.items()
    ]
    verdicts += [_unscale_on_host(jobs[number], scale) for number in copied]
    if all(isinstance(verdict, (bool, np.bool_)) for verdict in verdicts):
        return any(verdicts)
    return Deferred(verdicts)


def can_take(scale: Buffer, jobs: Sequence[Job]) -> bool:
    """Whether all of this work is done by kernels on the scale's device, and none overwrites it."""
    low, high = scale.bounds()
    for _, _, target in jobs:
        start, end = target.bounds()
        if target.device != scale.device or (start < high and low < end):
            return False
    return not _route_jobs(jobs)[1]


class Deferred:
    """``found_inf`` of tensors on a device. Reading it as a bool waits for the device."""

    def __init__(self, parts: Sequence[Verdict]) -> None:
        self._parts = parts

    def __bool__(self) -> bool:
        self._parts = [bool(part) for part in self._parts]  # All, so that each lets go of tensors.
        return any(self._parts)

    def __or__(self, other: Verdict) -> Deferred:
        return Deferred([*self._parts, other])

    __ror__ = __or__

    def __eq__(self, other: object) -> bool:
        return bool(self) == (bool(other) if isinstance(other, Deferred) else other)

    def __hash__(self) -> int:
        return hash(bool(self))

    def __index__(self) -> int:
        return int(bool(self))

    def __add__(self, other: float) -> float:
        return bool(self) + other

    __radd__ = __add__

    def __repr__(self) -> str:
        return repr(bool(self))


def on_host(buffer: Buffer) -> Buffer:
    if buffer.device == "cpu":
        return buffer
    backend = registry.require(buffer.device)
    copy = Buffer.from_array(np.asarray(backend.to_host(buffer)))
    if (copy.format, copy.shape) != (buffer.format, buffer.shape):
        raise BackendError(
            f"the {backend.name} backend's to_host gave {copy.format.name} of shape {copy.shape} "
            f"for {buffer.format.name} of shape {buffer.shape}"
        )
    return copy


def addressable(buffer: Buffer) -> Buffer:
    """The buffer or a copy of it, of which a part can be taken by address."""
    in_place = buffer.device == "cpu" or registry.require(buffer.device).takes_views
    return buffer if in_place else on_host(buffer)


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


def _route(operation: str, buffers: Sequence[Buffer]) -> tuple[dict[Backend, list[int]], list[int]]:
    """The numbers of the buffers that each backend takes, and of those that must be copied."""
    by_device: defaultdict[str, list[int]] = defaultdict(list)
    for number, buffer in enumerate(buffers):
        by_device[buffer.device].append(number)
    direct: dict[Backend, list[int]] = {}
    copied: list[int] = []
    for device, numbers in by_device.items():
        backend = registry.require(device)
        if not defines(backend, operation):
            copied += numbers
        elif not defines(backend, "accepts"):
            direct.setdefault(backend, []).extend(numbers)
        else:
            for number in numbers:
                taken = backend.accepts(buffers[number])
                (direct.setdefault(backend, []) if taken else copied).append(number)
    return direct, copied


def _route_jobs(jobs: Sequence[Job]) -> tuple[dict[Backend, list[int]], list[int]]:
    direct, copied = _route("unscale", [job.source for job in jobs])
    for backend, own in list(direct.items()):
        if defines(backend, "accepts"):
            refused = {number for number in own if not backend.accepts(jobs[number].target)}
            copied += sorted(refused)
            direct[backend] = [number for number in own if number not in refused]
    return {backend: own for backend, own in direct.items() if own}, copied


def _unscale_on_host(job: Job, scale: float | Buffer) -> Verdict:
    _, source, target = job
    if target.device == "cpu":
        return registry.host_backend().unscale([source], [target], scale)
    values = np.empty(target.shape, target.format.dtype)
    found = registry.host_backend().unscale([on_host(source)], [Buffer.from_array(values)], scale)
    registry.require(target.device).from_host(values, target)
    return found
