"""The CUDA backend: reduction kernels that CuPy compiles, run on each tensor's own stream."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nanguard.base.errors import warn
from nanguard.devices.formats import FLOAT32, Format
from nanguard.devices.protocol import PROTOCOL, Backend, Batch, Buffer, Tally, Verdict
from nanguard.devices.self_checks import SelfChecks
from nanguard.devices.verdicts import Deferred

from . import plan, selfcheck
from .driver import Driver


class CudaBackend(Backend):
    protocol = PROTOCOL
    name = device = "cuda"
    takes_views = True

    def __init__(self) -> None:
        self._driver = Driver()
        self._checks, self._has_warned = SelfChecks(), False

    def accepts(self, buffer: Buffer) -> bool:
        size = buffer.format.real.size
        if size > 8 or buffer.swapped or any(n % size for n in (buffer.address, *buffer.strides)):
            return False
        return not self._problem(buffer.device, buffer.stream, buffer.format)

    def accepts_scale(self, scale: Buffer) -> bool:
        return scale.format.name in plan.SCALE_TYPES and self.accepts(scale)

    def find_nonfinite(self, buffers: Sequence[Buffer]) -> Verdict:
        tickets = []
        for (device, stream), numbers in self._queues(buffers).items():
            own = [buffers[number] for number in numbers]
            tickets.append(self._driver.submit(device, stream, plan.find(own), own))
        return Deferred(tickets)

    def stats(self, buffers: Sequence[Buffer]) -> list[Tally]:
        queued = []
        for (device, stream), numbers in self._queues(buffers).items():
            own = [buffers[number] for number in numbers]
            queued.append((numbers, own, self._driver.submit(device, stream, plan.stats(own), own)))
        tallies: dict[int, Tally] = {}
        for numbers, own, ticket in queued:
            tallies.update(zip(numbers, plan.tallies(own, ticket.results()), strict=True))
        return [tallies[number] for number in range(len(buffers))]

    def unscale(
        self, sources: Sequence[Buffer], targets: Sequence[Buffer], scale: float | Buffer
    ) -> Verdict:
        tickets = []
        for (device, stream), numbers in self._queues(targets).items():
            reads, writes = ([side[number] for number in numbers] for side in (sources, targets))
            work = plan.unscale(reads, writes, scale)
            if isinstance(scale, Buffer):
                reads.append(scale)
            others = {buffer.stream for buffer in reads} - {stream}
            tickets.append(self._driver.submit(device, stream, work, (reads, writes), others))
        return Deferred(tickets)

    def find_in_batches(
        self, device: str, stream: int, batches: tuple[Batch, ...], owner: object
    ) -> Verdict | None:
        if any(self._problem(device, stream, batch.format) for batch in batches):
            return None
        work = plan.of_batches(batches, None)
        return self._driver.submit(self._number(device), stream, work, owner)

    def unscale_batches(
        self, device: str, stream: int, batches: tuple[Batch, ...], owner: object, scale: Any
    ) -> Verdict | None:
        if any(self._problem(device, stream, batch.format) for batch in batches):
            return None
        if isinstance(scale, Buffer) and not (scale.stream == stream and self.accepts_scale(scale)):
            return None
        work = plan.of_batches(batches, plan.scale_words(scale))
        return self._driver.submit(self._number(device), stream, work, (owner, scale))

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        return buffer.view_of(self._driver.download(self._number(buffer.device), buffer))

    def from_host(self, values: NDArray[Any], buffer: Buffer) -> None:
        number = self._number(buffer.device)
        copy = self._driver.download(number, buffer)  # For the bytes between its elements.
        buffer.view_of(copy)[...] = values
        self._driver.upload(number, buffer, copy)

    def from_numpy(self, values: NDArray[Any]) -> Any:
        return self._uploaded(self._driver.current_device(), values).owner

    def empty_like(self, buffer: Buffer, dtype: np.dtype[Any]) -> Any:
        return self._driver.empty(self._number(buffer.device), buffer.stream, buffer.shape, dtype)

    def device_of(self, address: int) -> str:
        return f"cuda:{self._driver.device_of(address)}"

    def instruction_set(self) -> str:
        number = self._driver.current_device()
        broken = self._problem(f"cuda:{number}", 0, FLOAT32)
        return "none: its kernels do not work" if broken else self._driver.describe(number)

    def _number(self, device: str) -> int:
        return int(device.partition(":")[2] or self._driver.current_device())

    def _queues(self, buffers: Sequence[Buffer]) -> dict[tuple[int, int], list[int]]:
        """The numbers of the buffers on each device and stream."""
        numbers = {device: self._number(device) for device in {b.device for b in buffers}}
        queues: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for number, buffer in enumerate(buffers):
            queues[numbers[buffer.device], buffer.stream].append(number)
        return queues

    def _uploaded(self, number: int, values: NDArray[Any]) -> Buffer:
        stream = self._driver.current_stream() if number == self._driver.current_device() else 0
        array = self._driver.empty(number, stream, values.shape, values.dtype)
        layout = f"cuda:{number}", values.dtype, values.shape
        buffer = Buffer.on_device(array, *layout, address=array.data.ptr, stream=stream)
        self._driver.upload(number, buffer, np.ascontiguousarray(values))
        return buffer

    def _problem(self, device: str, stream: int, fmt: Format) -> str | None:
        """Why a format's kernels cannot be used on a device. They are tried on first use."""

        def check() -> str | None:
            self._driver.refuse_capture(number := self._number(device), stream)
            wrong = selfcheck.problem(self, fmt, functools.partial(self._uploaded, number))
            return wrong and f"they failed their self-check: {wrong}"

        problem = self._checks.problem((device, fmt), check)
        if problem and not self._has_warned:
            self._has_warned = True
            warn(f"{device} tensors take a slower route than the {fmt.name} kernels: {problem}")
        return problem
