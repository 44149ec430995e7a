"""Makes one op of each launch of a Triton kernel, which torch's dispatcher never sees."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from ...base import patching
from ...base.patching import Undo
from ...tracing.operands import Operand, any_bad
from ...tracing.ops import Kernel, Op
from . import calls, modes
from .calls import floats_in


@patching.Shared
def hooks(undo: Undo) -> None:
    """``kernel[grid]`` is one method for plain, tuned and interpreted kernels."""
    if (base := getattr(sys.modules.get("triton"), "KernelInterface", None)) is not None:
        patching.replace(undo, base, "__getitem__", _indexer(base.__getitem__))


def _indexer(original: Any) -> Any:
    @functools.wraps(original)
    def index(kernel: Any, grid: Any) -> Any:
        return modes.wrapped(original(kernel, grid), functools.partial(_launch, _name_of(kernel)))

    return index


def _name_of(kernel: Any) -> str:
    while hasattr(kernel, "fn"):  # A tuner holds a kernel, and that a function.
        kernel = kernel.fn
    return str(getattr(kernel, "__name__", "a Triton kernel"))


def _launch(name: str, tracer: Any, launch: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not tracer.context.is_on:
        return launch(*args, **kwargs)
    with modes.suspended():  # A tuner's own ops are not the program's.
        after = None
        with tracer.context.containing(name):
            after = _before(tracer, name, [*args, *kwargs.values()])
        result = launch(*args, **kwargs)
        if after is not None:
            with tracer.context.containing(name):
                after()
        return result


def _before(tracer: Any, name: str, arguments: list[Any]) -> Callable[[], None]:
    """Nothing says which arguments a kernel writes, so they are compared before and after."""
    recorder, allocations = tracer.recorder, tracer.allocations
    tensors = list({id(each): each for each in floats_in(arguments)}.values())
    earlier = [tracer.named(*pair) for pair in zip(calls.operands(tensors), tensors, strict=True)]

    def after() -> None:
        if not tracer.context.wants_every_op and not any_bad(tensors):
            tracer.note_finite(tensors)
            return
        inputs: list[Operand] = []
        outputs, kernel = [], Kernel.SEEN
        for tensor, old, new in zip(tensors, earlier, calls.operands(tensors), strict=True):
            if old is None or new is None or new.storage is None:
                continue
            is_written = old.stats != new.stats or allocations.was_written(tensor)
            if is_written:
                old.forget_values()
                allocations.forget(tensor)
                outputs.append(new)
            is_blank = recorder.is_uninitialised(new.storage)
            if not (is_written and (is_blank or _has_moved(old, new))):
                inputs.append(old)
                if is_written and old.kinds:  # It may have overwritten them unread.
                    kernel = Kernel.INFERRED
            if is_blank and 0 < new.count <= old.count:  # These may have been there all along.
                kernel = Kernel.INFERRED
        place = tracer.looking(name).locate
        recorder.saw(Op(name, place, lambda: inputs, in_place=True, foreign=kernel), outputs)

    return after


def _has_moved(old: Operand, new: Operand) -> bool:
    """The first of its bad values has gone, and so some that it has now are not the old ones."""
    before, now = old.tally.first_bad, new.tally.first_bad
    return before is not None and now is not None and now > before and new.count >= old.count
