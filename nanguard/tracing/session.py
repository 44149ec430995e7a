"""One trace: hears of ops from the tracers, and decides when a bad value has done harm."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import signal
import threading
import traceback
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ..base import stack as places
from ..base.errors import UnreadableError, warn
from ..base.stack import Site
from ..report import Level, NonFiniteError, Report
from ..report.finding import Finding
from ..tensors import frameworks, nest
from ..tensors.measure import any_nonfinite
from . import gaps
from .blame.ledger import Mark, Trail
from .blame.rules import Blame
from .crashes import Crashes
from .operands import Kinds, Operand
from .ops import Op
from .options import Options
from .output import Output
from .training import Training

_SMALLEST_FLOAT16_EPSILON = 2.0**-25


class Tracer(ABC):
    """One framework's source of events."""

    def __init__(self, session: Session) -> None:
        self.session, self.training = session, session.training
        self.sees_ops = True

    @abstractmethod
    def running(self, *, first: bool) -> AbstractContextManager[object]:
        """Traces the calling thread. ``first`` is false for a thread that the program started."""

    @abstractmethod
    def operand(self, tensor: Any) -> Operand | None:
        """``None`` if it is not one of the framework's tensors, or has no values."""

    @abstractmethod
    def looking(self, name: str) -> Op:
        """An op that stands for nanguard's looking at a tensor, here and now."""

    def start(self, stack: contextlib.ExitStack, ops: AbstractContextManager[object]) -> None:
        """Enters the context in which it hears of ops. Harm can be seen even if that fails."""
        try:
            stack.enter_context(ops)
        except Exception as error:
            self.sees_ops = False
            self.session.failed("a framework", error)

    def failed(self, name: str, error: Exception, results: Iterable[Any] = ()) -> None:
        """Our own work on an op raised. The op is the origin of whatever is bad in its results."""
        self.session.failed(name, error)
        blame = self.session.blame
        with contextlib.suppress(Exception):  # If this fails too, they seem to come from nowhere.
            for output in filter(None, map(self.operand, results)):
                if kinds := output.kinds:
                    cause, is_mask = gaps.cause_of(name, error), kinds is Kinds.NEG_INF
                    trail = blame.trail(self.looking(name), output, kinds, cause, tolerated=is_mask)
                    blame.ledger.write(output, [Mark(trail, kinds)])
                    self.session.bad_outputs += 1

    def run_untraced(
        self, name: str, error: Exception, run: Callable[[], Any], tensors_in: Callable[[Any], Any]
    ) -> Any:
        """Our own work raised before the op had run."""
        self.session.failed(name, error)  # An error with a finding stops the op.
        result = run()
        self.failed(name, error, tensors_in(result))
        return result


class Harm(NamedTuple):
    finding: Finding
    report: Report

    def error(self) -> NonFiniteError:
        return NonFiniteError(str(self.finding), self.report, self.finding)

    def ending_at(self, line: places.Line | None) -> Harm:
        """With its last event at another line than the one that was running when it was seen."""
        file, number = line or (None, None)
        *earlier, last = self.finding.chain
        chain = (*earlier, dataclasses.replace(last, file=file, line=number, module=None))
        return self._replace(finding=dataclasses.replace(self.finding, chain=chain))


