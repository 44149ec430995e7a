"""The torch tracer: what is done about an operator that is not plainly healthy."""

from __future__ import annotations

import cmath
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ...base import stack
from ...base.patching import Shared, Undo
from ...devices import dispatch, registry
from ...tracing.context import Context
from ...tracing.operands import Kinds, Operand, any_bad
from ...tracing.ops import Kernel, Op
from ...tracing.recorder import Origins, Recorder
from ...tracing.tracer import Tracer, current, wrap
from ...training.values import is_bad
from . import calls, clues, compat, graphs, modes, triton_kernels, workers
from .allocations import Allocations
from .calls import Call, Operator, floats_in
from .dispatch_mode import TracingMode
from .refusals import Refusals, is_integer
from .sites import Sites, is_clipping


class TorchTracer(Tracer):
    def __init__(self, context: Context, recorder: Recorder) -> None:
        super().__init__(context, recorder)
        self.sites = Sites(context.names)
        self.allocations = Allocations(recorder, self._read)
        self.refusals = Refusals(recorder, self._op)
        self.any_flags = registry.any_loaded(dispatch.has_overflow_flag)

    def start(self, undo: Undo, *, first: bool) -> None:
        if first:
            _hooks(undo)
            workers.hooks(undo)
        modes.push(undo, TracingMode(self), first=first)
        if first:  # Now, since torch's compiler has imported Triton if it is installed.
            triton_kernels.hooks(undo)
            if command := self.context.options.command:
                compat.hear_eager_calls(undo, lambda: command.ran_eagerly("torch.compile"))

    def operand(self, tensor: Any) -> Operand | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        with modes.suspended() if self.sees_ops else contextlib.nullcontext():
            return self.named(calls.operand(tensor), tensor)

    def _read(self, tensors: list[Any]) -> list[Operand]:
        pairs = zip(calls.operands(tensors), tensors, strict=True)
        return [each for pair in pairs if (each := self.named(*pair))]

    def looking(self, name: str) -> Op:
        if not self.sees_ops:
            return Op(name, lambda: (stack.here(name), "forward"))
        return Op(name, lambda: self.sites.locate(name))

    def run(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator that needs more than a look at its results."""
        func, role, refusals, refusal = operator.func, operator.role, self.refusals, None
        sent = self._before_collective(operator, args, kwargs) if role == "communication" else ()
        try:
            arguments = Call.ordered(operator, args, kwargs)
            for place in operator.written if self.allocations.pending else ():
                reads = place in operator.saved
                self.allocations.before_writing(floats_in(arguments[place]), reads=reads)
            saved = floats_in([arguments[place] for place in operator.saved])
            call = Call(operator, arguments, calls.before_writing(saved))
            if role:
                self._before(call, operator, arguments)
            if operator.refuses or refusals.suspects or role == "assertion":
                refusal = refusals.in_place_of(call, operator)
            watch = self._watch(arguments) if self.any_flags and role != "entry" else None
        except Exception as error:
            return self.run_untraced(operator.name, error, lambda: func(*args, **kwargs), floats_in)
        if refusal is not None:
            raise refusal

        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.crashed(call, operator, error)
            raise
        try:
            if 0 in operator.written:
                self.sites.record_write(operator.name, args[0])
            if refusals.suspects or (operator.casts and is_integer(result)):
                refusals.follow(call, operator, result)
            if operator.clamps and self.may_be_bad(arguments):
                self.clamped(call, operator, result)
            if role == "empty":
                for tensor in floats_in(result):
                    op = self.looking(operator.name)
                    self.recorder.allocated(op, [calls.storage_of(tensor)])
                    self.allocations.add(op, tensor)
            elif role == "escape":
                if isinstance(result, (float, complex)) and not cmath.isfinite(result):
                    self.escaped(call, operator)
            elif role == "communication":
                storages = map(calls.storage_of, floats_in(args))
                self.recorder.receiving(self.looking(operator.name), storages, sent)
            elif watch is None or watch.may_have_overflowed() or self.may_be_bad(arguments):
                self.check(call, operator, result)
        except Exception as error:
            self.failed(operator.name, error, floats_in(result))
        return result

    def run_opaque(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a higher-order operator, such as cond, whose inside is hidden."""
        result = func(*args, **kwargs)
        if self.context.is_on:
            operator = Operator(func, name, plain=True, is_view=False, role="opaque")
            try:
                if (number := compat.next_node_number()) > self.sites.local.seen:
                    self.sites.record(name, number)
                inputs = list(floats_in([args, [*kwargs.values()]]))
                self.check(Call(operator, inputs, {}), operator, result)
            except Exception as error:
                self.failed(name, error, floats_in(result))
        return result

    def _before_collective(self, operator: Operator, args: Any, kwargs: Any) -> Origins:
        """What is sent is noted first, since a replay may go no further."""
        sent: Origins = ()
        try:
            if self.may_be_bad(arguments := Call.ordered(operator, args, kwargs)):
                self.allocations.before_writing(floats_in(arguments), reads=True)
                sent = self.recorder.sending(self._op(Call(operator, arguments, {}), operator))
        except Exception as error:
            self.failed(operator.name, error, ())
        self.recorder.before_collective(operator.name)
        return sent

    def _before(self, call: Call, operator: Operator, arguments: list[Any]) -> None:
        role, first = operator.role, arguments[0]
        if role == "bounding" and type(arguments[1]) is float:
            self.bounding(first, arguments[1])
        elif role == "decider" and is_bad(first):
            kinds = Kinds.ALL if operator.name == "multinomial" else Kinds.NAN
            self.recorder.deciding(self._op(call, operator), kinds)

    def escaped(self, call: Call, operator: Operator) -> None:
        self.recorder.escaped(op := self._op(call, operator), op.inputs[0])

    def bounding(self, tensors: Any, number: float) -> None:
        for tensor in tensors if isinstance(tensors, (list, tuple)) else [tensors]:
            if isinstance(tensor, torch.Tensor) and tensor.dtype is torch.float16:
                self.recorder.saw_number(number)

    def check(self, call: Call, operator: Operator, result: Any) -> None:
        """All of an op's outputs are checked in one call, and if need be measured in another."""
        tensors = call.outputs(result) + call.workspaces(result)
        if self.context.wants_every_op or any_bad(tensors):
            self.look(call, operator, result)
        else:
            self.note_finite(tensors)

    def look(self, call: Call, operator: Operator, result: Any) -> None:
        tensors = call.outputs(result) + call.workspaces(result)
        measured = dict(zip(map(id, tensors), calls.operands(tensors), strict=True))
        if operator.per_item:
            for number in range(len(call.first())):
                own = result[number : number + 1] if isinstance(result, (list, tuple)) else None
                self._look_at(call.item(number), operator, own, measured)
        else:
            self._look_at(call, operator, result, measured)

    def clamped(self, call: Call, operator: Operator, result: Any) -> None:
        if self.recorder.has_overflowed and (output := calls.operand(result)) is not None:
            self.recorder.clamped(self._op(call, operator), output)

    def note_finite(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors if self.recorder.has_marks() else ():
            storage = calls.storage_of(tensor)
            if self.recorder.is_marked(storage) and calls.is_whole(tensor, storage):
                self.recorder.overwritten(storage)
                self.allocations.pending.pop(storage.key, None)

    def _look_at(
        self, call: Call, operator: Operator, result: Any, measured: dict[int, Operand | None]
    ) -> None:
        context, tensors = self.context, call.outputs(result)
        pairs = [(t, each) for t in tensors if (each := measured[id(t)]) is not None]
        op, outputs = self._op(call, operator), [each for _, each in pairs]
        workspaces = [x for t in call.workspaces(result) if (x := measured[id(t)]) and x.kinds]
        if not (context.wants_every_op or workspaces or any(each.kinds for each in outputs)):
            self.note_finite(tensors)
            return
        if not outputs:
            return
        if any(each.kinds for each in outputs) and not operator.written and not op.enters:
            held = {each.storage.key for each in op.inputs if each.storage}
            if all(each.storage and each.storage.key in held for each in outputs):
                return  # It was a view after all.
        if context.options.skip_tensors or context.options.paddle_format:
            for tensor, each in pairs if operator.written else ():
                each.name = context.names.of_parameter(tensor) or ""
        self.recorder.saw(op, outputs, workspaces)
        if self.allocations.pending:
            self.allocations.saw(op, outputs)
        for tensor, each in pairs:
            if each.kinds:
                self._judge(tensor, each, op, operator, call)

    def _judge(self, tensor: Any, output: Operand, op: Op, operator: Operator, call: Call) -> None:
        """The phase is asked for last, since it takes a walk up the stack."""
        is_norm = not operator.written and output.kinds == Kinds.POS_INF and op.phase == "optimizer"
        if is_norm and is_clipping():
            self.recorder.clipping_by(op, output)
        elif operator.written and call.writes(tensor) and op.phase == "forward":
            is_statistic = operator.role == "statistics"
            if is_statistic or output.kinds & Kinds.NAN:
                name = self._buffer_name(tensor, op)
                if name or is_statistic:
                    name = name or "a running statistic"
                    self.recorder.wrote_buffer(op, output, name, is_statistic=is_statistic)

    def check_integers(self, operator: Operator, arguments: list[Any], result: Any) -> None:
        if calls.has_wrapped(operator, arguments, result):
            dtype = str(result.dtype).removeprefix("torch.")
            self.recorder.saw_wraparound(self.looking(operator.name), dtype)

    def crashed(self, call: Call, operator: Operator, error: Exception) -> None:
        """If the op works once its bad inputs are replaced, they are why it raised."""
        with contextlib.suppress(Exception):
            if self.refusals.explains(call, operator, error):
                return
            if any(each.kinds for each in call.inputs()) and operator.repeatable:
                maps = [each.kind_map() if each.kinds else None for each in call.inputs()]
                call.again([None if each is None else each != 0 for each in maps])
                self.recorder.crashed(self._op(call, operator), error)

    def _op(self, call: Call, operator: Operator) -> Op:
        def inputs() -> list[Operand]:
            for each, tensor in zip(call.inputs(), call.tensors(), strict=True):
                self.named(each, tensor)
            return [each for each in call.inputs() if each not in blank]

        blank = self._blank(call) if operator.is_extension else []
        return Op(
            operator.name,
            lambda: self.sites.locate(operator.name),
            inputs,
            call.again if operator.repeatable else None,
            pointwise=operator.pointwise,
            in_place=bool(operator.written),
            enters=operator.role == "entry",
            is_opaque=operator.role == "opaque",
            foreign=Kernel.INFERRED if blank else None,
            settings=call.settings(),
        )

    def _blank(self, call: Call) -> list[Operand]:
        """The garbage in the fresh memory that an op is given for its results."""
        pairs = zip(call.inputs(), call.tensors(), strict=True)
        given = (each for each, tensor in pairs if each.kinds and call.writes(tensor))
        return [x for x in given if x.storage and self.recorder.is_uninitialised(x.storage)]

    def named(self, operand: Operand | None, tensor: Any) -> Operand | None:
        """A weight or a buffer that is bad for no known reason is not a bad sample."""
        if operand is not None and operand.kinds and self.allocations.pending:
            self.allocations.settle(tensor)
        is_bad_tensor = operand is not None and operand.kinds and isinstance(tensor, torch.Tensor)
        if operand is not None and is_bad_tensor and self.recorder.needs_clues(operand):
            clues.add(self.context, operand, tensor, lambda: self.looking("").site)
        return operand

    def _buffer_name(self, tensor: Any, op: Op) -> str | None:
        key = calls.storage_of(tensor).key

        def is_it(each: Any) -> bool:
            return not isinstance(each, torch.nn.Parameter) and calls.storage_of(each).key == key

        return self.context.names.of_tensor(is_it, op.site)

    def may_be_bad(self, values: Any) -> bool:
        if not self.recorder.has_marks():
            return False
        return any(map(self.recorder.is_marked, map(calls.storage_of, floats_in(values))))

    def after_backward(self) -> None:
        if self.allocations.pending:
            with modes.suspended():
                self.allocations.settle_gradients()

    def leaves(self, roots: Sequence[Any]) -> Iterator[Any]:
        return graphs.leaves([each for each in roots if isinstance(each, torch.Tensor)])

    def _watch(self, arguments: list[Any]) -> dispatch.Watch | None:
        first = next(floats_in(arguments), None)
        if (
            first is None
            or self.context.wants_every_op
            or any(type(a) is float and not -1e308 < a < 1e308 for a in arguments)
        ):
            return None
        return dispatch.Watch(str(first.device))


@Shared
def _hooks(undo: Undo) -> None:
    undo.register(torch.nn.modules.module.register_module_buffer_registration_hook, _buffer_set)
    for name in "numpy", "tolist":
        wrap(undo, torch.Tensor, name, "torch", _escape)


def _escape(tracer: TorchTracer, convert: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    result = convert(tensor, *args, **kwargs)
    if sys._getframe(2).f_globals.get("__package__") == __package__:
        return result  # This is how torch's operators give us a device's verdict.
    with tracer.context.containing(convert.__name__):
        if tracer.context.is_on and is_bad(tensor) and (operand := tracer.operand(tensor)):
            tracer.recorder.escaped(tracer.looking(convert.__name__), operand)
        is_followed = tracer.context.is_on and tracer.recorder.follows_integers()
        if is_followed and is_integer(tensor) and (operand := tracer.operand(tensor)):
            tracer.recorder.integers_escaped(operand)
    return result


def _buffer_set(module: Any, name: str, tensor: Any) -> None:
    """A buffer that is replaced, not written in place. A first value may well be a placeholder."""
    tracer = (session := current()) and session.tracers.get("torch")
    if tracer and tracer.context.is_on and tensor is not None:
        with tracer.context.containing(f"the assignment to {name}"):
            if compat.buffers_of(module).get(name) is not None:
                tracer.recorder.replaced_buffer(tensor, name)


TRACER = TorchTracer
