"""What passes between the frontend and a backend."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..base.errors import UnreadableError
from .formats import Format, format_of

PROTOCOL = 1
"""The version of the interface in this file that a plugin is written for."""

Index = tuple[int, ...]


class Buffer(NamedTuple):
    """Describes a tensor's memory to a backend: its address, dtype, shape, strides and device."""

    address: int
    """The address of the element whose indices are all 0."""
    format: Format
    """The number format of the elements. ``format.dtype`` is its NumPy dtype."""
    shape: tuple[int, ...]
    """The length of each axis."""
    strides: tuple[int, ...]
    """The step along each axis, in bytes. It may be negative or 0."""
    owner: Any
    """The array that the memory belongs to, or whatever else keeps it alive."""
    writable: bool = False
    """Whether the memory may be written."""
    device: str = "cpu"
    """Where the memory is, such as ``"cpu"`` or ``"cuda:1"``."""
    swapped: bool = False
    """Whether the bytes of each number are in the other order from this machine's."""
    stream: int = 0
    """The queue on which the owner's work is ordered, on a device that has several."""
    handle: Hashable = None
    """The allocation that ``address`` counts from, on a device that has no pointers."""

    @property
    def numel(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @classmethod
    def from_array(cls, array: NDArray[Any]) -> Buffer:
        """Describe the memory of ``array``, a NumPy array, without copying it."""
        dtype = array.dtype
        fmt = format_of(dtype)
        if fmt is None:
            raise UnreadableError(f"its dtype, {dtype}, is not a number type that nanguard knows")
        # The data pointer follows the object header in every NumPy, as PyArray_DATA relies
        # on. The documented routes to it from Python take ten times as long.
        address = _pointer_at(id(array) + object.__basicsize__).value
        writable, swapped = array.flags.writeable, not dtype.isnative
        return cls(address, fmt, array.shape, array.strides, array, writable, "cpu", swapped)

    @classmethod
    def on_device(
        cls,
        owner: Any,
        device: str,
        dtype: DTypeLike,
        shape: Sequence[int],
        *,
        strides: Sequence[int] | None = None,
        address: int | None = None,
        handle: Hashable = None,
        writable: bool = True,
        stream: int = 0,
    ) -> Buffer:
        """Describe an array that is on a device.

        Args:
            owner: The array, which keeps the memory alive.
            device: Where it is, such as ``"cuda:1"``.
            dtype: The NumPy dtype of its elements.
            shape: The length of each axis.
            strides: In bytes. The default is contiguous, in row-major order.
            address: That of the first element. Without it, the array is taken to share memory with
                no other.
            handle: The allocation that ``address`` counts from, on a device that has no pointers.
            writable: Whether the memory may be written.
            stream: The queue on which the array's work is ordered, if the device has several.
        """
        sample = cls.from_array(np.empty(0, dtype))
        if address is None:
            address, handle = 0, id(owner) if handle is None else handle
        shape = tuple(map(int, shape))
        steps = dense_strides(shape, sample.format.size) if strides is None else tuple(strides)
        place = address, sample.format, shape, steps
        return cls(*place, owner, writable, device, sample.swapped, stream, handle)

    def view_of(self, copy: NDArray[np.uint8]) -> NDArray[Any]:
        """View these elements within ``copy``, a host copy of the bytes between ``bounds()``."""
        low, high = self.bounds()
        if copy.nbytes != high - low or not copy.flags.c_contiguous:
            raise ValueError(f"the copy must be {high - low} contiguous bytes")
        address = Buffer.from_array(copy).address + self.address - low
        return self._replace(address=address, owner=copy, writable=copy.flags.writeable).as_array()

    def as_array(self) -> NDArray[Any]:
        """A NumPy view. Its values may be touched only if the device is the CPU."""
        dtype = self.format.dtype.newbyteorder() if self.swapped else self.format.dtype
        if not self.numel:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "typestr": f"|V{dtype.itemsize}",
            "shape": self.shape,
            "strides": self.strides,
        }
        exporter = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(exporter).view(dtype)

    def as_reals(self) -> Buffer:
        """The same memory, with a last axis for the two parts of complex elements."""
        if (part := self.format.part) is None:
            return self
        return self._replace(
            format=part, shape=(*self.shape, 2), strides=(*self.strides, part.size)
        )

    def bounds(self) -> tuple[int, int]:
        """The address of the lowest byte, and the one past the highest."""
        low = high = self.address
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if not extent:
                return self.address, self.address
            if stride < 0:
                low += (extent - 1) * stride
            else:
                high += (extent - 1) * stride
        return low, high + self.format.size


_pointer_at = ctypes.c_size_t.from_address


