"""Why an op made a bad value, and what to try: a table of causes, each tested on the operands."""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Callable

import numpy as np

from ...report.render.summary import number, plural
from ...tensors.views import unravel
from ..operands import Kinds
from . import origins, slopes
from .cause import Cause, Code
from .evidence import Evidence
from .slopes import LOGS, SLOPES

_INF, _TINY = math.inf, sys.float_info.min * sys.float_info.epsilon


_UNKNOWN = Cause(
    Code.UNKNOWN, "no cause is certain from the operands", "look at their ranges below"
)

_DIVISOR = {"div": 1, "addcdiv": 2, "remainder": 1, "fmod": 1, "reciprocal": 0, "rsqrt": 0}
_DOMAINS = {
    **dict.fromkeys((*LOGS, "sqrt", "rsqrt"), (0.0, _INF)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv", "erf_inv"), (-1.0, 1.0)),
    "log1p": (-1.0, _INF),
    "acosh": (1.0, _INF),
    "logit": (0.0, 1.0),
}
_EXPONENTIALS = {"exp": 1.0, "expm1": 1.0, "sinh": 1.0, "cosh": 1.0, "exp2": math.log(2)}
_ARITHMETIC = {"add", "sub", "mul", "div", "pow", "square", "reciprocal", "lerp"}
_ARITHMETIC |= {"addcmul", "addcdiv"}
_SUMS = {"matmul", "conv", "sum", "mean", "cumsum", "prod", "cumprod", "norm", "var", "std"}
_SOFTMAXES = ("softmax", "attention", "logsumexp")
_MASKED_ROW_HINT = (
    "leave one position of each row unmasked, or mask with the dtype's lowest finite value and "
    "zero such rows afterwards"
)


class _Form(enum.StrEnum):
    """Arithmetic on Inf that has no answer."""

    DIFFERENCE = "Inf - Inf"
    PRODUCT = "0 × Inf"
    QUOTIENT = "Inf / Inf"
    MASKED_ROW = "-Inf - -Inf, as when the maximum of a fully masked row is subtracted"


_FORMS = {
    "add": _Form.DIFFERENCE,
    "sub": _Form.DIFFERENCE,
    "mul": _Form.PRODUCT,
    "div": _Form.QUOTIENT,
}
_FORM_HINTS = {
    _Form.DIFFERENCE: "select the finite values with where, or use a large finite value",
    _Form.PRODUCT: "a mask of zeros does not remove an Inf; select with where or masked_fill "
    "instead",
    _Form.QUOTIENT: "rescale both sides, or work with logs",
}


def _infinite_slope(e: Evidence) -> Cause | None:
    if e.op.phase != "backward" or e.name not in SLOPES or not e.inputs_are_finite:
        return None
    (where, _, is_undefined, is_at_zero), hint = SLOPES[e.name], slopes.advice(e)
    text = f"the slope of {e.name} is {'undefined' if is_undefined else 'infinite'} {where}"
    place = 0 if e.kernel == "pow" else _DIVISOR.get(e.kernel)
    if e.op.kernel.endswith("_grad"):  # One kernel for the whole of it, whose operands are hidden.
        return Cause(
            Code.INFINITE_GRADIENT,
            f"{text}, which is the likely reason; its input was not kept",
            hint,
        )
    if place is None or not e.is_zero(place):
        return None
    text += f", and {e.zeros(place) if is_at_zero else e.zeros(place, where='there')}"
    if e.is_nan and place and e.is_zero(0) and not is_undefined:
        text += (
            ". The gradient that arrives is 0, as it is behind a where or a mask, but 0/0 is NaN"
        )
    return Cause(Code.INFINITE_GRADIENT, text, hint)


def _lost_epsilon(e: Evidence) -> Cause | None:
    epsilon = e.lost_epsilon
    place = 0 if e.kernel in LOGS else _DIVISOR.get(e.kernel)
    if e.dtype != "float16" or epsilon is None or place is None or not e.is_zero(place):
        return None
    inside = e.op.site.inside  # JAX has no optimizer phase.
    in_optimizer = e.op.phase == "optimizer" or (inside is not None and "optax" in inside.file)
    wider = "keep float32 master weights" if in_optimizer else "do this in float32"
    return Cause(
        Code.EPSILON_UNDERFLOW,
        f"an epsilon of {epsilon:g} was used, but it rounds to zero in float16, so "
        f"{e.zeros(place, 'divisors' if place else 'inputs')}",
        f"{wider}, or raise the epsilon to {slopes.tiny(e.dtype)}",
    )


def _log_of_zero(e: Evidence) -> Cause | None:
    if e.kernel not in LOGS or e.is_nan or not e.is_zero(0):
        return None
    return Cause(
        Code.LOG_OF_ZERO,
        f"the log of zero is -Inf, and {e.zeros(0)}",
        "clamp the input above 0; for probabilities, use log_softmax or logsigmoid of the logits",
    )


def _outside_domain(e: Evidence) -> Cause | None:
    if e.kernel == "pow" and e.is_nan and e.may_be(0, -_INF, -_TINY):
        text = "a negative base is outside the domain of a fractional power"
        hint = f"keep the base above 0, as in x.clip(min={slopes.tiny(e.dtype)}) ** p"
        return _wraparound(e, text) or Cause(
            Code.OUTSIDE_DOMAIN, text, f"{hint}; at 0 the slope can be infinite"
        )
    if e.kernel == "xlogy" and e.is_nan and e.may_be(1, -_INF, -_TINY):
        text = "xlogy takes the log of its second input, and a negative one is outside that domain"
        return Cause(
            Code.OUTSIDE_DOMAIN,
            text,
            "if the target of kl_div holds log-probabilities, pass log_target=True",
        )
    if e.kernel not in _DOMAINS or not e.inputs:
        return None
    low, high = _DOMAINS[e.kernel]
    bounds = f"at least {low:g}" if high == _INF else f"from {low:g} to {high:g}"
    if not e.is_nan:
        edge = next((x for x in (low, high) if e.may_be(0, x, x)), None)
        text = f"{e.kernel} is infinite at {edge}, the edge of its domain, and an input is there"
        hint = "keep the input a small epsilon inside that"
        return None if edge is None else Cause(Code.EDGE_OF_DOMAIN, text, hint)
    below = e.may_be(0, -_INF, math.nextafter(low, -_INF))
    if not below and not (high < _INF and e.may_be(0, math.nextafter(high, _INF), _INF)):
        return None
    stats = e.inputs[0].stats
    worst = (stats.min if below else stats.max) or 0.0
    worst = worst if not low <= worst <= high else e.value(0)
    is_close = abs(worst - (low if below else high)) < 1e-2
    figure = f"{worst:.{9 if is_close else 4}g}"
    if worst != e.value(0) and stats.numel > 1:
        figure = f"as {'low' if below else 'high'} as {figure}"
    which = "a negative" if below and not low else "an"
    text = f"{which} input, {figure}, is outside the domain of {e.kernel} ({bounds})"
    if is_close:
        return Cause(
            Code.OUTSIDE_DOMAIN,
            f"{text}, by so little that rounding is the likely reason",
            "clamp the input to just inside the domain; at its edge the slope is infinite",
        )
    hint = "find why the input leaves the domain; this far out, a clamp would only hide the fault"
    if not below or high < _INF:
        return Cause(Code.OUTSIDE_DOMAIN, text, hint)
    return _wraparound(e, text) or Cause(
        Code.OUTSIDE_DOMAIN,
        text,
        f"{hint}. If it is a square or a sum of integers, they may have overflowed",
    )


def _wraparound(e: Evidence, text: str) -> Cause | None:
    found = e.op.find_wraparound and e.op.find_wraparound()
    hint = "cast the integers to float before that arithmetic, as in x.astype(float)"
    return Cause(Code.INTEGER_OVERFLOW, f"{text}: {found}", hint) if found else None


def _division_by_zero(e: Evidence) -> Cause | None:
    place = 0 if e.kernel == "pow" and e.may_be(1, -_INF, -_TINY) else _DIVISOR.get(e.kernel)
    if place is None or not e.is_zero(place):
        return None
    what = "0/0" if e.is_nan and place and e.is_zero(place - 1) else "division by zero"
    hint = "add a small epsilon to the divisor, or clamp it; a count of zero needs its own case"
    if e.op.phase == "backward" and e.name not in (*_DIVISOR, "rdiv") and not e.op.site.inside:
        # The division is in the framework's formula, where no epsilon can be added.
        what += f" in the derivative of {e.name}"
        hint = f"keep the input of {e.name} away from where its slope is not finite"
    if e.dtype == "float16":
        hint += ". In float16, anything below 3e-8 rounds to zero, an epsilon too"
    return Cause(
        Code.DIVISION_BY_ZERO, f"{what}: {e.zeros(place, 'divisors' if place else 'inputs')}", hint
    )


def _masked_row(e: Evidence) -> Cause | None:
    if not e.is_nan or not any(word in e.kernel for word in _SOFTMAXES):
        return None
    for tensor in e.tensors:
        kind_map = tensor.kind_map() if tensor.kinds & Kinds.NEG_INF else None
        if kind_map is not None and kind_map.shape:
            rows = (kind_map == Kinds.NEG_INF).all(e.op.settings.get("dim", -1))
            if count := int(rows.sum()):
                index = list(unravel(int(rows.argmax()), rows.shape))
                first = f" (the first is {index})" if index else ""
                text = f"{plural(count, 'fully masked row')} of {math.prod(rows.shape):,}{first}"
                return Cause(
                    Code.MASKED_ROW,
                    f"{text}: with every score at -Inf, softmax is 0/0",
                    _MASKED_ROW_HINT,
                )
    return None


def _indeterminate_form(e: Evidence) -> _Form | None:
    infinite = [value for value in map(e.value, range(len(e.at))) if math.isinf(value)]
    if e.kernel == "sub" and infinite == [-_INF, -_INF]:
        return _Form.MASKED_ROW
    if e.kernel in ("mul", "addcmul"):
        return _Form.PRODUCT if infinite and 0 in e.at else None
    return _FORMS.get(e.kernel) if len(infinite) == 2 else None


def _indeterminate(e: Evidence) -> Cause | None:
    if not e.is_nan or e.inputs_are_finite:
        return None
    if (form := _indeterminate_form(e)) is _Form.MASKED_ROW:
        return Cause(Code.MASKED_ROW, form.value, _MASKED_ROW_HINT)
    if form is not None:
        return Cause(Code.INF_ARITHMETIC, form.value, _FORM_HINTS[form])
    if e.kernel in _SUMS or e.kernel.endswith(("norm", "loss", "softmax", "entropy")):
        text = "an input holds Inf, which leads to Inf - Inf or 0 × Inf inside this op"
        hint = "keep Inf out of it: select with where, or use a large finite value"
        return Cause(Code.INF_ARITHMETIC, text, hint)
    return None


def _too_few_values(e: Evidence) -> Cause | None:
    if not e.is_nan or not e.inputs_are_finite or not e.tensors:
        return None
    stats = e.tensors[0].stats
    if not stats.numel:
        text = f"its input is empty (shape {list(stats.shape)}), and the mean of nothing is 0/0"
        return Cause(Code.TOO_FEW_VALUES, text, "skip the empty case, or use sum() / max(count, 1)")
    if e.kernel in ("std", "var") and stats.numel <= e.output.stats.numel:
        text = f"the unbiased {e.kernel} of a single value divides by n - 1 = 0"
        return Cause(Code.TOO_FEW_VALUES, text, "use correction=0, or drop batches of one sample")
    ignored = e.op.settings.get("ignore_index")
    if (
        e.kernel == "nll_loss"
        and len(e.tensors) > 1
        and e.tensors[1].stats.min == e.tensors[1].stats.max == ignored
    ):
        text = f"every target is the ignored index, {ignored}, so this is the mean of nothing: 0/0"
        return Cause(
            Code.TOO_FEW_VALUES,
            text,
            "skip such batches, or use reduction='sum' and divide by max(count, 1)",
        )
    return None


def _impossible_alignment(e: Evidence) -> Cause | None:
    if "ctc" not in e.kernel or e.is_nan or not e.inputs_are_finite:
        return None
    return Cause(
        Code.IMPOSSIBLE_ALIGNMENT,
        "no alignment exists: a target, with a blank between repeats, is longer than its input",
        "filter out such samples, or pass zero_infinity=True",
    )


def _overflow(e: Evidence) -> Cause | None:
    if not e.inputs or not e.inputs_are_finite:
        return None
    limit, sizes = e.limit(), sorted(each.largest() for each in e.inputs)
    text = f"overflow: the largest {e.dtype} is {number(limit)}, and"
    wider = "float32 or bfloat16" if limit < 1e38 else "float64"
    hint = f"run this op in {wider}, or find why its inputs are so large"
    if e.op.phase == "backward":
        hint = "lower the loss scale if there is one, or find why the gradients are so large"
    if e.kernel in _EXPONENTIALS and not e.is_nan:
        edge = math.log(limit) / _EXPONENTIALS[e.kernel]
        text = f"overflow: {e.kernel} exceeds {e.dtype} above {edge:.1f}, and its input reaches "
        text += number(e.inputs[0].stats.max if e.kernel.startswith("exp") else sizes[-1])
        return Cause(
            Code.OVERFLOW,
            text,
            "subtract the maximum first, clamp the input, or use logsumexp or softplus",
        )
    if e.kernel == "cast" and sizes[-1] > limit:
        return Cause(
            Code.OVERFLOW,
            f"{text} the values cast to it reach {number(sizes[-1])}",
            f"keep this tensor in {wider}, or clamp it first",
        )
    # Sums of finite products give NaN only by way of Inf - Inf.
    could = (
        sizes[-1]
        * max([1.0, *sizes[-2:-1], sizes[-1] * (e.kernel != "matmul")])
        * max(t.stats.numel for t in e.inputs)
        > limit
    )
    if (e.kernel in _ARITHMETIC and not e.is_nan) or (
        e.kernel in _SUMS and (could or not e.is_nan)
    ):
        return Cause(
            Code.OVERFLOW,
            f"{text} the result, from inputs of up to {number(sizes[-1])}, is beyond it",
            hint,
        )
    if sizes[-1] * sizes[-1] > limit:
        return Cause(
            Code.OVERFLOW,
            f"probably {text} the square of an input of {number(sizes[-1])} is beyond it",
            hint,
        )
    return None


_CAUSES: tuple[Callable[[Evidence], Cause | None], ...] = (
    _lost_epsilon,
    _infinite_slope,
    _log_of_zero,
    _division_by_zero,
    _outside_domain,
    _masked_row,
    _indeterminate,
    _too_few_values,
    _impossible_alignment,
    _overflow,
)
"""The first that fits is given."""


def explain(evidence: Evidence) -> Cause:
    if evidence.op.is_opaque:
        return origins.opaque(evidence.op)
    with np.errstate(all="ignore"):
        if evidence.op.foreign:
            return origins.in_kernel(evidence.op)._replace(values=evidence.summary())
        cause = next(filter(None, (test(evidence) for test in _CAUSES)), _UNKNOWN)
        return cause._replace(values=evidence.summary())


def turning(evidence: Evidence) -> str:
    """How an Inf became NaN, in a few words that follow the op's name."""
    form = _indeterminate_form(evidence)
    return f", as {form}" if form in _FORM_HINTS else ""


def from_signal(category: str, kernel: str) -> Cause:
    """For NumPy, when the kind of floating-point exception is all that is known."""
    if category == "over":
        text = "overflow: the result is too large for its type"
        return Cause(Code.OVERFLOW, text, "rescale the input, or use a wider type")
    if category == "divide":
        hint = "keep the input away from 0, with a small epsilon"
        if kernel in LOGS:
            return Cause(Code.LOG_OF_ZERO, "the log of zero is -Inf", hint)
        return Cause(Code.DIVISION_BY_ZERO, "division by zero", hint)
    if kernel in _DOMAINS or kernel == "pow":
        hint = "find why, or if it is only rounding, clamp the input to just inside the domain"
        return Cause(Code.OUTSIDE_DOMAIN, f"an input is outside the domain of {kernel}", hint)
    hint = "check the operands of this line"
    if kernel == "div":
        return Cause(Code.UNKNOWN, "0/0 or Inf / Inf", hint)
    return Cause(Code.INF_ARITHMETIC, _FORMS[kernel].value, hint) if kernel in _FORMS else _UNKNOWN
