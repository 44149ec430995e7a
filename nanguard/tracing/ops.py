"""One operation, as a tracer reports it. Whatever is costly to find out is found on demand."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ..base import stack
from ..base.stack import Site
from ..report.finding import Event, Finding, short_path
from .operands import Kinds, Operand

if TYPE_CHECKING:
    from .causes.rules import Cause
    from .session import Session

Probe = Callable[[Sequence[NDArray[np.bool_] | None]], Sequence[Operand]]
"""Runs the op again on copies, with 1 in place of the masked elements of each input."""


@dataclass
class Op:
    session: Session
    kernel: str
    """What ran. In a backward pass, ``site.op`` is the forward op that it is a part of."""
    locate: Callable[[], tuple[Site, str]]
    """Gives its site and its phase."""
    read_inputs: Callable[[], list[Operand]] = list
    probe: Probe | None = None
    pointwise: bool = False
    in_place: bool = False
    enters: bool = False
    """It brings data into the framework."""
    untracked: bool = False
    """Its inputs come by a route on which marks are lost, so any loose ones may be theirs."""
    is_opaque: bool = False
    """It runs a function of the program's, whose own ops cannot be seen."""
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments that are not operands, such as ``dim``."""
    find_wraparound: Callable[[], str | None] | None = None
    """Says which integer arithmetic overflowed on the way to its inputs, if any did."""

    @functools.cached_property
    def inputs(self) -> list[Operand]:
        return self.read_inputs()

    @functools.cached_property
    def _place(self) -> tuple[Site, str]:
        return self.locate()

    @property
    def site(self) -> Site:
        return self._place[0]

    @property
    def phase(self) -> str:
        return self._place[1]

    @functools.cached_property
    def module(self) -> str | None:
        return self.session.module_path(self.site)

    def title(self) -> str:
        return f"the backward of {self.site.op}" if self.phase == "backward" else self.site.op

    def tensor_name(self, output: Operand | None) -> str:
        own = output.name if output else ""
        return ".".join(
            filter(None, [self.module, own or ("grad" if self.phase == "backward" else "output")])
        )

    def is_skipped(self, output: Operand | None, phase: str | None = None) -> bool:
        options = self.session.options
        name = self.tensor_name(output) if options.skip_tensors else ""
        return options.skips(self.site.op, phase or self.phase, name)

    def as_entry(self) -> Op:
        """For bad values that this op found in its inputs."""
        if self.enters:
            return self
        return Op(self.session, "input", lambda: (self.site._replace(op="input"), "input"))

    def event(self, what: str, phase: str | None = None) -> Event:
        file, number = self.site.line or self.site.inside or (None, None)
        step = self.session.step
        return Event(what, self.site.op, phase or self.phase, self.module, file, number, step)

    def as_origin(
        self, output: Operand | None, kinds: Kinds, cause: Cause, phase: str | None, *, brief: bool
    ) -> Finding:
        site = self.site
        arose = "came in" if site.op == "input" else f"arose in {self.title()}"
        event = self.event(f"{kinds.word()} {arose}", phase)
        line: stack.Line | None = site.line or site.inside
        inside = site.inside if site.line else None
        shown = [] if brief or self.enters else self.inputs
        return Finding(
            op=event.op,
            phase=event.phase,
            module=event.module,
            file=event.file,
            line=event.line,
            cause=cause.text,
            hint=cause.hint,
            step=event.step,
            rank=self.session.rank(),
            kind=kinds.word(),
            inputs=tuple(each.stats for each in shown if not each.is_number),
            output=output.stats if output else None,
            chain=(event,),
            values=cause.values,
            source=line.text() if line else "",
            inside=f"{short_path(inside.file)}:{inside.number}  {inside.text()}".strip()
            if inside
            else "",
        )
