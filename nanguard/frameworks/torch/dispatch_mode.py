"""The dispatch mode, which sees every operator below autograd, and the path of a healthy one.

Each Python call here is paid for by every op of the program. So an op that only makes new tensors,
or updates its first argument, is run and checked in one frame, and the tracer hears of it only if
a value is bad.
"""

from __future__ import annotations

import cmath
import contextlib
import functools
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...tensors import fast_path
from ...tracing import opnames
from ...tracing.operands import any_bad
from ...training.values import is_bad
from . import calls, compat
from .calls import Call, Operator, floats_in
from .operators import FLOATS
from .refusals import is_integer

_EXPAND = torch.ops.aten.expand.default
_described: dict[int, Operator] = {}
"""By ``id``, since torch hashes an operator in Python. Each keeps its operator alive."""


class TracingMode(compat.Mode):
    supports_higher_order_operators = True  # They arrive only once the trace has ended.

    def __init__(self, tracer: Any) -> None:
        super().__init__()
        self.tracer, self._context, self._sites = tracer, tracer.context, tracer.sites
        self._suspects, self._pending = tracer.refusals.suspects, tracer.allocations.pending

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer, context = kwargs or {}, self.tracer, self._context
        if func is _EXPAND and not isinstance(args[0], Tensor):
            # In arithmetic on a ZeroTensor, torch gives a mode a number that it then refuses.
            args = torch.as_tensor(np.asarray(args[0]), device="cpu"), *args[1:]
        if not context.is_on:
            return func(*args, **kwargs)
        try:
            if types and any(map(_unwraps_itself, types)):
                return NotImplemented  # We are called again, with the tensors inside.
            if (operator := _described.get(id(func))) is None:
                operator = _described[id(func)] = calls.describe(func)
            if (number := compat.next_node_number()) > self._sites.local.seen:
                self._sites.record(operator.name, number)
        except Exception as error:
            name = opnames.plain(str(func))
            return tracer.run_untraced(name, error, lambda: func(*args, **kwargs), floats_in)
        if operator.is_view:
            return func(*args, **kwargs)
        if tracer.any_flags or self._suspects:
            return tracer.run(operator, args, kwargs)
        if operator.updates and not (types or context.wants_every_op):
            return self._update(operator, args, kwargs)
        if not operator.plain:
            return tracer.run(operator, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._crashed(operator, args, kwargs, {}, error)
            raise
        try:
            is_one = type(result) is Tensor
            if operator.role == "escape":
                if isinstance(result, (float, complex)) and not cmath.isfinite(result):
                    tracer.escaped(_call(operator, args, kwargs, {}), operator)
                return result
            if operator.role and type(args[1]) is float:
                tracer.bounding(args[0], args[1])
            if operator.can_wrap and is_one and result.dtype in calls.NARROW_INTEGERS:
                tracer.check_integers(operator, [*args, *kwargs.values()], result)
            if context.wants_every_op or (
                not ((operator.always_finite and is_one) or fast_path.all_finite(result))
                and (is_bad(result) if is_one else any_bad(floats_in(result)))
            ):
                tracer.look(_call(operator, args, kwargs, {}), operator, result)
            if operator.clamps and tracer.may_be_bad(args):
                tracer.clamped(_call(operator, args, kwargs, {}), operator, result)
            if operator.casts and is_one and is_integer(result):
                tracer.refusals.follow(_call(operator, args, kwargs, {}), operator, result)
        except Exception as error:
            tracer.failed(operator.name, error, floats_in(result))
        return result

    def _update(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Most of an optimizer's step. A finding needs what the tensor held before."""
        tracer, func, tensor = self.tracer, operator.func, args[0]
        try:
            is_usual = (dtype := tensor.dtype) in FLOATS
            floats = (tensor,) if is_usual else tuple(floats_in(tensor))
            if self._pending:
                tracer.allocations.before_writing(floats, reads=bool(operator.saved))
            if operator.role and type(args[1]) is float and dtype is torch.float16:
                tracer.bounding(tensor, args[1])
            stays_finite = operator.always_finite or (
                operator.keeps_finite
                and len(args) == 2
                and not kwargs
                and type(args[1]) in (float, int)
                and -1 <= args[1] <= 1
                and is_usual
                and fast_path.all_finite(tensor)
            )
            is_saved = operator.saved and not stays_finite
            before = calls.before_writing(floats) if is_saved else {}
        except Exception as error:
            run = functools.partial(func, *args, **kwargs)
            return tracer.run_untraced(operator.name, error, run, floats_in)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self._crashed(operator, args, kwargs, before, error)
            raise
        try:
            if tensor.requires_grad:
                self._sites.record_write(operator.name, tensor)
            if not (stays_finite or fast_path.all_finite(tensor)) and is_bad(tensor):
                tracer.look(_call(operator, args, kwargs, before), operator, result)
            elif tracer.recorder.has_marks():
                tracer.note_finite(floats)
        except Exception as error:
            tracer.failed(operator.name, error, floats_in(result))
        return result

    def _crashed(
        self, operator: Operator, args: Any, kwargs: Any, before: dict[int, Any], error: Exception
    ) -> None:
        with contextlib.suppress(Exception):
            self.tracer.crashed(_call(operator, args, kwargs, before), operator, error)


def _call(operator: Operator, args: Any, kwargs: dict[str, Any], before: dict[int, Any]) -> Call:
    return Call(operator, Call.ordered(operator, args, kwargs), before)


@functools.cache
def _unwraps_itself(cls: type) -> bool:
    sharded = sys.modules.get("torch.distributed.tensor")
    return sharded is not None and issubclass(cls, sharded.DTensor)
