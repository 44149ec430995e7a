"""Describes the op that made a bad value, as the start of a finding."""

from __future__ import annotations

from collections.abc import Callable

from ...report.finding import Finding, short_path
from ...tensors import frameworks
from ..causes import Cause
from ..context import Context
from ..operands import Kinds, Operand
from ..ops import Op


def describe(
    context: Context,
    op: Op,
    output: Operand | None,
    kinds: Kinds,
    cause: Cause,
    phase: str | None,
    *,
    brief: bool,
) -> Callable[[], Finding]:
    """Notes what can be known only now. What it gives does the rest, and holds no tensor."""
    site = op.site
    arose = "came in" if site.op == "input" else f"arose in {op.title()}"
    if device := op.find_device():
        arose, cause = f"{arose} on {device}", cause._replace(text=f"on {device}, {cause.text}")
    event = context.event(op, f"{kinds.word()} {arose}", phase)
    line, inside = site.line or site.inside, site.line and site.inside
    shown = [] if brief or op.enters else op.inputs
    if (index := context.loading.index) is not None:
        cause = cause._replace(text=f"{cause.text}. This was for index {index} of the data set")
    inputs = tuple([each.stats for each in shown if not each.is_number])
    stats, rank = output.stats if output else None, frameworks.rank()
    return lambda: Finding(
        op=event.op,
        phase=event.phase,
        module=event.module,
        file=event.file,
        line=event.line,
        code=cause.code.value,
        cause=cause.text,
        hint=cause.hint,
        step=event.step,
        rank=rank,
        kind=kinds.word(),
        inputs=inputs,
        output=stats,
        chain=(event,),
        values=cause.values,
        source=line.text() if line else "",
        inside=f"{short_path(inside.file)}:{inside.number}  {inside.text()}".strip()
        if inside
        else "",
    )
