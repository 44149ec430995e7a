"""The host's time in a call on a GPU's gradients, measured without a GPU.

The tensors are host memory under another device's name, and every call into CuPy does nothing.
So the time is all of nanguard's own, and none of CuPy's or of the CUDA driver's.
"""

from __future__ import annotations

import ctypes
import functools
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from harness import print_table, verdict
from torch.utils import backend_registration

import nanguard as ng
from nanguard.devices import registry
from nanguard_backends import cuda

_TENSORS, _ELEMENTS, _ROUNDS, _TARGET = 300, 16, 301, 2.0
_EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which torch takes for PrivateUse1.


def run() -> None:
    """In a process of its own, since torch cannot forget a device."""
    subprocess.run([sys.executable, __file__], check=True)


class _Idle:
    """Serves as CuPy's kernel, stream, event and pool."""

    done, launches = True, 0

    def __init__(self) -> None:
        self.kernel, self._memory = self._launch, ctypes.create_string_buffer(1 << 20)

    def _launch(self, *arguments: object, stream: object) -> None:
        self.launches += 1

    def malloc(self, size: int) -> Any:
        assert size <= len(self._memory)
        return SimpleNamespace(ptr=ctypes.addressof(self._memory))

    def record(self, event: object) -> object:
        return event

    def synchronize(self) -> None:
        pass


def _idle_backend(idle: _Idle) -> Any:
    def same(*arguments: object, **options: object) -> _Idle:
        return idle

    runtime = SimpleNamespace(
        getDevice=lambda: 0, memcpyAsync=same, memcpyHostToDevice=1, memcpyDeviceToHost=2
    )
    parts = SimpleNamespace(
        runtime=runtime,
        is_available=lambda: True,
        MemoryPool=same,
        PinnedMemoryPool=same,
        Event=same,
        Stream=SimpleNamespace(from_external=same),
        Device=lambda _: SimpleNamespace(attributes={"MultiProcessorCount": 132}),
    )
    cupy: Any = SimpleNamespace(cuda=parts, RawKernel=same)
    sys.modules["cupy"] = cupy
    cuda.selfcheck.problem = lambda *_: None  # It runs once, and idle kernels would fail it.
    backend_registration._setup_privateuseone_for_python_backend("idle")
    backend = cuda.CudaBackend()
    backend.device = "idle"
    return backend


_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _on_device(tensor: Any) -> Any:
    """A new tensor, with a new storage, on the same memory."""
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    ctypes.c_int32.from_address(_pointer(capsule, b"dltensor") + 8).value = _EXTENSION_DEVICE
    return torch.utils.dlpack.from_dlpack(capsule)


def _microseconds(calls: list[tuple[Callable[[Any], object], Callable[[int], Any]]]) -> list[float]:
    """For each tensor, of each call on what is made for it. Making and freeing are not timed."""
    samples: list[list[float]] = [[] for _ in calls]
    for number in range(_ROUNDS):
        lists = [make(number) for _, make in calls]
        for (call, _), tensors, own in zip(calls, lists, samples, strict=True):
            start = time.perf_counter()
            call(tensors)
            own.append(time.perf_counter() - start)
    return [1e6 * statistics.median(own) / _TENSORS for own in samples]


def _rows(idle: _Idle) -> list[list[str]]:
    # Shuffled, as a caching allocator leaves them: sorting addresses is part of the work.
    memory, order = torch.ones(_TENSORS + _ROUNDS, _ELEMENTS), torch.randperm(_TENSORS).tolist()
    on_host = [memory[row] for row in order]
    one, found = torch.ones(1), torch.zeros(1)
    scale = _on_device(torch.ones(()))

    def anew(shift: int) -> list[Any]:
        return [_on_device(memory[row + shift]) for row in order]

    def fused(tensors: Any) -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, one)

    kept = [anew(0) for _ in range(3)]
    calls: list[Callable[[Any], object]] = [
        ng.all_finite,
        lambda tensors: bool(ng.unscale_(tensors, 2.0)),
        lambda tensors: bool(ng.unscale_(tensors, scale)),
    ]
    cases: dict[str, Callable[[list[Any], int], Any]] = {
        "the same tensors": lambda own, _: own,
        "new tensors at the same addresses": lambda *_: anew(0),
        "new tensors at new addresses": lambda _, number: anew(number),
    }
    rows = []
    for name, make in cases.items():
        before = idle.launches
        ours = [(call, functools.partial(make, own)) for call, own in zip(calls, kept, strict=True)]
        times = _microseconds([*ours, (fused, lambda _: on_host)])
        assert idle.launches - before == _ROUNDS * len(calls), "it took another route"
        figures = (f"{each:.2f}" for each in times)
        rows.append([name, *figures, f"≤ {_TARGET:g}", verdict(max(times[:-1]) <= _TARGET)])
    return rows


def main() -> None:
    warnings.filterwarnings("error", "nanguard")
    torch.manual_seed(0)
    with registry.using(_idle_backend(idle := _Idle())):
        rows = _rows(idle)
    ours = "all_finite", "unscale_", "with a scale on the device"
    headers = "gradients", *ours, "torch fused unscale, on the CPU", "target", ""
    title = f"Host µs a tensor, for {_TENSORS} gradients of {_ELEMENTS} elements, with no launches"
    print_table(title, headers, rows)


if __name__ == "__main__":
    main()