class Session:
    def __init__(self, model: Any, options: Options) -> None:
        self.model, self.options = model, options
        self.blame, self.output = Blame(), Output(options, frameworks.rank())
        self.tracers: dict[str, Tracer] = {}
        self.step = 0
        self.is_open, self._was_on = True, False
        self.is_on = options.covers_step(0)
        """Tracers pass ops straight through unless this is true."""
        self.wants_every_op = bool(options.log) or options.level >= Level.OVERFLOW
        self.bad_outputs = 0
        self.lost_epsilon: float | None = None
        self.harm: Harm | None = None
        """The first."""
        self.first_origin: Finding | None = None
        self.sent: Harm | None = None
        """The first bad value of this rank's own that went into a collective."""
        self.roots: weakref.WeakSet[Any] = weakref.WeakSet()
        """The outermost modules that have been called."""
        self.crashes, self.training, self.gaps = Crashes(self), Training(self), gaps.Gaps()
        self._thread = threading.get_ident()
        self._paths: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._misses: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()
        """For a module with no path, each set of roots that was searched for it in this step."""

    rank = staticmethod(frameworks.rank)

    def set_step(self, step: int) -> None:
        self.step, self.lost_epsilon = step, None
        self._misses.clear()  # A model can gain modules.
        self._was_on |= self.is_on
        self.is_on = self.is_open and self.options.covers_step(step)

    def close(self) -> None:
        self.is_open = self.is_on = False
        self.output.close()
        self.blame.ledger.entries.clear()
        self.tracers.clear()
        self.model = None

    def failed(self, name: str, error: Exception) -> None:
        """No error of ours may reach the program, except the one that carries a finding."""
        if isinstance(error, NonFiniteError) and error.finding is not None:
            raise error
        if _is_from_a_signal(error):  # The program's handler ran in the middle of our work.
            raise error
        self.gaps.add(name, error, self.step)

    @contextlib.contextmanager
    def containing(self, name: str) -> Iterator[None]:
        """For a block of our own work, with none of the program's in it."""
        try:
            yield
        except Exception as error:
            self.failed(name, error)

    def module_path(self, site: Site) -> str | None:
        module = site.module() if site.module else None
        if not isinstance(module, Hashable) or module is None or module is self.model:
            return None
        if module not in self._paths:
            searched = tuple(map(id, places.roots(site, self.model)))
            if searched not in self._misses.get(module, ()):
                named = places.module_paths(site, self.model)
                self._paths.update(pair for pair in named if isinstance(pair[0], Hashable))
                if module not in self._paths:
                    self._misses.setdefault(module, set()).add(searched)
        return self._paths.get(module)

    def saw_number(self, number: float) -> None:
        """Hears of a number that was added to, or bounds, a float16 tensor."""
        if 0 < number <= _SMALLEST_FLOAT16_EPSILON:
            self.lost_epsilon = number

    def saw(self, op: Op, outputs: Sequence[Operand]) -> list[list[Mark]]:
        """Hears of an op that has a bad output, or of any op if it ``wants_every_op``."""
        if self.wants_every_op or self.options.paddle_format:
            self.output.op(op, outputs)
        # Before any is recorded: an in-place op's output is its input too.
        followed = [
            (each, self.blame.follow(op, each, number) if each.kinds else [])
            for number, each in enumerate(outputs)
        ]
        for output, marks in followed:
            self.blame.ledger.write(output, marks)
            self.bad_outputs += bool(marks)
        for output, marks in followed:
            trails = [mark.trail for mark in marks]
            if self.first_origin is None:
                heard = (t.origin for t in trails if not (t.tolerated or t.silent))
                self.first_origin = next(heard, None)
            if trails and self.options.stop_at_first and not op.is_skipped(output):
                if self.options.only_ops and all(trail.silent for trail in trails):
                    trails = [self.blame.made(op, output, output.kinds)]
                self.report(self._harm(trails, op, output, op.tensor_name(output), None))
        return [marks for _, marks in followed]

    def saw_unseen(self, op: Op, trail: Trail) -> None:
        """Hears of an op that made a bad value, in an output that is out of reach."""
        if not trail.silent:
            self.first_origin = self.first_origin or trail.origin
            if self.options.stop_at_first:
                self.report(
                    Harm(
                        trail.origin,
                        Report({}, [], unread={op.kernel: "NumPy does not show it"}, notes={}),
                    )
                )

    def assess(
        self, tensor: Any, name: str, what: str, *, kinds: Kinds = Kinds.ALL, any_inf: bool = False
    ) -> Harm | None:
        """The harm of a tensor's bad values, if it has any. ``what`` says what they did."""
        for tracer in reversed(list(self.tracers.values())):
            if (operand := tracer.operand(tensor)) is not None:
                # An Inf that no one saw made cannot be known for a mask.
                op, any_inf = tracer.looking(name), any_inf or not tracer.sees_ops
                return self.assess_operand(operand, op, name, what, kinds, any_inf)
        return None

    def assess_operand(
        self, operand: Operand, op: Op, name: str, what: str, kinds: Kinds, any_inf: bool = False
    ) -> Harm | None:
        marks = self.blame.marks_of(operand, op) if operand.kinds & kinds else []
        trails = [m.trail for m in marks if m.kinds & kinds and (any_inf or not m.trail.tolerated)]
        return self._harm(trails, op, operand, name, what)

    def assess_nest(self, x: Any, what: Callable[[str], str]) -> Harm | None:
        """What cannot be read is passed over: it is the program's own business."""
        for leaf in nest.walk([x], enter_iterators=False):
            try:
                if leaf.adapter is None or not any_nonfinite([leaf.view()]):
                    continue
            except UnreadableError:
                continue
            name = leaf.name.partition(".")[2]
            if harm := self.assess(leaf.value, name or "value", what(name)):
                return harm
        return None

    def report(self, harm: Harm | None) -> None:
        """Raises, or prints and returns, as the level says."""
        if harm is None or not self.is_on:
            return
        self.note(harm)
        # From another thread the error would reach no one, so it waits for the end of the block.
        if self.options.level is Level.RAISE and threading.get_ident() == self._thread:
            raise (self.harm or harm).error()

    def note(self, harm: Harm) -> None:
        self.harm = self.harm or harm
        self.output.finding(harm.finding, printed=self.options.level is not Level.RAISE)

    def returned(self, result: Any) -> None:
        self._judge_at_end(
            result, lambda name: f"was returned{f' in result.{name}' if name else ''}"
        )

    def left_behind(self, variables: dict[str, Any]) -> None:
        """Where steps were seen they have been judged, and a last bad loss was a skipped one."""
        if not self.step:
            self._judge_at_end(variables, lambda name: f"was in {name} when the script ended")

    def _judge_at_end(self, x: Any, what: Callable[[str], str]) -> None:
        with self.containing("the check of the result"):
            harm = self.assess_nest(x, what)
            self.report(harm and harm.ending_at(None))  # No line of the program is running.

    def finish(self) -> None:
        """The block has ended. A harm that the program caught, or another thread met, is raised."""
        with self.containing("the end of the trace"):
            self.training.finish()
        if not (self._was_on or self.is_on):
            warn(f"nothing was traced: the program took {self.step} steps, none of them in `steps`")
        if self.harm is not None and self.options.level is Level.RAISE:
            raise self.harm.error()

    def adopt(self, error: NonFiniteError) -> None:
        """For the error of a ``check`` that has been given its finding."""
        if error.finding is not None and error.report is not None:
            self.note(Harm(error.finding, error.report))

    def parameter_name(self, parameter: Any) -> str | None:
        known = [self.model, *(root for root in list(self.roots))]
        paths = (
            places.tensor_path(lambda each: each is parameter, Site(""), root) for root in known
        )
        return next(filter(None, paths), None)

    def _harm(
        self, trails: Iterable[Trail], op: Op, operand: Operand, name: str, what: str | None
    ) -> Harm | None:
        # The earliest, and of its trails the one that has seen the most.
        heard = sorted(
            (t for t in trails if not t.silent), key=lambda t: (t.intended, t.serial, not t.turned)
        )
        if not heard:
            return None
        first = heard[0].rivalled_by(heard)
        chain = [
            *first.origin.chain,
            *filter(None, [first.turned, op.event(what) if what else None]),
        ]
        finding = self.gaps.qualified(dataclasses.replace(first.origin, chain=tuple(chain)))
        return Harm(finding, Report({name: operand.stats}, [name], unread={}, notes={}))


def _is_from_a_signal(error: Exception) -> bool:
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = (each.func if isinstance(each, functools.partial) else each for each in handlers)
    codes = {getattr(each, "__code__", None) for each in functions}
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))
