"""Tells memory that was never initialised from memory that a kernel wrote through a pointer.

Both look like ``empty`` followed by no op. So a few of the new elements are kept, to show later
whether they were written, and the tensors of the function that asked for them stand as the inputs.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...base import stack
from ...base.stack import Site
from ...tracing.operands import Operand, any_bad
from ...tracing.ops import Kernel, Op
from ...tracing.recorder import Recorder
from . import calls, compat, memory
from .calls import ByStorage, floats_in, storage_of
from .operators import unseen
from .sites import function_with

_SAMPLES = 64
_MOST_ORIGINS = 8
_MOST_ARGUMENTS = 32  # A longer list is data, and not a kernel's arguments.
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_GO_BETWEENS = ("__torch_dispatch__", "__torch_function__")


class _Call(NamedTuple):
    """The function that asked for some memory. It keeps no tensor alive."""

    name: str
    place: tuple[Site, str]
    frame: Hashable
    origins: collections.deque[Any]
    """Of the bad values that its tensors were known to hold."""
    others: Sequence[Callable[[], Any]]
    """The rest of its tensors, which are looked at only if the memory turns out bad."""


class _Allocation(NamedTuple):
    call: _Call
    dtype: Any
    layout: tuple[Any, Any]
    size: int
    sample: Any


class Allocations:
    def __init__(self, recorder: Recorder, read: Callable[[list[Any]], list[Operand]]) -> None:
        self._recorder, self._read = recorder, read
        self.pending: ByStorage[_Allocation] = ByStorage()
        """Those that no op has written."""

    def add(self, op: Op, tensor: Any) -> None:
        """``op`` has just allocated the tensor."""
        if (frame := _caller()) is None or not _can_sample(tensor):
            return
        name = function_with(frame.f_code) or frame.f_code.co_qualname.rpartition("<locals>.")[2]
        place = op.site if op.phase == "backward" else op.site._replace(op=name), op.phase
        marked, others = [], []
        for each in _tensors_of(frame):
            if self._recorder.is_marked(storage_of(each)):
                marked.append(each)
            else:
                others.append(_reference(each))
        inputs = self._read(marked) if any_bad(marked) else []
        # What is still unwritten is another output of the same kernel.
        inputs = [x for x in inputs if x.storage and x.storage.key not in self.pending]
        origins = self._recorder.origins(Op(name, lambda: place), inputs) if inputs else ()
        call = _Call(
            name, place, _identity(frame), collections.deque(origins, _MOST_ORIGINS), others
        )
        with compat.without_modes():
            # The allocator may hand out what the kernel is about to write: zeros, or in a replay
            # the same result. A changed last bit makes that write show, and garbage stays garbage.
            bits = _sample(tensor)
            sample = bits.bitwise_xor_(bits.new_ones(())).clone()
            if not tensor.is_cpu:  # It waits, or a kernel on another stream could overtake us.
                any_bad([sample.view(tensor.dtype)])
        storage, layout = storage_of(tensor), (tensor.shape, tensor.stride())
        self.pending.put(storage, _Allocation(call, tensor.dtype, layout, storage.size, sample))

    def saw(self, op: Op, outputs: list[Operand]) -> None:
        """What a function computes between its allocation and its kernel may be an input too."""
        if (frame := _caller()) is None or not any(each.kinds for each in outputs):
            return
        for allocation, reference in list(self.pending.values()):
            call = allocation.call
            if call.frame == _identity(frame) and self._written(reference()) is None:
                call.origins.extend(self._recorder.origins(op, outputs))

    def was_written(self, tensor: Any) -> bool:
        return self._written(storage_of(tensor).anchor) is not None

    def settle(self, tensor: Any) -> None:
        """If a kernel has filled this tensor's memory, that becomes an op which has run."""
        storage = storage_of(tensor)
        if (whole := self._written(storage.anchor)) is None:
            return
        call = self.pending.pop(storage.key)[0].call

        def inputs() -> list[Operand]:
            alive = [each for reference in call.others if (each := reference()) is not None]
            return self._read(alive)

        if (output := calls.operand(whole)) is not None:
            op = Op(call.name, lambda: call.place, inputs, foreign=Kernel.INFERRED)
            self._recorder.inferred(op, output, call.origins)

    def settle_gradients(self) -> None:
        made = [
            ref() for each, ref in list(self.pending.values()) if each.call.place[1] == "backward"
        ]
        if any_bad(tensors := [each for each in map(self._whole, made) if each is not None]):
            for tensor in tensors:
                self.settle(tensor)

    def before_writing(self, tensors: Iterable[Any], *, reads: bool) -> None:
        """After an op has written to it, a sample shows nothing."""
        for tensor in tensors:
            if (storage := storage_of(tensor)).key in self.pending:
                if reads or not calls.is_whole(tensor, storage):
                    self.settle(tensor)
                self.pending.pop(storage.key, None)

    def forget(self, tensor: Any) -> None:
        self.pending.pop(storage_of(tensor).key, None)

    def _whole(self, storage: Any) -> Any:
        """The tensor that was allocated, unless it has been resized."""
        found, _ = self.pending.get(id(storage), (None, None))
        if found is None or storage.nbytes() != found.size:
            return None
        with unseen():
            return found.sample.new_empty(0, dtype=found.dtype).set_(storage, 0, *found.layout)

    def _written(self, storage: Any) -> Any:
        """That tensor, if it has changed since."""
        if (whole := self._whole(storage)) is None:
            return None
        with unseen():
            return whole if (_sample(whole) != self.pending[id(storage)][0].sample).any() else None