def dense_strides(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """The byte strides of a row-major tensor whose elements take ``size`` bytes."""
    return tuple(size * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Tally(NamedTuple):
    """What a backend counts in one buffer. Extremes and mean are over the finite values."""

    numel: int = 0
    nan: int = 0
    pos_inf: int = 0
    neg_inf: int = 0
    zero: int = 0
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    first_bad: int | None = None
    """The first non-finite element's position in row-major order."""

    @property
    def finite(self) -> int:
        return self.numel - self.nan - self.pos_inf - self.neg_inf

    def then(self, later: Tally) -> Tally:
        """The tally of these values followed by ``later``'s."""
        low, high, mean = later.min, later.max, later.mean
        if self.min is not None and self.max is not None and self.mean is not None:
            if low is None or high is None or mean is None:
                low, high, mean = self.min, self.max, self.mean
            else:
                low, high = min(low, self.min), max(high, self.max)
                finite = self.finite + later.finite
                # Weighted, not summed, so that it cannot overflow.
                mean = self.mean * (self.finite / finite) + mean * (later.finite / finite)
                mean = min(max(mean, low), high)
        first_bad = self.first_bad
        if first_bad is None and later.first_bad is not None:
            first_bad = self.numel + later.first_bad
        numel, nan, pos, neg, zero = (a + b for a, b in zip(self[:5], later[:5], strict=True))
        return Tally(numel, nan, pos, neg, zero, low, high, mean, first_bad)


_Tally = Tally  # For use inside Backend, which has an attribute of that name.


@dataclass(frozen=True, slots=True)
class Stats:
    """The counts, range and mean of one tensor's values.

    A complex element counts once, by its magnitude. For a sparse or masked tensor, ``numel`` and
    the other figures cover the stored or unmasked values.
    """

    dtype: str
    """The name of the dtype, such as ``"bfloat16"``."""
    shape: tuple[int, ...]
    """The length of each axis."""
    device: str
    """Where the tensor is, such as ``"cpu"``."""
    numel: int
    """The number of elements."""
    num_nan: int
    """How many are NaN."""
    num_inf: int
    """How many are Inf or -Inf."""
    num_zero: int
    """How many are exactly 0."""
    min: float | None
    """The least finite value, or ``None`` if no value is finite."""
    max: float | None
    """The greatest finite value, or ``None``."""
    mean: float | None
    """The mean of the finite values, or ``None``."""
    first_bad: Index | None
    """The index of the first NaN or Inf in row-major order, or ``None``."""


class Extents(NamedTuple):
    """Addresses of C functions, ``int32_t (void *handle, T *answer)``, that return 0 on success."""

    handle: int
    """Where a tensor's handle points, in bytes from the start of its Python object."""
    address: int
    """Of a tensor's first element."""
    offset: int
    """Of a tensor in its storage, in elements, as an ``int64_t``."""
    capacity: int
    """Of a tensor's storage, in bytes, as an ``int64_t``."""


class Exchange(NamedTuple):
    """DLPack's C interface to a class of tensors, and how to ask what DLPack does not say."""

    capsule: Any
    types: Mapping[tuple[int, int], Format]
    """By DLPack's code and number of bits."""
    extents: Extents
    storage: Callable[[Any], Any]
    is_negated: Callable[[Any], bool]
    is_tracked: object
    """The class's property that is true of a tensor that may be a weight."""
    base: object
    """The class's property that gives the tensor of which this is a view."""
    written: Callable[[list[Any]], object]
    """Told of a write afterwards. It must be a builtin, which no interrupt can cut short."""


class Reader(NamedTuple):
    """How a shortcut finds the memory of one class of tensors. The default is for NumPy's."""

    describe: Callable[[Any], Buffer | None] | None = None
    """Gives ``None`` for a tensor that is not one plain buffer on the host."""
    exchange: Exchange | None = None
    """A faster way, which is tried first."""
    writable: bool = False


class Shortcuts(Protocol):
    """Work on ordinary host tensors without the cost of making a Buffer of each.

    ``None`` means that nothing was done, and that the usual route must be taken.
    """

    def all_finite(self, x: Any, /) -> bool | None: ...

    def stats(self, tensors: list[Any], /) -> list[Stats] | None: ...

    def peaks(self, tensors: list[Any], /) -> list[float] | None:
        """Each one's largest magnitude, which is Inf if any value is not finite."""

    def unscale_(self, x: Any, scale: Any, /) -> bool | None: ...


class Verdict(Protocol):
    """A bool, or a result that waits for its device only when it is read as one."""

    def __bool__(self) -> bool: ...


class DeviceVerdict(Verdict, Protocol):
    """One that other work on its device can use, with no wait."""

    @property
    def device(self) -> str: ...

    def write_to(self, flag: Buffer) -> bool:
        """Queues a write of 0 or 1 to one int32. ``False`` if it must be read on the host.

        It then lets go of its tensors, or a step's gradients would last through the next one. So
        their allocator must reuse memory only in the order of the stream, as torch's does.
        """


class Batch(NamedTuple):
    """Tensors of one float format, each of which fills its memory with no gaps."""

    format: Format
    spans: bytes
    """The address and the number of elements of each, as pairs of int64."""


class TakesBatches(Protocol):
    """A backend that can do without a ``Buffer`` for each tensor. ``None`` declines.

    ``owner`` keeps their memory alive, and no two of them overlap if they are to be written.
    """

    def find_in_batches(
        self, device: str, stream: int, batches: tuple[Batch, ...], owner: object
    ) -> Verdict | None: ...

    def unscale_batches(
        self, device: str, stream: int, batches: tuple[Batch, ...], owner: object, scale: Any
    ) -> Verdict | None: ...


class Backend:
    """Works on the memory of one kind of device. Subclass it to add a device.

    Only ``to_host`` is needed to check tensors, and ``from_host`` to unscale them. If a subclass
    does not define ``find_nonfinite``, ``stats`` or ``unscale``, that is done on a host copy.
    """

    protocol: ClassVar[int]
    """Set it to 1, the version of this interface."""
    name: str
    """The name that ``nanguard backends`` lists and ``NANGUARD_BACKEND`` selects."""
    device: str
    """The kind of device, such as ``"cuda"``. Its buffers may be on ``"cuda:1"``."""

    takes_views: ClassVar[bool] = False
    """Whether it reads by address and strides alone, and so can copy part of a buffer."""
    Tally: ClassVar[type[_Tally]] = Tally
    """The named tuple of counts that ``stats`` returns for each buffer."""

    # An array type of its own

    def owns(self, cls: type) -> bool:
        """Whether ``as_buffer`` takes arrays of the class ``cls``."""
        return False

    def as_buffer(self, array: Any) -> Buffer:
        """Describe the memory of ``array``, with ``Buffer.on_device``."""
        raise NotImplementedError

    def from_numpy(self, values: NDArray[Any]) -> Any:
        """Copy ``values`` to a new device array, for the conformance suite and ``empty_like``."""
        raise NotImplementedError

    def empty_like(self, buffer: Buffer, dtype: np.dtype[Any]) -> Any:
        """A new array of ``dtype`` with the device and shape of ``buffer``, for ``unscale``."""
        return self.from_numpy(np.zeros(buffer.shape, dtype))

    # Copies

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        """The values of ``buffer`` as a NumPy array, with its shape and dtype."""
        raise NotImplementedError

    def from_host(self, values: NDArray[Any], buffer: Buffer) -> None:
        """Write ``values`` into ``buffer``. They have its shape and dtype."""
        raise NotImplementedError

    # Operations

    def accepts(self, buffer: Buffer) -> bool:
        """Whether the operations take ``buffer``. If not, it is copied to the host."""
        return True

    def accepts_scale(self, scale: Buffer) -> bool:
        """Whether ``unscale`` takes ``scale``, a one-element buffer, in place of a number."""
        return False

    def find_nonfinite(self, buffers: Sequence[Buffer]) -> Verdict:
        """Whether any element of ``buffers`` is NaN or Inf."""
        raise NotImplementedError

    def stats(self, buffers: Sequence[Buffer]) -> list[_Tally]:
        """One ``Tally`` for each of ``buffers``."""
        raise NotImplementedError

    def unscale(self, sources: Sequence[Buffer], targets: Sequence[Buffer], scale: Any) -> Verdict:
        """Write ``sources`` times ``1 / scale`` to ``targets``; tell whether any is NaN or Inf.

        A target has its source's shape, and either its format or float32 (complex64 for a complex
        source). It is the source itself or shares no memory with any other buffer. Formats of up to
        four bytes are multiplied in float32.
        """
        raise NotImplementedError

    # A hardware flag

    def clear_overflow(self) -> None:
        """Clear the flag that the device sets whenever it computes a NaN or an Inf."""
        raise NotImplementedError

    def read_overflow(self) -> bool:
        """Whether the flag has been set, by the work queued since it was cleared."""
        raise NotImplementedError

    # For `nanguard backends`

    def instruction_set(self) -> str:
        """What ``nanguard backends`` shows as the instruction set in use."""
        return "-"

    def threads(self) -> str:
        """What ``nanguard backends`` shows as the number of threads."""
        return "-"


def defines(backend: Backend, method: str) -> bool:
    return getattr(type(backend), method) is not getattr(Backend, method)


class HostBackend(Backend):
    """What backends for the CPU's own memory have in common."""

    protocol = PROTOCOL
    device = "cpu"
    takes_views = True

    def from_numpy(self, values: NDArray[Any]) -> Any:
        return values.copy()

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        return buffer.as_array()

    def shortcuts(self, reader_for: Callable[[type], Reader | None]) -> Shortcuts | None:
        return None
