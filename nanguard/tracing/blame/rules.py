"""The blame rules: which bad values an op made, and which it only passed on.

1. An op that makes a bad value from finite inputs is an origin, and so is incoming data.
2. An Inf that the user wrote is intended. If it turns into NaN, the op that turned it is blamed.
3. If a computed Inf turns into NaN, its origin is blamed, and both events are shown.
4. Where kinds cannot tell origins apart, the op is run again with one of them at a time. If it
   cannot be, they all stay on as candidates.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from ...devices.protocol import Index, Tally
from ...report import finding as findings
from ...report.finding import Event
from ...tensors import deliberate
from ...tensors.views import unravel
from .. import causes, opnames
from ..context import Context
from ..operands import Kinds, Map, Operand, Storage
from ..ops import Kernel, Op
from . import entries, masks, origins, probing
from .ledger import Deferred, Ledger, Mark, Trail, kinds_in, kinds_of
from .patterns import Patterns
from .probing import Shares

_FILLS = re.compile(
    r"full|fill|where|select|scalar_tensor|pad|put|scatter|set_?(item|value)|threshold|broadcast"
)
_UNTRACED = "another source, since the trace lost sight of these values on their way"
_LITERALS = {"inf", "infinity", "nan"}
_LONGEST_CHAIN = 2  # A value may pass through a kernel in every layer.
_CAN_TURN = ("add", "sub", "mul", "div", "sum", "matmul")

Outline = tuple[int, int, int | None]
"""How many values there are, how many are bad, and where the first of those is."""


class Loose(NamedTuple):
    """Bad values that went where no tracer follows them: into Python, or into NumPy."""

    trail: Trail
    kinds: Kinds
    outline: Outline | None


def outline_of(operand: Operand) -> Outline:
    """Enough to know the same bad values again, after a cast or a reshape."""
    return operand.stats.numel, operand.count, operand.tally.first_bad


def is_guess(trail: Trail) -> bool:
    """It was taken for the latest loose value of its kind, for want of a better match."""
    return any(each.what == _UNTRACED for each in trail.origin.candidates)


class Blame:
    def __init__(self, context: Context) -> None:
        self._context, self.ledger = context, Ledger()
        self._loose: collections.deque[Loose] = collections.deque(maxlen=32)
        self._serials = itertools.count()
        self.patterns = Patterns()
        self._made: collections.deque[Mark] = collections.deque(maxlen=32)
        """Of late, on the data's side. Unlike the loose ones, these include pandas' gaps."""
        self.screen: Callable[[Trail, Op, Trail | None], Trail] = lambda trail, op, mask: trail
        """May change each new trail. It is asked again, with the mask, if one became this NaN."""
        self.hear_loose: Callable[[Loose], None] = lambda loose: None

    def follow(
        self, op: Op, output: Operand, number: int, earlier: Sequence[Mark] = ()
    ) -> list[Mark]:
        """Explains the bad values of an op's output. ``earlier`` are those of further inputs."""
        if op.enters:
            return self._entered(op, output, output.kinds)
        found = [self.marks_of(each, op) for each in op.inputs]
        marks = [*itertools.chain(earlier, *found)]
        if op.foreign:  # A mask of -Inf must not excuse a kernel's overflow to +Inf.
            marks = [
                m for m in marks if not (m.trail.intended and output.kinds & Kinds.INF & ~m.kinds)
            ]
        if op.foreign is Kernel.INFERRED:
            return self._doubted(op, output, self._by_kind(op, output, marks), marks)
        own = None
        with contextlib.suppress(MemoryError):  # A device may have no room to run the op again.
            if (shares := probing.divide(op, output, number, found)) is not None:
                own = self._by_place(op, output, marks, shares)
        own = self._by_kind(op, output, marks) if own is None else own
        return masks.as_results(self._context, self.trail, op, output, own)

    def of_workspace(self, op: Op, workspace: Operand, results: Sequence[Mark]) -> list[Mark]:
        """It shares the NaN of the op's true results. Its Inf is padding, and so like a mask."""
        marks = [Mark(m.trail, Kinds.NAN) for m in results if m.kinds & workspace.kinds & Kinds.NAN]
        for kinds, is_mask in (Kinds.NAN, False), (Kinds.INF, True):
            if rest := workspace.kinds & kinds & ~kinds_of(marks):
                flags = {"intended": is_mask, "tolerated": is_mask}
                trail = self.trail(op, workspace, rest, causes.WORKSPACE, phase=None, **flags)
                marks.append(Mark(trail, rest))
        return marks

    def marks_of(self, operand: Operand, op: Op) -> list[Mark]:
        """Every bad value of a tensor that ``op`` is using has at least one of these."""
        if not operand.kinds:
            return []
        marks = [
            mark._replace(trail=_with_figures(entries.revised(mark.trail, operand), operand))
            for mark in self.ledger.read(operand)
        ]
        if unexplained := operand.kinds & ~kinds_of(marks):
            marks += self._entered(op, operand, unexplained)
            if not op.in_place:
                self.ledger.write(operand, marks)
        return marks

    def let_loose(self, operand: Operand, marks: Sequence[Mark], *, masks: bool = True) -> None:
        for mark in marks:
            if masks or not mark.trail.intended:
                self._keep_loose(Loose(mark.trail, mark.kinds, outline_of(operand)))

    def has_loose(self, kinds: Kinds) -> bool:
        return any(each.kinds & kinds for each in self._loose.copy())

    def latest_loose(self) -> Loose | None:
        """A guess, for a bad value that cannot be looked at."""
        loose = [
            x for x in reversed(self._loose.copy()) if not (x.trail.tolerated or x.trail.silent)
        ]
        if not loose:
            return None
        return loose[0]._replace(trail=_recalled(loose, loose[0].kinds, every=True)[0].trail)

    def forget_loose(self, sources: set[Hashable]) -> None:
        """They stay on as candidates. A collection of garbage may call this at any time."""
        loose = list(self._loose)
        gone = [Mark(x.trail, x.kinds) for x in loose if x.trail.source in sources]
        kept = [each for each in loose if each.trail.source not in sources]
        self._loose = collections.deque(kept, self._loose.maxlen)
        self._made = collections.deque([*self._made, *gone], self._made.maxlen)

    def next_serial(self) -> int:
        return next(self._serials)

    def note_made(self, marks: Iterable[Mark]) -> None:
        self._made.extend([Mark(mark.trail, mark.kinds) for mark in marks])

    def made_since(self, serial: int, kinds: Kinds) -> list[Trail]:
        """Those that no tracer follows, the latest first."""
        found = [trail for trail, own, _ in (*self._loose, *self._made) if own & kinds]
        trails = [each for each in found if each.serial > serial and each.origin.op != "input"]
        return sorted(trails, key=lambda trail: -trail.serial)

    def foresee(
        self, op: Op, cause: causes.Cause, storages: Iterable[Storage], known: Sequence[Mark] = ()
    ) -> None:
        """For memory whose content is not known yet, should it turn out to be bad."""
        if sized := [each for each in storages if each.size]:
            trail = self._trail_later(op, None, Kinds.NAN, cause, "input")
            rest = Kinds.ALL & ~kinds_of(known) if known else Kinds.ALL
            marks = Deferred(lambda: [*known, Mark(trail(), rest)])
            for storage in sized:
                self.ledger.put(storage.key, storage.anchor, marks)

    def has_known_origin(self, storage: Storage) -> bool:
        marks = entry.marks if (entry := self.ledger.entries.get(storage.key)) else ()
        return any(mark.trail.origin.code not in causes.FORESEEN for mark in marks)

    def needs_clues(self, operand: Operand) -> bool:
        """Whether what the tensor is could change what is said of its bad values."""
        entry = self.ledger.entries.get(operand.storage.key) if operand.storage else None
        return entry is None or any(entries.may_be_revised(m.trail, operand) for m in entry.marks)

    def is_uninitialised(self, storage: Storage) -> bool:
        marks = entry.marks if (entry := self.ledger.entries.get(storage.key)) else ()
        return {mark.trail.origin.code for mark in marks} == {causes.UNINITIALISED.code}

    def inherit(
        self, op: Op, output: Operand, twin: Operand, returned: Sequence[Trail]
    ) -> list[Mark]:
        """A compiled call's result gets the marks of the same result made op by op."""
        marks = [
            m._replace(trail=_forward_first(m.trail, returned)) for m in self.marks_of(twin, op)
        ]
        if unexplained := output.kinds & ~kinds_of(marks):
            marks.append(
                Mark(self.trail(op, output, unexplained, causes.only_compiled(op)), unexplained)
            )
        self.ledger.write(output, marks)
        return marks

    def signalled(self, op: Op, category: str) -> Trail:
        """The trail of an op of which only a floating-point flag is known."""
        kernel, kinds = (
            opnames.canonical(op.kernel),
            Kinds.NAN if category == "invalid" else Kinds.INF,
        )
        trail = own = self.trail(op, None, kinds, causes.from_signal(category, kernel))
        loose = self._loose.copy()
        infinite = [e.trail for e in loose if e.kinds & Kinds.INF and not e.trail.intended]
        if kinds is Kinds.NAN and kernel in _CAN_TURN and infinite:
            trail = self.turned(infinite[-1], op, None).rivalled_by([own])
        self._keep_loose(Loose(trail, kinds, None))
        return own

    def trail(
        self,
        op: Op,
        output: Operand | None,
        kinds: Kinds,
        cause: causes.Cause,
        *,
        phase: str | None = None,
        intended: bool = False,
        tolerated: bool = False,
    ) -> Trail:
        trail = self._trail_later(op, output, kinds, cause, phase, intended, tolerated)
        return self.screen(trail(), op, None)

    def _trail_later(
        self,
        op: Op,
        output: Operand | None,
        kinds: Kinds,
        cause: causes.Cause,
        phase: str | None,
        intended: bool = False,
        tolerated: bool = False,
    ) -> Callable[[], Trail]:
        origin = origins.describe(self._context, op, output, kinds, cause, phase, brief=intended)
        is_silent = self._context.is_skipped(op, output, phase)
        serial, device = next(self._serials), op.find_device()
        return lambda: Trail(origin(), serial, intended, tolerated, is_silent, device=device)

    def made(self, op: Op, output: Operand, kinds: Kinds, where: Map | None = None) -> Trail:
        """The op is the origin. Its finding speaks of one element, of the kind in its heading."""
        if where is None:
            kinds = next(k for k in (Kinds.NAN, Kinds.POS_INF, Kinds.NEG_INF) if kinds & k)
        index = _first(output, kinds, where)
        if where is not None and index is not None and (kind_map := output.kind_map()) is not None:
            kinds = Kinds(int(kind_map[index]))
        earlier = self._context.lost_epsilon, self._context.wraparound
        evidence = causes.Evidence(op, output, kinds, index, *earlier)
        return self.trail(op, output, kinds, self._bad_rate(op) or causes.explain(evidence))

    def turned(
        self, trail: Trail, op: Op, output: Operand | None, where: Map | None = None
    ) -> Trail:
        """The op made NaN out of this trail's Inf."""
        if trail.intended and output is not None:
            new = self.made(op, output, Kinds.NAN, where)
            before = trail.origin
            how = "came in" if before.op == "input" else f"was written by {before.op}"
            mask = dataclasses.replace(
                findings.origin_of(before), what=f"a deliberate {before.kind} {how}"
            )
            origin = dataclasses.replace(new.origin, chain=(mask, *new.origin.chain))
            return self.screen(dataclasses.replace(new, origin=origin), op, trail)
        how = ""
        if output is not None:
            index = _first(output, Kinds.NAN, where)
            how = causes.turning(causes.Evidence(op, output, Kinds.NAN, index, None))
        event = trail.turned or self._context.event(op, f"became NaN in {op.title()}{how}")
        return dataclasses.replace(trail, turned=event, tolerated=False)

    def _keep_loose(self, loose: Loose) -> None:
        self._loose.append(loose)
        self.hear_loose(loose)

    def _by_kind(self, op: Op, output: Operand, marks: list[Mark]) -> list[Mark]:
        nans, infs = (_distinct([m for m in marks if m.kinds & k]) for k in (Kinds.NAN, Kinds.INF))
        result = []
        if output.kinds & Kinds.NAN:
            computed = [trail for trail in infs if not trail.intended]
            trails = nans or [self.turned(trail, op, output) for trail in computed or infs]
            result += [Mark(trail, Kinds.NAN) for trail in trails]
        if infinite := output.kinds & Kinds.INF:
            result += [Mark(trail, infinite) for trail in infs]
        if unexplained := output.kinds & ~kinds_of(result):
            own = filter(None, (unexplained & Kinds.NAN, unexplained & Kinds.INF))
            result += [Mark(self.made(op, output, kinds), kinds) for kinds in own]
        elif op.pointwise and (nans or not all(trail.intended for trail in infs)):
            size = output.stats.numel
            if output.count > sum(i.count * size // max(i.stats.numel, 1) for i in op.inputs):
                result.append(Mark(self.made(op, output, output.kinds), output.kinds))
        return result

    def _doubted(
        self, op: Op, output: Operand, result: list[Mark], given: list[Mark]
    ) -> list[Mark]:
        """Neither what a kernel read nor how much it wrote is certain, so each has a rival."""
        unwritten = [
            m.trail for m in self.ledger.read(output) if m.trail.origin.code in causes.FORESEEN
        ]
        serials = {mark.trail.serial for mark in given}
        doubted = []
        for trail, kinds, _ in result:
            rivals = unwritten
            if trail.serial in serials:
                rivals = [self.made(op, output, kinds)]
                what = f"is assumed to have passed through {op.title()}, whose reads cannot be seen"
                chain = (*trail.origin.chain[:_LONGEST_CHAIN], self._context.event(op, what))
                origin = dataclasses.replace(trail.origin, chain=chain)
                trail = dataclasses.replace(trail, origin=origin)
            doubted.append(Mark(trail.rivalled_by(rivals), kinds))
        return doubted

    def _by_place(self, op: Op, output: Operand, marks: list[Mark], shares: Shares) -> list[Mark]:
        real, result = shares.kind_map, []
        for source, where in shares.of_source.items():
            mine = [mark for mark in marks if mark.trail.source == source]
            nan, inf = (
                next((m.trail for m in mine if m.kinds & k), None) for k in (Kinds.NAN, Kinds.INF)
            )
            if (nans := where & (real == Kinds.NAN)).any():
                trail = nan or self.turned(mine[0].trail, op, output, nans)
                result.append(Mark(trail, Kinds.NAN, nans))
            if (infs := where & (real > Kinds.NAN)).any():
                result.append(Mark(inf or mine[0].trail, kinds_in(real, infs), infs))
        if kinds := kinds_in(real, shares.own):
            trail = self.made(op, output, kinds, shares.own)
            # What spoiled an input may have ruined its finite values too, as x / Inf gives 0.
            computed = [m.trail for m in marks if not (m.trail.intended or m.trail.tolerated)]
            if computed and trail.origin.code == causes.Code.UNKNOWN:
                trail = computed[0].rivalled_by([*computed[1:], trail])
            result.append(Mark(trail, kinds, shares.own))
        return result

    def _entered(self, op: Op, operand: Operand, kinds: Kinds) -> list[Mark]:
        """Bad values that no op under this trace is known to have made."""
        related = [each for each in reversed(self._loose.copy()) if each.kinds & kinds]
        is_fill = operand.is_number and (
            _FILLS.search(opnames.plain(op.kernel))
            or (kinds & Kinds.INF and causes.is_answering(op))
        )
        same = [each for each in related if each.outline == outline_of(operand)]
        line = op.site.inside or op.site.line
        is_literal = line is not None and not _LITERALS.isdisjoint(map(str.lower, line.names()))
        if not same and (known := self._recognised(op, operand, kinds)):
            return known
        if same and not (operand.name or operand.is_number):
            # An outline is of a whole array, and knows neither labels nor a mix of origins.
            exact, rest, _ = self.patterns.recall(operand, kinds)
            if not rest and (operand.labels or len(_distinct(exact)) > 1):
                return exact
        if op.untracked and related:
            return _recalled(same or related, kinds, every=not same)
        if operand.is_number and not same:  # Any element of any of them, for all we know.
            same = [each for each in related if each.outline]
        if same and not is_fill and not (is_literal and operand.stats.numel == 1):
            return _recalled(same, kinds, every=False)

        marks = []
        if infinite := kinds & Kinds.INF:
            own = _with_only(infinite, operand.tally)
            is_mask = deliberate.is_fill(own) or deliberate.is_additive_mask(own)
            is_mask = is_mask or (deliberate.rules_out(own) and op.enters and is_literal)
            flags = {  # A weight has a name, and is never a mask.
                "intended": is_mask and not operand.name,
                "tolerated": deliberate.may_be_meant(own) and not operand.name,
            }
            marks.append(Mark(self._input(op, operand, infinite, related, **flags), infinite))
        if kinds & Kinds.NAN:
            marks.append(Mark(self._input(op, operand, Kinds.NAN, related), Kinds.NAN))
        return marks

    def _recognised(self, op: Op, operand: Operand, kinds: Kinds) -> list[Mark]:
        """By their rows or columns, or as made for the batch that is being loaded."""
        if operand.name or operand.is_number:
            return []
        marks, rest, likely = self.patterns.recall(operand, kinds)
        if not likely and (since := self._context.loading.since) is not None:
            likely = [Mark(trail, rest) for trail in self.made_since(since, rest)]
        if rest & Kinds.INF and deliberate.may_be_meant(
            _with_only(rest & Kinds.INF, operand.tally)
        ):
            likely = [each for each in likely if each.kinds & Kinds.NAN and rest & Kinds.NAN]
        guessed = rest & kinds_of(likely)
        if guessed:
            marks += _recalled([Loose(x.trail, x.kinds, None) for x in likely], guessed, every=True)
        if marks and (unknown := rest & ~guessed):
            is_meant = not unknown & Kinds.NAN and deliberate.may_be_meant(operand.tally)
            marks.append(Mark(self._input(op, operand, unknown, [], tolerated=is_meant), unknown))
        return marks

    def _input(
        self, op: Op, operand: Operand, kinds: Kinds, related: list[Loose], **flags: bool
    ) -> Trail:
        if not operand.name and (cause := self._bad_rate(op)):
            return self.trail(op, None, kinds, cause)
        if operand.is_number and (refusal := causes.refused(op, kinds)):
            return self.trail(refusal[0], None, kinds, refusal[1])
        if operand.is_number and op.inputs:
            phase = None if any(not each.is_number for each in op.inputs) else "input"
            return self.trail(op, None, kinds, causes.written(kinds), phase=phase, **flags)
        cause, entry, rivals = causes.written(kinds), None, [each.trail for each in related]
        if not flags.get("intended", False):
            whole = operand.whole or operand
            index = _first(whole, kinds, None)
            cause, entry = entries.identify(self._context, op, operand, kinds, index, rivals)
            operand = whole
        trail = self.trail(op.as_entry(), operand, kinds, cause, phase="input", **flags)
        gaps = [each.trail for each in reversed(self._made.copy()) if each.kinds & kinds]
        return dataclasses.replace(trail, entry=entry).rivalled_by([*rivals, *gaps])

    def _bad_rate(self, op: Op) -> causes.Cause | None:
        update = self._context.update
        found = update.bad_rate if update and op.phase == "optimizer" else None
        return causes.bad_rate(*found) if found else None


def _with_only(infinite: Kinds, tally: Tally) -> Tally:
    """As if the bad values that have an origin already were not there."""
    pos_inf = 0 if infinite is Kinds.NEG_INF else tally.pos_inf
    return tally._replace(numel=tally.finite + tally.neg_inf + pos_inf, nan=0, pos_inf=pos_inf)


def _recalled(loose: Sequence[Loose], kinds: Kinds, *, every: bool) -> list[Mark]:
    """The latest for each kind; with ``every``, the others too as its rivals."""
    marks = []
    for kind in (Kinds.NAN, Kinds.INF):
        if kinds & kind:
            fitting = [each for each in loose if each.kinds & kind & kinds] or loose
            latest, *others = _distinct([Mark(each.trail, kind) for each in fitting])
            if every:
                guess = Event(_UNTRACED, "input", "input", None, None, None, latest.origin.step)
                origin = latest.rivalled_by(others[:2]).origin
                rivals = tuple(dict.fromkeys([*origin.candidates, guess]))
                latest = dataclasses.replace(
                    latest, origin=dataclasses.replace(origin, candidates=rivals)
                )
            marks.append(Mark(latest, kinds & kind))
    return marks


def _forward_first(trail: Trail, returned: Sequence[Trail]) -> Trail:
    """Where an op's bad value is returned beside its bad gradient, the value is the fault."""
    if trail.intended or trail.origin.phase != "backward":
        return trail
    as_forward = dataclasses.replace(trail.origin, phase="forward")
    source = dataclasses.replace(trail, origin=as_forward).source
    if (forward := next((each for each in returned if each.source == source), None)) is None:
        return trail
    what = f"spoiled the gradient of {as_forward.op} too"
    event = dataclasses.replace(findings.origin_of(trail.origin), what=what)
    origin = dataclasses.replace(forward.origin, chain=(*forward.origin.chain, event))
    return dataclasses.replace(forward, origin=origin, turned=trail.turned)


def _with_figures(trail: Trail, operand: Operand) -> Trail:
    """A foreseen origin is described by the first tensor in which it shows."""
    if trail.origin.output is not None or trail.origin.code not in causes.FORESEEN:
        return trail
    origin = dataclasses.replace(trail.origin, output=operand.stats, kind=operand.kinds.word())
    return dataclasses.replace(trail, origin=origin)


def _first(operand: Operand, kinds: Kinds, where: Map | None) -> Index | None:
    if where is None and operand.kinds != kinds and (kind_map := operand.kind_map()) is not None:
        where = kind_map & int(kinds) != 0
    if where is None:
        return operand.stats.first_bad
    return unravel(int(where.argmax()), operand.stats.shape)


def _distinct(marks: Sequence[Mark]) -> list[Trail]:
    trails: dict[Hashable, Trail] = {}
    for mark in marks:
        trails.setdefault(mark.trail.source, mark.trail)
    return list(trails.values())