def _can_sample(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    has_memory = tensor.numel() and not (tensor.is_meta or memory.is_opaque(tensor))
    return bool(has_memory and tensor.is_floating_point() and tensor.element_size() in _BITS)


def _sample(tensor: Any) -> Any:
    """A view of the bits of some elements, spread over its memory."""
    count = tensor.untyped_storage().nbytes() // tensor.element_size()
    step = count // _SAMPLES | 1  # Odd, so that they are not all in one column.
    shape = (-(-count // step),)
    return tensor.as_strided(shape, (step,), 0).view(_BITS[tensor.element_size()])


def _reference(tensor: Any) -> Callable[[], Any]:
    """Not a weak one to the tensor itself, which ``swap_tensors`` would refuse."""
    if isinstance(tensor, torch.nn.Parameter):  # It lives on in any case, and has a name.
        return lambda: tensor
    if not _can_sample(tensor):
        return lambda: None
    held, dtype = weakref.ref(tensor.untyped_storage()), tensor.dtype
    layout, size = (tensor.storage_offset(), tensor.shape, tensor.stride()), storage_of(tensor).size

    def again() -> Any:
        if (storage := held()) is None or storage.nbytes() != size:
            return None
        with unseen():
            return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *layout)

    return again


def _identity(frame: FrameType) -> Hashable:
    return id(frame), frame.f_code


def _caller() -> FrameType | None:
    """The frame that asked for memory, unless it is torch's, whose kernels are all ops."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        is_ours = frame.f_globals.get("__package__") == __package__
        if not is_ours and frame.f_code.co_name not in _GO_BETWEENS:
            is_torchs = stack.owner_of(frame.f_code.co_filename) is stack.Owner.FRAMEWORK
            return None if is_torchs else frame
        frame = frame.f_back
    return None


def _tensors_of(frame: FrameType) -> list[Any]:
    """Those in its variables, and the weights of the modules there."""
    with _variables(frame) as variables:
        values = list(variables.values())
    for each in list(values):
        if issubclass(type(each), torch.nn.Module):
            with contextlib.suppress(AttributeError):  # It has yet to be initialised.
                values += compat.parameters_of(each).values()
        elif type(each) in (tuple, list, dict) and len(each) <= _MOST_ARGUMENTS:
            values += each.values() if type(each) is dict else each
    given = (each for each in values if issubclass(type(each), torch.Tensor))
    tensors = floats_in([each for each in given if not torch.nn.parameter.is_lazy(each)])
    return list({id(each): each for each in tensors}.values())


@contextlib.contextmanager
def _variables(frame: FrameType) -> Iterator[Any]:
    """Before Python 3.13, a function's frame keeps the copy that it gives out, and all in it."""
    code = frame.f_code
    if sys.version_info < (3, 13) and {"locals", "vars"}.intersection(code.co_names):
        yield {}  # To ask would rewrite the copy that the function has taken for itself.
        return
    variables = frame.f_locals
    is_copy = type(variables) is dict and code.co_flags & inspect.CO_OPTIMIZED
    is_ours = is_copy and sys.getrefcount(variables) <= 3  # The frame's, this one, and the call's.
    yield variables
    for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars) if is_ours else ():
        variables.pop(name, None)
