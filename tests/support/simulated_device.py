"""A torch device, "sim", in pure Python, for tests without a GPU. Importing this registers it.

Its tensors are plain ones with real pointers, so torch's autograd engine runs their backward on its
worker thread, and optimizers choose foreach, as on CUDA. Each op runs the CPU kernel on the same
memory. It has no streams and no sparse tensors.

A process can register only one such device, and for good, and an exception that crosses the
autograd engine aborts it. So use this in a process of its own.
"""

import contextlib
import ctypes
import functools
import gc
from dataclasses import dataclass

import torch
from torch.utils import backend_registration as registration

import nanguard
from nanguard.devices import registry

aten, CPU = torch.ops.aten, torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
EXTENSION_DEVICE = 12  # DLPack's kDLExtDev, which torch takes for PrivateUse1.
CAST_DOWN = ("linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d")
ALSO = {"copy_", "convolution", "convolution_backward", "native_layer_norm", "native_group_norm"}


@dataclass
class Traffic:
    """From the device to the host. On a GPU, each read would wait."""

    reads: int = 0
    bytes: int = 0


_meters = []
before_op = []
"""Each is called with an op and its arguments, as for a device-side assert."""


@contextlib.contextmanager
def measuring():
    """Nothing is collected meanwhile: an earlier test's guard would read its last verdict."""
    _meters.append(traffic := Traffic())
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield traffic
    finally:
        _meters.pop()
        if was_on:
            gc.enable()


def _read(size):
    for traffic in _meters:
        traffic.reads += 1
        traffic.bytes += size


class Module(registration._DummyBackendModule):
    """The CPU's generator is the one in use."""

    def get_rng_state(self, device=None):
        return torch.zeros(1, dtype=torch.uint8, device="cpu")

    def set_rng_state(self, state, device=None):
        pass

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device=None):
        pass


_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabelled(cpu):
    capsule = torch._C._to_dlpack(cpu)
    ctypes.c_int32.from_address(_pointer(capsule, b"dltensor") + 8).value = EXTENSION_DEVICE
    return torch._C._from_dlpack(capsule)


def _point(sim, cpu):
    raw = torch.empty(0, dtype=torch.uint8, device="cpu").set_(cpu.untyped_storage())
    layout = _relabelled(raw).untyped_storage(), cpu.storage_offset(), cpu.shape, cpu.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, sim, *layout)


def _as_sim(cpu):
    return _point(_relabelled(torch.empty(1, dtype=cpu.dtype, device="cpu")), cpu)


def _as_cpu(sim):
    cpu, held = torch.empty(0, dtype=sim.dtype, device="cpu"), sim.untyped_storage()
    if not sim.numel():
        return cpu.new_empty(sim.shape)
    place = held.data_ptr(), torch.device("cpu"), held.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*place)
    cpu.set_(storage, sim.storage_offset(), sim.shape, sim.stride())
    torch._C._set_conj(cpu, sim.is_conj())
    torch._C._set_neg(cpu, sim.is_neg())
    return cpu


def _run(op, *args, **kwargs):
    pairs = []

    def down(x):
        if isinstance(x, torch.Tensor) and x.device.type == "sim":
            pairs.append((x, _as_cpu(x)))
            return pairs[-1][1]
        if isinstance(x, (list, tuple)):
            return [down(each) for each in x]
        return torch.device("cpu") if isinstance(x, torch.device) else x

    def up(x):
        if isinstance(x, (list, tuple)):
            return type(x)(map(up, x))
        if not isinstance(x, torch.Tensor) or (op is aten.copy_.default and x is args[0]):
            return x
        given = [sim for sim, cpu in pairs if cpu is x]
        return given[0] if given else _as_sim(x)

    for hook in before_op:
        hook(op, args)
    if op is aten._local_scalar_dense.default or (op is aten.copy_.default and args[0].is_cpu):
        _read(args[0].numel() * args[0].element_size())
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        result = op(*down(args), **{key: down(value) for key, value in kwargs.items()})
        for sim, cpu in pairs:
            if sim.shape != cpu.shape:  # An out= tensor was resized.
                _point(sim, cpu)
        return up(result)


def _in_place_of_cpu(op, *args, **kwargs):
    return op.redispatch(CPU, *args, **kwargs)


def _resize(tensor, size, memory_format=None):
    new = tensor.new_empty(size)
    layout = new.untyped_storage(), 0, new.shape, new.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(CPU, tensor, *layout)


def _cloned(storage):
    """For deepcopy. The device has no allocator."""
    return torch.empty(0, dtype=torch.uint8, device="sim").set_(storage).clone().untyped_storage()


def _autocast(op, *args, **kwargs):
    dtype, key = torch.get_autocast_dtype("sim"), torch._C.DispatchKey.AutocastPrivateUse1
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(key)):
        narrow = [x.to(dtype) if getattr(x, "dtype", None) == torch.float32 else x for x in args]
        return op(*narrow, **kwargs)


# A real device's autocast is native code, whose frame no finding could take for the program's.
_autocast.__code__ = _autocast.__code__.replace(co_filename="<frozen simulated_device>")


def _register():
    registration._setup_privateuseone_for_python_backend("sim", Module())
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda x: _cloned(x) if x.device.type == "sim" else clone(x)
    kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        base, _, overload = name.partition(".")
        has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, full)
        is_needed = space == "aten" and base != "_fused_sdp_choice" and (has("CPU") or base in ALSO)
        if is_needed and not has("CompositeImplicitAutograd"):
            op = getattr(getattr(aten, base), overload or "default")
            run = functools.partial(_in_place_of_cpu if op.is_view or base == "set_" else _run, op)
            kernels.impl(name, _resize if base == "resize_" else run, "PrivateUse1")
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in CAST_DOWN:
        cast = functools.partial(_autocast, getattr(aten, name).default)
        kernels.impl(name, cast, "AutocastPrivateUse1")
    return kernels, fallbacks


_libraries = _register()


class Answer:
    """As a kernel's is: reading it waits, and it can be left on the device instead."""

    device = "sim:0"

    def __init__(self, found):
        self._found = found

    def __bool__(self):
        _read(8)
        return self._found

    def write_to(self, flag):
        ctypes.c_int32.from_address(flag.address).value = self._found
        return True


class Kernels(nanguard.Backend):
    """The CPU's loops on the device's memory, with their reads counted."""

    protocol, name, device, takes_views = 1, "sim", "sim", True

    def _host(self, buffers):
        return [each._replace(device="cpu") for each in buffers]

    def to_host(self, buffer):
        _read(buffer.numel * buffer.format.size)
        return buffer.as_array().copy()

    def from_host(self, values, buffer):
        buffer.as_array()[...] = values

    def accepts_scale(self, scale):
        return scale.format.name == "float32"

    def find_nonfinite(self, buffers):
        return Answer(registry.host_backend().find_nonfinite(self._host(buffers)))

    def stats(self, buffers):
        _read(72 * len(buffers))
        return registry.host_backend().stats(self._host(buffers))

    def unscale(self, sources, targets, scale):
        scale = scale if isinstance(scale, float) else scale.as_array().item()
        is_good = 1e-38 < scale < float("inf")
        sides = self._host(sources), self._host(targets)
        found = registry.host_backend().unscale(*sides, scale if is_good else 1.0)
        return Answer(found or not is_good)
