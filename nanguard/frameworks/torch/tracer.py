"""The torch tracer: a dispatch mode that sees every operator, below autograd."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...base import stack as places
from ...devices import dispatch, registry
from ...tracing import opnames
from ...tracing.causes import rules
from ...tracing.operands import Kinds, Operand
from ...tracing.ops import Op
from ...tracing.session import Session, Tracer
from ...tracing.training import is_bad
from . import calls, compat, hooks, modes
from .calls import Call, Operator, describe, floats_in
from .sites import Sites, is_clipping

_EXPAND = torch.ops.aten.expand.default
_LARGEST_SAVED = 1 << 16  # Elements of an in-place op's input that are copied, for the finding.


class TorchTracer(Tracer):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.sites = Sites(session)
        self.any_flags = registry.any_loaded(dispatch.has_overflow_flag)

    @contextlib.contextmanager
    def running(self, *, first: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if first:
                stack.enter_context(hooks.hooks())
            self.start(stack, modes.pushed(_Mode(self), first=first))
            yield

    def operand(self, tensor: Any) -> Operand | None:
        if not isinstance(tensor, torch.Tensor):
            return None
        with modes.suspended() if self.sees_ops else contextlib.nullcontext():
            return self._named(calls.operand(tensor), tensor)

    def looking(self, name: str) -> Op:
        if not self.sees_ops:
            return Op(self.session, name, lambda: (places.here(name), "forward"))
        return Op(self.session, name, lambda: self.sites.locate(name))

    def run(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs an operator that needs more than a look at its results."""
        role = operator.role
        try:
            arguments, before = Call.ordered(operator, args, kwargs), {}
            for place in operator.saved:
                for tensor in floats_in(arguments[place]):
                    before[id(tensor)] = _saved(tensor)
            call = Call(func, operator, arguments, before)
            if role:
                self._before(call, operator, arguments)
            watch = self._watch(arguments) if self.any_flags and role != "entry" else None
        except Exception as error:
            return self.run_untraced(operator.name, error, lambda: func(*args, **kwargs), floats_in)

        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.crashed(call, operator, error)
            raise
        try:
            if 0 in operator.written and _is_tracked_view(args[0]):  # A CopySlices node is next.
                self.sites.record(operator.name, compat.next_node_number() + 1)
            if role in ("empty", "communication"):
                self._foresee(call, operator, result if role == "empty" else args)
            elif operator.written == (0,) and result is args[0] and watch is None:
                if self.session.wants_every_op or is_bad(result) or self.is_marked(result):
                    self.look(call, operator, result)
            elif watch is None or watch.may_have_overflowed() or self.is_marked(arguments):
                self.look(call, operator, result)
        except Exception as error:
            self.failed(operator.name, error, floats_in(result))
        return result

    def run_opaque(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a higher-order operator, such as cond, whose inside is hidden."""
        result = func(*args, **kwargs)
        if self.session.is_on:
            operator = Operator(name, plain=True, is_view=False, role="opaque")
            try:
                if (number := compat.next_node_number()) > self.sites.local.seen:
                    self.sites.record(name, number)
                inputs = list(floats_in([args, [*kwargs.values()]]))
                self.look(Call(func, operator, inputs, {}), operator, result)
            except Exception as error:
                self.failed(name, error, floats_in(result))
        return result

    def _before(self, call: Call, operator: Operator, arguments: list[Any]) -> None:
        session, role, first = self.session, operator.role, arguments[0]
        if role == "bounding" and type(arguments[1]) is float:
            if any(tensor.dtype == torch.float16 for tensor in floats_in(first)):
                session.saw_number(arguments[1])
        elif role == "decider" and is_bad(first):
            kinds = Kinds.ALL if operator.name == "multinomial" else Kinds.NAN
            what = f"decided the result of {operator.name}"
            session.report(self._harm_of_inputs(call, operator, what, kinds))
        elif role == "communication" and session.sent is None and self.is_marked(arguments):
            # The buffer for the result is an input too, and may hold any garbage.
            op, what = self._op(call, operator), "was sent to the other ranks"
            harms = (
                session.assess_operand(x, op, "input", what, Kinds.ALL, True) for x in op.inputs
            )
            own = (harm for harm in harms if harm and harm.finding.cause not in rules.FORESEEN)
            session.sent = next(own, None)
        elif role == "escape" and is_bad(first):
            session.blame.escape(call.inputs()[0], self._op(call, operator))

    def look(self, call: Call, operator: Operator, result: Any) -> None:
        if operator.per_item and isinstance(call.first(), (list, tuple)):
            for number in range(len(call.first())):
                own = result[number : number + 1] if isinstance(result, (list, tuple)) else None
                self._look_at(call.item(number), operator, own)
        else:
            self._look_at(call, operator, result)

    def _look_at(self, call: Call, operator: Operator, result: Any) -> None:
        session, tensors = self.session, call.outputs(result)
        if not session.wants_every_op and not any(map(is_bad, tensors)):
            for tensor in filter(self.is_marked, tensors):
                storage = calls.storage_of(tensor)
                if tensor.numel() * tensor.element_size() >= storage.size:
                    session.blame.ledger.entries.pop(storage.key, None)
            return
        pairs = [(t, each) for t in tensors if (each := calls.operand(t)) is not None]
        op, outputs = self._op(call, operator), [each for _, each in pairs]
        if not outputs:
            return
        if any(each.kinds for each in outputs) and not operator.written and not op.enters:
            held = {each.storage.key for each in op.inputs if each.storage}
            if all(each.storage and each.storage.key in held for each in outputs):
                return  # It was a view after all.
        if session.options.skip_tensors or session.options.paddle_format:
            for tensor, each in pairs if operator.written else ():
                each.name = session.parameter_name(tensor) or ""
        session.saw(op, outputs)
        for tensor, each in pairs:
            if each.kinds:
                self._judge(tensor, each, op, operator, call)

    def _judge(self, tensor: Any, output: Operand, op: Op, operator: Operator, call: Call) -> None:
        """The harm that needs no optimizer step to be done, or that leaves no trace at one."""
        session = self.session
        if (
            op.phase == "optimizer"
            and not operator.written
            and output.kinds == Kinds.POS_INF
            and is_clipping()
        ):
            what = "is the norm for clipping, which then scales every gradient to zero"
            self.training.hold(session.assess_operand(output, op, "norm", what, Kinds.ALL))
        elif call.writes(tensor) and op.phase == "forward":
            is_statistic = operator.role == "statistics"
            name = (
                self._buffer_name(tensor, op) if is_statistic or output.kinds & Kinds.NAN else None
            )
            if name or is_statistic:
                name = name or "a running statistic"
                harm = session.assess_operand(output, op, name, f"stays in {name}", Kinds.ALL)
                if harm and (is_statistic or harm.finding.phase != "input" or harm.finding.output):
                    session.report(harm)

    def crashed(self, call: Call, operator: Operator, error: Exception) -> None:
        """If the op works once its bad inputs are replaced, they are why it raised."""
        with contextlib.suppress(Exception):
            if any(each.kinds for each in call.inputs()) and operator.repeatable:
                maps = [each.kind_map() if each.kinds else None for each in call.inputs()]
                call.again([None if each is None else each != 0 for each in maps])
                what = f"made {operator.name} raise {type(error).__name__}"
                self.session.crashes.blame(
                    error, self._harm_of_inputs(call, operator, what, Kinds.ALL)
                )

    def _harm_of_inputs(self, call: Call, operator: Operator, what: str, kinds: Kinds) -> Any:
        op = self._op(call, operator)
        any_inf = kinds == Kinds.ALL
        harms = (
            self.session.assess_operand(x, op, "input", what, kinds, any_inf) for x in op.inputs
        )
        return next(filter(None, harms), None)

    def _op(self, call: Call, operator: Operator) -> Op:
        def inputs() -> list[Operand]:
            for each, tensor in zip(call.inputs(), call.tensors(), strict=True):
                self._named(each, tensor)
            return call.inputs()

        return Op(
            self.session,
            operator.name,
            lambda: self.sites.locate(operator.name),
            inputs,
            call.again if operator.repeatable else None,
            pointwise=operator.pointwise,
            in_place=bool(operator.written),
            enters=operator.role == "entry",
            is_opaque=operator.role == "opaque",
            settings=call.settings(),
        )

    def _named(self, operand: Operand | None, tensor: Any) -> Operand | None:
        """A weight or a buffer that is bad for no known reason is not a bad sample."""
        if operand is not None and operand.kinds and not self.is_marked([tensor]):
            base = compat.base_of(tensor) if isinstance(tensor, torch.Tensor) else None
            base = tensor if base is None else base
            is_parameter = isinstance(base, torch.nn.Parameter)
            is_filled = operand.count == operand.stats.numel and not operand.kinds & Kinds.NAN
            if is_parameter or not (is_filled or operand.kinds is Kinds.NEG_INF):  # As masks are.
                site = self.looking("").site
                name = places.tensor_path(lambda each: each is base, site, self.session.model)
                name = name or self.session.parameter_name(base)
                operand.name = name or ("a parameter" if is_parameter else "")
        return operand

    def _buffer_name(self, tensor: Any, op: Op) -> str | None:
        key = calls.storage_of(tensor).key

        def is_it(each: Any) -> bool:
            return not isinstance(each, torch.nn.Parameter) and calls.storage_of(each).key == key

        return places.tensor_path(is_it, op.site, self.session.model)

    def _foresee(self, call: Call, operator: Operator, tensors: Any) -> None:
        """Fresh memory holds anything, and a collective's result has not arrived yet."""
        ledger, mark = self.session.blame.ledger, None
        cause = rules.UNINITIALISED if operator.role == "empty" else rules.RECEIVED
        for tensor in floats_in(tensors):
            storage = calls.storage_of(tensor)
            entry = ledger.entries.get(storage.key)
            known = entry and any(m.trail.origin.cause not in rules.FORESEEN for m in entry.marks)
            if storage.size and not known:
                mark = mark or self.session.blame.foresee(self.looking(operator.name), cause)
                ledger.put(storage.key, storage.anchor, [mark])

    def is_marked(self, values: Any) -> bool:
        entries = self.session.blame.ledger.entries
        return bool(entries) and any(calls.storage_of(t).key in entries for t in floats_in(values))

    def _watch(self, arguments: list[Any]) -> dispatch.Watch | None:
        first = next(floats_in(arguments), None)
        if (
            first is None
            or self.session.wants_every_op
            or any(type(a) is float and not -1e308 < a < 1e308 for a in arguments)
        ):
            return None
        return dispatch.Watch(str(first.device))


class _Mode(compat.Mode):
    supports_higher_order_operators = True  # They arrive only once the trace has ended.

    def __init__(self, tracer: TorchTracer) -> None:
        super().__init__()
        self.tracer, self._session, self._sites = tracer, tracer.session, tracer.sites

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tracer = kwargs or {}, self.tracer
        if func is _EXPAND and not isinstance(args[0], torch.Tensor):
            # In arithmetic on a ZeroTensor, torch gives a mode a number that it then refuses.
            args = torch.as_tensor(np.asarray(args[0]), device="cpu"), *args[1:]
        if not self._session.is_on:
            return func(*args, **kwargs)
        try:
            if types and any(map(_unwraps_itself, types)):
                return NotImplemented  # We are called again, with the tensors inside.
            operator = describe(func)
            if (number := compat.next_node_number()) > self._sites.local.seen:
                self._sites.record(operator.name, number)
        except Exception as error:
            name = opnames.plain(str(func))
            return tracer.run_untraced(name, error, lambda: func(*args, **kwargs), floats_in)
        if operator.is_view:
            return func(*args, **kwargs)
        if not operator.plain or tracer.any_flags:
            return tracer.run(func, operator, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            with contextlib.suppress(Exception):
                call = Call(func, operator, Call.ordered(operator, args, kwargs), {})
                tracer.crashed(call, operator, error)
            raise
        try:
            is_one = type(result) is torch.Tensor
            any_bad = is_bad(result) if is_one else any(map(is_bad, floats_in(result)))
            if any_bad or self._session.wants_every_op:
                call = Call(func, operator, Call.ordered(operator, args, kwargs), {})
                tracer.look(call, operator, result)
        except Exception as error:
            tracer.failed(operator.name, error, floats_in(result))
        return result


@functools.cache
def _unwraps_itself(cls: type) -> bool:
    sharded = sys.modules.get("torch.distributed.tensor")
    return sharded is not None and issubclass(cls, sharded.DTensor)


def _is_tracked_view(tensor: Any) -> bool:
    is_view = isinstance(tensor, torch.Tensor) and compat.base_of(tensor) is not None
    return bool(is_view and tensor.requires_grad and torch.is_grad_enabled())


def _saved(tensor: Any) -> Any:
    """What an in-place op is about to overwrite: a copy, or if that is costly, its figures."""
    earlier = calls.operand(tensor) if tensor.numel() > _LARGEST_SAVED else None
    if earlier is None or earlier.kinds:
        return tensor.clone()
    earlier.forget_values()
    return earlier


TRACER = TorchTracer
