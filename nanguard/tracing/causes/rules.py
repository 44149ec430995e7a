"""Why an op made a bad value, and what to try: a table of causes, each tested on the operands."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from .. import opnames
from ..operands import Kinds
from ..ops import Op
from . import divisors, domains, indices, infinities, matrices, origins, overflows
from .cause import Cause, Code
from .domains import DOMAINS, POLES
from .evidence import Evidence
from .infinities import FORMS
from .slopes import LOGS

_UNKNOWN = Cause(
    Code.UNKNOWN, "no cause is certain from the operands", "look at their ranges below"
)
_OF_ONE_STEP = (Code.DIVISION_BY_ZERO, Code.LOG_OF_ZERO, Code.OUTSIDE_DOMAIN, Code.EDGE_OF_DOMAIN)


def _impossible_alignment(e: Evidence) -> Cause | None:
    if "ctc" not in e.kernel or e.is_nan or not e.inputs_are_finite:
        return None
    if e.op.phase == "backward" and e.largest() > math.log(e.limit()):  # Its exp may overflow.
        return None
    return Cause(
        Code.IMPOSSIBLE_ALIGNMENT,
        "no alignment exists: a target, with a blank between repeats, is longer than its input",
        "filter out such samples, or pass zero_infinity=True",
    )


_CAUSES: tuple[Callable[[Evidence], Cause | None], ...] = (
    indices.out_of_range,
    indices.label_out_of_range,
    matrices.repeated_values,
    matrices.singular,
    matrices.not_positive_definite,
    divisors.too_few_values,
    divisors.lost_epsilon,
    divisors.rounded_divisor,
    divisors.infinite_slope,
    divisors.zero_factor,
    domains.log_of_zero,
    divisors.division_by_zero,
    divisors.normalisation,
    domains.pole,
    domains.negative_base,
    domains.beyond_domain,
    infinities.masked_row,
    infinities.indeterminate,
    _impossible_alignment,
    overflows.overflow,
)
"""The first that fits is given."""


def explain(evidence: Evidence) -> Cause:
    if evidence.op.is_opaque:
        return origins.opaque(evidence.op)
    with np.errstate(all="ignore"):
        if evidence.op.foreign:
            return origins.in_kernel(evidence.op)._replace(values=evidence.summary())
        cause = next(filter(None, (test(evidence) for test in _CAUSES)), _UNKNOWN)
        return _in_derivative(evidence, cause)._replace(values=evidence.summary())


def _in_derivative(e: Evidence, cause: Cause) -> Cause:
    """A step of the framework's own formula is not the user's, and cannot be changed."""
    is_step = e.op.phase == "backward" and not e.op.site.inside and e.kernel != e.name
    if not is_step or cause.code not in _OF_ONE_STEP or e.name in (*divisors.DIVISOR, "rdiv"):
        return cause
    hint = f"keep the input of {e.name} away from where its gradient is not finite"
    if e.name in POLES:
        hint = f"keep the input of {e.name} above its poles"
    elif len(bounds := DOMAINS.get(e.name, ())) == 1:
        hint = f"keep the input of {e.name} inside its domain ({bounds[0]}), and off the edge"
    elif e.name == "pow":
        hint = "keep the base above 0: the gradient of the exponent takes its log"
    return cause._replace(text=f"in the derivative of {e.op.site.op}, {cause.text}", hint=hint)


def refused(op: Op, kinds: Kinds) -> tuple[Op, Cause] | None:
    """For a value that a framework's own function wrote as its answer: that function, and why."""
    callers = map(opnames.canonical, op.find_callers())
    found = [(name, cause) for name in callers if (cause := _refusal(name, kinds))]
    line = op.site.inside or op.site.line
    # torch's logdet is native code, which leaves no frame.
    if kinds is Kinds.NAN and op.kernel == "scalar_tensor" and line and "logdet" in line.names():
        found.append(("logdet", matrices.NEGATIVE_DETERMINANT))
    if not found:
        return None
    name, cause = found[0]
    return Op(name, lambda: (op.site._replace(op=name), op.phase)), cause


def _refusal(function: str, kinds: Kinds) -> Cause | None:
    if kinds is Kinds.NAN:
        return divisors.short_of_values(function) or domains.refusal(function)
    return matrices.ZERO_DETERMINANT if function == "slogdet" else None


def turning(evidence: Evidence) -> str:
    """How an Inf became NaN, in a few words that follow the op's name."""
    form = infinities.form_of(evidence)
    return f", as {form}" if form else ""


def from_signal(category: str, kernel: str) -> Cause:
    """For NumPy, when the kind of floating-point exception is all that is known."""
    if category == "over":
        text = "overflow: the result is too large for its type"
        return Cause(Code.OVERFLOW, text, "find why the input is so large, and scale or bound it")
    if category == "divide":
        hint = "keep the input away from 0, with a small epsilon"
        if kernel in LOGS:
            return Cause(Code.LOG_OF_ZERO, "the log of zero is -Inf", hint)
        if kernel in DOMAINS:
            text = f"an input is at the edge of the domain of {kernel}, where it is infinite"
            return Cause(Code.EDGE_OF_DOMAIN, text, "keep the input a small epsilon inside that")
        if kernel == "slogdet":
            return matrices.ZERO_DETERMINANT
        return Cause(Code.DIVISION_BY_ZERO, "division by zero", hint)
    if kernel in DOMAINS or kernel == "pow":
        hint = "find why, or if it is only rounding, clamp the input to just inside the domain"
        return Cause(Code.OUTSIDE_DOMAIN, f"an input is outside the domain of {kernel}", hint)
    hint = "check the operands of this line"
    if kernel == "div":
        return Cause(Code.UNKNOWN, "0/0 or Inf / Inf", hint)
    if kernel in FORMS:
        return Cause(Code.INF_ARITHMETIC, FORMS[kernel].value, hint)
    return _UNKNOWN._replace(hint=hint)
