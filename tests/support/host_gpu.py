"""Stands where CuPy would, and runs the real CUDA source on the CPU.

Work is only queued, and runs when something waits for it, so a missing wait gives a wrong answer.
Each call has the signature of CuPy's own. As CUDA's runtime may, each makes a context on the
current device; and as CuPy's pools do, these hand out memory again as soon as it is dropped.
"""

import collections
import contextlib
import ctypes
import dataclasses
import re
import weakref
from types import SimpleNamespace

import numpy as np


class HostGpu:
    def __init__(self, library):
        self.library = library
        self.queues = collections.defaultdict(collections.deque)
        self.launches, self.waits = [], 0
        self.device = self.stream = 0
        self.allocations, self.contexts, self.capturing = {}, set(), set()

    def drain(self, key, until=lambda: False):
        while self.queues[key] and not until():
            self.queues[key].popleft()()

    def enqueue(self, stream, work):
        assert stream not in self.capturing, "this would be recorded in the user's graph"
        self.make_context()
        self.queues[self.device, stream].append(work)

    def make_context(self):
        self.contexts.add(self.device)

    def is_capturing(self, stream):
        self.make_context()
        return stream in self.capturing

    def array(self, values, device=0, stream=0):
        array = Array(self, np.array(values, order="C"), device, stream)
        self.allocations[array.values.ctypes.data] = device
        return array

    def as_cupy(self):
        runtime = SimpleNamespace(
            getDevice=lambda: self.device,
            pointerGetAttributes=self.pointer_attributes,
            memcpyAsync=self.memcpy,
            streamSynchronize=self.synchronize,
            memcpyHostToDevice=1,
            memcpyDeviceToHost=2,
            memcpyDeviceToDevice=3,
            memcpyDefault=4,
            streamIsCapturing=self.is_capturing,
        )
        cuda = SimpleNamespace(
            runtime=runtime,
            is_available=lambda: True,
            MemoryPool=lambda: Pool(self),
            PinnedMemoryPool=lambda: Pool(self),
            Device=lambda device: Device(self, device),
            Event=lambda block=False, disable_timing=False: Event(self),
            Stream=SimpleNamespace(
                from_external=lambda obj: Stream(self, obj.__cuda_stream__()[1])
            ),
            get_current_stream=lambda: Stream(self, self.stream),
        )
        return SimpleNamespace(cuda=cuda, RawKernel=self.raw_kernel, empty=self.empty)

    def as_cuda_driver(self):
        """A context is its device's number plus one."""
        earlier = []

        def answer(pointer, value):
            pointer.contents.value = value
            return 0

        def push(context):
            earlier.append(self.device)
            self.device = context.value - 1
            return 0

        def pop(pointer):
            left, self.device = self.device, earlier.pop()
            return answer(pointer, left + 1)

        return SimpleNamespace(
            cuDeviceGet=answer,
            cuDevicePrimaryCtxRetain=lambda pointer, device: answer(pointer, device.value + 1),
            cuCtxPushCurrent_v2=push,
            cuCtxPopCurrent_v2=pop,
        )

    def empty(self, shape, dtype):
        return self.array(np.full(shape, 77, dtype), self.device, self.stream)

    def pointer_attributes(self, ptr):
        nearest = max(address for address in self.allocations if address <= ptr)
        return SimpleNamespace(device=self.allocations[nearest])

    def memcpy(self, dst, src, size, kind, stream):
        self.enqueue(stream, lambda: ctypes.memmove(dst, src, size))

    def synchronize(self, stream):
        self.waits += 1
        self.make_context()
        self.drain((self.device, stream))

    def raw_kernel(self, code, name, options=()):
        assert re.findall(r"(?m)^KERNEL\((\w+),", code) == [name]

        def launch(grid, block, args, shared_mem=0, stream=None):
            assert block == (256,)
            assert all(type(argument) is np.int64 for argument in args)
            self.launches.append((name, self.device, stream.ptr))
            arguments = getattr(self.library, name), *grid, *map(ctypes.c_longlong, args)

            def work():
                assert self.library.host_launch(*arguments), "the block deadlocked"

            self.enqueue(stream.ptr, work)

        return SimpleNamespace(kernel=launch)


class Device(contextlib.AbstractContextManager):
    compute_capability = "00"

    def __init__(self, gpu, number):
        self.gpu, self.id, self.attributes = gpu, number, {"MultiProcessorCount": 1}

    def __enter__(self):
        self.before, self.gpu.device = self.gpu.device, self.id
        return self

    def __exit__(self, *_):
        self.gpu.device = self.before
        self.gpu.contexts.add(self.before)  # As cudaSetDevice does.


class Stream:
    def __init__(self, gpu, ptr):
        self.gpu, self.ptr = gpu, ptr

    def use(self):
        self.gpu.stream = self.ptr

    def record(self, event):
        event.key, reached = (self.gpu.device, self.ptr), event.reached
        self.gpu.enqueue(self.ptr, lambda: reached.append(True))
        return event

    def wait_event(self, event):
        self.gpu.enqueue(self.ptr, event.reach)


class Event:
    def __init__(self, gpu):
        self.gpu, self.reached = gpu, []
        gpu.make_context()

    def __del__(self):
        self.gpu.make_context()

    @property
    def done(self):
        self.gpu.make_context()
        return bool(self.reached)

    def reach(self):
        self.gpu.drain(self.key, lambda: self.reached)

    def synchronize(self):
        self.gpu.waits += not self.done
        self.reach()


class Pool:
    def __init__(self, gpu):
        self.gpu, self.free = gpu, collections.defaultdict(list)

    def malloc(self, size):
        self.gpu.make_context()
        free = self.free[size]
        memory = free.pop() if free else np.full(size, 0xA5, np.uint8)
        weakref.finalize(pointer := Pointer(memory.ctypes.data), free.append, memory)
        return pointer


@dataclasses.dataclass(eq=False)
class Pointer:
    ptr: int


class Array:
    """An array of a library that offers ``__cuda_array_interface__`` and nothing else."""

    def __init__(self, gpu, values, device, stream):
        self.gpu, self.values, self.number, self.stream = gpu, values, device, stream
        self.dtype, self.data = values.dtype, SimpleNamespace(ptr=values.ctypes.data)

    @property
    def __cuda_array_interface__(self):
        interface = self.values.__array_interface__
        return {**interface, "version": 3, "stream": self.stream or None}

    def view(self, take):
        return Array(self.gpu, take(self.values), self.number, self.stream)

    def __getitem__(self, index):
        return self.view(lambda values: values[index])

    @property
    def T(self):
        return self.view(np.transpose)

    def get(self):
        self.gpu.drain((self.number, self.stream))
        return self.values
