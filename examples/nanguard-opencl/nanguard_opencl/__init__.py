"""A nanguard backend for ``pyopencl.array.Array``."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array
from numpy.typing import NDArray

from nanguard import Backend, Buffer

_FORMATS = ("float32", "float16", "bfloat16")
_ELEMENTS_PER_ITEM, _MOST_ITEMS = 1024, 4096


class OpenCLBackend(Backend):
    protocol = 1
    name = device = "opencl"

    def __init__(self) -> None:
        self._lock = threading.Lock()  # A kernel object holds its arguments until it is queued.

    def owns(self, cls: type) -> bool:
        return issubclass(cls, cl.array.Array)

    def as_buffer(self, array: Any) -> Buffer:
        memory = array.base_data
        if memory is not None and not isinstance(memory, cl.MemoryObjectHolder):
            raise TypeError("it is in shared virtual memory, which this backend does not take")
        parent = memory and (memory.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or memory)
        return Buffer.on_device(
            array,
            "opencl",
            array.dtype,
            array.shape,
            strides=array.strides,
            address=_origin(memory) + array.offset,
            handle=parent and parent.int_ptr,
            writable=not (memory and memory.flags & cl.mem_flags.READ_ONLY),
        )

    def from_numpy(self, values: NDArray[Any]) -> Any:
        return cl.array.to_device(_default_queue(), np.array(values, order="C"))

    def empty_like(self, buffer: Buffer, dtype: np.dtype[Any]) -> Any:
        return cl.array.empty(_queue(buffer), buffer.shape, dtype)

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        return buffer.view_of(_download(buffer))

    def from_host(self, values: NDArray[Any], buffer: Buffer) -> None:
        copy = _download(buffer)  # For the bytes between a view's elements.
        buffer.view_of(copy)[...] = values
        if copy.size:
            memory = buffer.owner.base_data
            cl.enqueue_copy(
                _queue(buffer), memory, copy, dst_offset=buffer.bounds()[0] - _origin(memory)
            )

    def accepts(self, buffer: Buffer) -> bool:
        dense = buffer.numel and buffer.owner.flags.c_contiguous and not buffer.swapped
        if not dense or buffer.format.name not in _FORMATS or buffer.address % buffer.format.size:
            return False
        device = _queue(buffer).device
        return bool(
            device.double_fp_config and device.single_fp_config & cl.device_fp_config.DENORM
        )

    def find_nonfinite(self, buffers: Sequence[Buffer]) -> bool:
        flags = [self._run("find", buffer, np.int32) for buffer in buffers]
        return any(flag.get().any() for flag in flags)

    def stats(self, buffers: Sequence[Buffer]) -> list[Any]:
        results = [self._run("stats", buffer, np.float64) for buffer in buffers]
        tallies = []
        for buffer, result in zip(buffers, results, strict=True):
            rows = result.get()
            *counts, total = rows[:, :5].sum(axis=0).tolist()
            low, negated_high, first = rows[:, 5:].min(axis=0).tolist()
            tally = self.Tally(buffer.numel, *map(int, counts))
            if tally.finite:
                tally = tally._replace(min=low, max=-negated_high, mean=total / tally.finite)
            tallies.append(tally._replace(first_bad=int(first) if first < buffer.numel else None))
        return tallies

    def unscale(self, sources: Sequence[Buffer], targets: Sequence[Buffer], scale: float) -> bool:
        flags = []
        for source, target in zip(sources, targets, strict=True):
            if target.owner.context != source.owner.context:
                raise ValueError("a source and its target are in different OpenCL contexts")
        for source, target in zip(sources, targets, strict=True):
            kernel = "unscale" if source.format is target.format else "master"
            flags.append(self._run(kernel, source, np.int32, target, np.float32(1 / scale)))
        return sum(bool(flag.get().any()) for flag in flags) > 0  # Waits for every write.

    def instruction_set(self) -> str:
        return f"OpenCL on {_default_queue().device.name.strip()}"

    def _run(
        self, name: str, source: Buffer, dtype: Any, target: Buffer | None = None, *rest: Any
    ) -> Any:
        """Queues a kernel after the arrays' own work, and returns the array of its results."""
        queue, items = _queue(source), min(-(-source.numel // _ELEMENTS_PER_ITEM), _MOST_ITEMS)
        result = cl.array.to_device(queue, np.zeros((items, 8) if name == "stats" else 1, dtype))
        arguments = [*_place(source), np.int64(source.numel), result.data]
        earlier = [*source.owner.events]
        if target is not None:
            arguments += [*_place(target), *rest]
            earlier += target.owner.events
        kernel = _kernels(queue.context, source.format.name)[name]
        with self._lock:
            result.add_event(kernel(queue, (items,), (1,), *arguments, wait_for=earlier))
        return result


@functools.cache
def _default_queue() -> Any:
    return cl.CommandQueue(cl.create_some_context(interactive=False))


def _queue(buffer: Buffer) -> Any:
    return buffer.owner.queue or cl.CommandQueue(buffer.owner.context)


def _place(buffer: Buffer) -> tuple[Any, np.int64]:
    return buffer.owner.base_data, np.int64(buffer.owner.offset // buffer.format.size)


def _origin(memory: Any) -> int:
    """Where a sub-buffer starts in its parent. Addresses count from there, so overlaps show."""
    return int(memory.get_info(cl.mem_info.OFFSET)) if memory else 0


@functools.lru_cache(maxsize=32)
def _kernels(context: Any, format_name: str) -> dict[str, Any]:
    source = resources.files(__name__).joinpath("kernels.cl").read_text()
    program = cl.Program(context, source).build([f"-D{format_name.upper()}"])
    return {kernel.function_name: kernel for kernel in program.all_kernels()}


def _download(buffer: Buffer) -> NDArray[np.uint8]:
    low, high = buffer.bounds()
    copy, array = np.empty(high - low, np.uint8), buffer.owner
    if copy.size:
        cl.enqueue_copy(
            _queue(buffer),
            copy,
            array.base_data,
            src_offset=low - _origin(array.base_data),
            wait_for=array.events,
        )
    return copy
