"""Every call into CuPy: compiling, launching, copying, and keeping memory alive meanwhile."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import re
import sys
from collections.abc import Iterable, Iterator
from importlib import resources
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nanguard.base.errors import refuse_capture
from nanguard.devices.protocol import Buffer

from .plan import THREADS, Plan

OPTIONS = ("--std=c++17",)
_FILES = ("numbers.cuh", "tiles.cuh", "find.cu", "stats.cu", "unscale.cu")
_LEGACY_STREAM = 1
_BLOCKS_PER_PROCESSOR = 32  # Several waves, so that the last one leaves little idle.


def source(kernel: str | None = None) -> str:
    """As one text, because CuPy's cache would not notice a change in an included file.

    Given a kernel's name it has that one alone, so that none is compiled unless it is needed.
    """
    folder = resources.files(__package__) / "src"
    text = "\n".join((folder / name).read_text() for name in _FILES)
    return text if kernel is None else re.sub(rf"(?m)^KERNEL\((?!{kernel},).*$", "", text)


class Ticket:
    """Work that has been queued. It holds all the memory involved until that work is done."""

    def __init__(self, driver: Driver, number: int, stream: int, queued: _Queued) -> None:
        self._driver, self._number, self._stream = driver, number, stream
        self._state: _Queued | bytes = queued

    @property
    def device(self) -> str:
        return f"cuda:{self._number}"

    def is_done(self) -> bool:
        with self._driver.on(self._number):
            return isinstance(state := self._state, bytes) or bool(state.event.done)

    def results(self) -> bytes:
        state = self._state  # Read once, as another thread may be here too.
        if not isinstance(state, bytes):
            with self._driver.on(self._number):  # The event is destroyed in here too.
                state.event.synchronize()
                self._state = state = ctypes.string_at(state.staging.ptr, state.size)
        return state

    def __bool__(self) -> bool:
        return any(self.results())

    def write_to(self, flag: Buffer) -> bool:
        is_in_order = (flag.device, flag.stream) == (self.device, self._stream)
        is_int32 = flag.format.name == "int32" and flag.numel == 1
        if isinstance(state := self._state, bytes) or not (is_in_order and is_int32):
            return False
        self._driver.copy_flag(self._number, state, flag)
        self._state = state._replace(held=None)
        return True


class _Queued(NamedTuple):
    event: Any
    staging: Any
    table: Any
    size: int
    """Of the results, in bytes. They start the table, and are copied to the staging memory."""
    held: object


class Driver:
    def __init__(self) -> None:
        import cupy

        self._cupy, self._cuda, self._runtime = cupy, cupy.cuda, cupy.cuda.runtime
        if not self._cuda.is_available():
            raise OSError("CuPy is installed, but finds no GPU or no NVIDIA driver")
        # Pools of our own: CuPy's hand out memory that work on another stream may still be using.
        self._pool, self._pinned_pool = self._cuda.MemoryPool(), self._cuda.PinnedMemoryPool()
        self._kernels: dict[str, Any] = {}
        self._most_blocks: dict[int, int] = {}
        self._queued: collections.deque[Ticket] = collections.deque()

    def current_device(self) -> int:
        return int(self._runtime.getDevice())

    def device_of(self, address: int) -> int:
        device = int(self._runtime.pointerGetAttributes(address).device) if address else -1
        return device if device >= 0 else self.current_device()

    def describe(self, device: int) -> str:
        with self.on(device):
            return f"sm_{self._cuda.Device(device).compute_capability}"

    def refuse_capture(self, device: int, stream: int) -> None:
        """The default stream is never captured, and to ask about it would end another's capture."""
        if stream > _LEGACY_STREAM:
            with self.on(device):
                if self._runtime.streamIsCapturing(stream):
                    refuse_capture()

    def submit(
        self, device: int, stream: int, plan: Plan, held: object, others: Iterable[int] = ()
    ) -> Ticket:
        """Queues a plan, and never waits. It is also ordered within the ``others`` streams."""
        runtime, words = self._runtime, plan.words
        with self.on(device):
            self.refuse_capture(device, stream)
            self._release_finished()
            most_blocks = self._blocks_for(device)
            kernels = [self._kernel(launch.kernel) for launch in plan.launches]
            # Pinned, because a copy from ordinary memory may wait for the stream.
            staging, table = self._pinned_pool.malloc(words.nbytes), self._pool.malloc(words.nbytes)
            ctypes.memmove(staging.ptr, words.ctypes.data, words.nbytes)
            queue, size = self._stream(stream), 8 * plan.result_words
            other_queues = [self._stream(other) for other in others]
            for other in other_queues:
                queue.wait_event(other.record(self._event()))
            queued = _Queued(done := self._event(), staging, table, size, held)
            ticket = Ticket(self, device, stream, queued)
            try:
                upload = runtime.memcpyHostToDevice
                runtime.memcpyAsync(table.ptr, staging.ptr, words.nbytes, upload, stream)
                for kernel, (_, offset, tiles) in zip(kernels, plan.launches, strict=True):
                    arguments = np.int64(table.ptr), np.int64(offset)
                    kernel((min(tiles, most_blocks),), (THREADS,), arguments, stream=queue)
                download = runtime.memcpyDeviceToHost
                runtime.memcpyAsync(staging.ptr, table.ptr, size, download, stream)
            finally:  # After an interrupt too, or a queued kernel would run the next call's plan.
                queue.record(done)
                self._queued.append(ticket)
            for other in other_queues:
                other.wait_event(done)
        return ticket

    def copy_flag(self, device: int, queued: _Queued, flag: Buffer) -> None:
        runtime, stream = self._runtime, flag.stream
        with self.on(device):
            self.refuse_capture(device, stream)
            kind = runtime.memcpyDeviceToDevice
            runtime.memcpyAsync(flag.address, queued.table.ptr, flag.format.size, kind, stream)
            done = self._stream(stream).record(self._event())
        self._queued.append(Ticket(self, device, stream, queued._replace(event=done, held=flag)))

    def download(self, device: int, buffer: Buffer) -> NDArray[np.uint8]:
        """The bytes between the buffer's bounds."""
        low, high = buffer.bounds()
        copy = np.empty(high - low, np.uint8)
        self._copy(device, buffer.stream, copy.ctypes.data, low, copy.nbytes)
        return copy

    def upload(self, device: int, buffer: Buffer, copy: NDArray[Any]) -> None:
        self._copy(device, buffer.stream, buffer.bounds()[0], copy.ctypes.data, copy.nbytes)

    def empty(self, device: int, stream: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        with self.on(device):
            # Not `with stream`, which on leaving forgets a stream that the user set by `use()`.
            before = self._cuda.get_current_stream()
            self._stream(stream).use()
            try:
                return self._cupy.empty(shape, dtype)
            finally:
                before.use()

    def current_stream(self) -> int:
        return int(self._cuda.get_current_stream().ptr)

    @contextlib.contextmanager
    def on(self, device: int) -> Iterator[None]:
        """Not CuPy's ``with Device``, which on leaving makes a context on the GPU that was current.

        In a program that never set one, that is GPU 0 in every rank, at half a gigabyte each.
        Almost any call to CUDA's runtime may do the same, so every one is made in here.
        """
        if device == self.current_device():
            yield
            return
        cuda = _cuda_driver()
        _require(cuda.cuCtxPushCurrent_v2(_primary_context(device)))
        try:
            yield
        finally:
            _require(cuda.cuCtxPopCurrent_v2(ctypes.pointer(ctypes.c_void_p())))

    def _copy(self, device: int, stream: int, to: int, start: int, size: int) -> None:
        if size:
            with self.on(device):
                self.refuse_capture(device, stream)
                self._runtime.memcpyAsync(to, start, size, self._runtime.memcpyDefault, stream)
                self._runtime.streamSynchronize(stream)

    def _kernel(self, name: str) -> Any:
        """CuPy compiles it for each device that asks, and keeps the result on disk."""
        if name not in self._kernels:
            self._kernels[name] = self._cupy.RawKernel(source(name), name, OPTIONS)
        return self._kernels[name].kernel

    def _blocks_for(self, device: int) -> int:
        if device not in self._most_blocks:
            processors = self._cuda.Device(device).attributes["MultiProcessorCount"]
            self._most_blocks[device] = _BLOCKS_PER_PROCESSOR * processors
        return self._most_blocks[device]

    def _event(self) -> Any:
        return self._cuda.Event(disable_timing=True)

    def _stream(self, pointer: int) -> Any:
        return self._cuda.Stream.from_external(_External(pointer))

    def _release_finished(self) -> None:
        """Oldest first, so that a host that is far ahead does not ask about each at each call."""
        with contextlib.suppress(IndexError, ValueError):  # Another thread may be here too.
            while (ticket := self._queued[0]).is_done():
                ticket.results()
                self._queued.remove(ticket)


@functools.cache
def _cuda_driver() -> Any:
    """For the few calls that CuPy does not wrap."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.cache
def _primary_context(number: int) -> ctypes.c_void_p:
    """The one that the tensors on that GPU are in already."""
    cuda, device, context = _cuda_driver(), ctypes.c_int(), ctypes.c_void_p()
    _require(cuda.cuDeviceGet(ctypes.pointer(device), number))
    _require(cuda.cuDevicePrimaryCtxRetain(ctypes.pointer(context), device))
    return context


def _require(status: int) -> None:
    if status:
        raise OSError(f"the CUDA driver gave error {status} on switching to another GPU")


class _External:
    """Another library's stream, in the form in which CuPy adopts one."""

    def __init__(self, pointer: int) -> None:
        self._pointer = pointer

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._pointer
