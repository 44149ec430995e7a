"""Why an op made a bad value, and what to try: a table of causes, each tested on the operands."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...devices.protocol import Index
from ...report.render.summary import number, plural
from ..operands import Kinds, Operand
from ..ops import Op
from . import slopes
from .evidence import Evidence
from .slopes import LOGS, SLOPES

_INF, _TINY = math.inf, sys.float_info.min * sys.float_info.epsilon


class Cause(NamedTuple):
    text: str
    hint: str = ""
    values: str = ""


UNINITIALISED = Cause(
    "this memory was never initialised, and happened to hold such values",
    "fill it before it is read, or make it with zeros; a parameter needs an init call",
)
RECEIVED = Cause(
    "it was received from another process",
    "read the finding of the rank that made it",
)
ONLY_COMPILED = Cause(
    "it arises only when this call is compiled as a whole, and not when its ops run one by one",
    "look for a result at the very edge of its range, which fusing ops can round the other way",
)
UNTRACED = "a tensor that no traced op made"
FORESEEN = (UNINITIALISED.text, RECEIVED.text)
UNCERTAIN = Cause(
    "no cause is certain from the operands",
    "look at their ranges below, and run this op in float64 to see if it is a matter of precision",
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


def _infinite_slope(e: Evidence) -> Cause | None:
    if e.op.phase != "backward" or e.name not in SLOPES or not e.inputs_are_finite:
        return None
    (where, _, is_undefined), hint = SLOPES[e.name], slopes.advice(e)
    text = f"the slope of {e.name} is {'undefined' if is_undefined else 'infinite'} {where}"
    place = 0 if e.kernel == "pow" else _DIVISOR.get(e.kernel)
    if e.op.kernel.endswith("_grad"):  # One kernel for the whole of it, whose operands are hidden.
        return Cause(f"{text}, which is the likely reason; its input was not kept", hint)
    if place is None or not e.is_zero(place):
        return None
    found = e.zeros(place)
    text += f", and {found if where.startswith('at 0') else found.replace('exactly 0', 'there')}"
    if e.is_nan and place and e.is_zero(0) and not is_undefined:
        text += (
            ". The gradient that arrives is 0, as it is behind a where or a mask, but 0/0 is NaN"
        )
    return Cause(text, hint)


def _lost_epsilon(e: Evidence) -> Cause | None:
    epsilon = e.op.session.lost_epsilon
    place = 0 if e.kernel in LOGS else _DIVISOR.get(e.kernel)
    if e.dtype != "float16" or epsilon is None or place is None or not e.is_zero(place):
        return None
    inside = e.op.site.inside  # JAX has no optimizer phase.
    in_optimizer = e.op.phase == "optimizer" or (inside is not None and "optax" in inside.file)
    wider = "keep float32 master weights" if in_optimizer else "do this in float32"
    return Cause(
        f"an epsilon of {epsilon:g} was used, but it rounds to zero in float16, so "
        f"{e.zeros(place, 'divisors' if place else 'inputs')}",
        f"{wider}, or raise the epsilon to {slopes.tiny(e.dtype)}",
    )


def _log_of_zero(e: Evidence) -> Cause | None:
    if e.kernel not in LOGS or e.is_nan or not e.is_zero(0):
        return None
    return Cause(
        f"the log of zero is -Inf, and {e.zeros(0)}",
        "clamp the input above 0; for probabilities, use log_softmax or logsigmoid of the logits",
    )


def _outside_domain(e: Evidence) -> Cause | None:
    if e.kernel == "pow" and e.is_nan and e.may_be(0, -_INF, -_TINY):
        text = "a negative base is outside the domain of a fractional power"
        hint = f"keep the base above 0, as in x.clip(min={slopes.tiny(e.dtype)}) ** p"
        return _wraparound(e, text) or Cause(text, f"{hint}; at 0 the slope can be infinite")
    if e.kernel == "xlogy" and e.is_nan and e.may_be(1, -_INF, -_TINY):
        text = "xlogy takes the log of its second input, and a negative one is outside that domain"
        return Cause(text, "if the target of kl_div holds log-probabilities, pass log_target=True")
    if e.kernel not in _DOMAINS or not e.inputs:
        return None
    low, high = _DOMAINS[e.kernel]
    bounds = f"at least {low:g}" if high == _INF else f"from {low:g} to {high:g}"
    if not e.is_nan:
        edge = next((x for x in (low, high) if e.may_be(0, x, x)), None)
        text = f"{e.kernel} is infinite at {edge}, the edge of its domain, and an input is there"
        return None if edge is None else Cause(text, "keep the input a small epsilon inside that")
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
            f"{text}, by so little that rounding is the likely reason",
            "clamp the input to just inside the domain; at its edge the slope is infinite",
        )
    hint = "find why the input leaves the domain; this far out, a clamp would only hide the fault"
    if not below or high < _INF:
        return Cause(text, hint)
    return _wraparound(e, text) or Cause(
        text, f"{hint}. If it is a square or a sum of integers, they may have overflowed"
    )


def _wraparound(e: Evidence, text: str) -> Cause | None:
    found = e.op.find_wraparound and e.op.find_wraparound()
    hint = "cast the integers to float before that arithmetic, as in x.astype(float)"
    return Cause(f"{text}: {found}", hint) if found else None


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
    return Cause(f"{what}: {e.zeros(place, 'divisors' if place else 'inputs')}", hint)


def _masked_row(e: Evidence) -> Cause | None:
    if not e.is_nan or not any(word in e.kernel for word in _SOFTMAXES):
        return None
    for tensor in e.tensors:
        array = tensor.array() if tensor.kinds & Kinds.NEG_INF else None
        if array is not None and array.ndim:
            rows = np.all(array == -_INF, axis=e.op.settings.get("dim", -1))
            if rows.any():
                first = f" (the first is {np.argwhere(rows)[0].tolist()})" if rows.ndim else ""
                text = f"{plural(int(rows.sum()), 'fully masked row')} of {rows.size:,}{first}"
                return Cause(f"{text}: with every score at -Inf, softmax is 0/0", _MASKED_ROW_HINT)
    return None


def _indeterminate(e: Evidence) -> Cause | None:
    if not e.is_nan or e.inputs_are_finite:
        return None
    infinite = [value for value in map(e.value, range(len(e.at))) if math.isinf(value)]
    if e.kernel == "sub" and infinite == [-_INF, -_INF]:
        return Cause(
            "-Inf - -Inf, as when the maximum of a fully masked row is subtracted", _MASKED_ROW_HINT
        )
    if e.kernel in ("add", "sub") and len(infinite) == 2:
        return Cause(
            "Inf - Inf", "select the finite values with where, or use a large finite value"
        )
    if e.kernel in ("mul", "addcmul") and infinite and 0 in e.at:
        hint = "a mask of zeros does not remove an Inf; select with where or masked_fill instead"
        return Cause("0 × Inf", hint)
    if e.kernel == "div" and len(infinite) == 2:
        return Cause("Inf / Inf", "rescale both sides, or work with logs")
    if e.kernel in _SUMS or e.kernel.endswith(("norm", "loss", "softmax", "entropy")):
        text = "an input holds Inf, which leads to Inf - Inf or 0 × Inf inside this op"
        return Cause(text, "keep Inf out of it: select with where, or use a large finite value")
    return None


def _too_few_values(e: Evidence) -> Cause | None:
    if not e.is_nan or not e.inputs_are_finite or not e.tensors:
        return None
    stats = e.tensors[0].stats
    if not stats.numel:
        text = f"its input is empty (shape {list(stats.shape)}), and the mean of nothing is 0/0"
        return Cause(text, "skip the empty case, or use sum() / max(count, 1)")
    if e.kernel in ("std", "var") and stats.numel <= e.output.stats.numel:
        text = f"the unbiased {e.kernel} of a single value divides by n - 1 = 0"
        return Cause(text, "use correction=0, or drop batches of one sample")
    ignored = e.op.settings.get("ignore_index")
    if (
        e.kernel == "nll_loss"
        and len(e.tensors) > 1
        and e.tensors[1].stats.min == e.tensors[1].stats.max == ignored
    ):
        text = f"every target is the ignored index, {ignored}, so this is the mean of nothing: 0/0"
        return Cause(text, "skip such batches, or use reduction='sum' and divide by max(count, 1)")
    return None


def _impossible_alignment(e: Evidence) -> Cause | None:
    if "ctc" not in e.kernel or e.is_nan or not e.inputs_are_finite:
        return None
    return Cause(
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
            text,
            "subtract the maximum first, clamp the input, or use logsumexp or softplus",
        )
    if e.kernel == "cast" and sizes[-1] > limit:
        return Cause(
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
            f"{text} the result, from inputs of up to {number(sizes[-1])}, is beyond it", hint
        )
    if sizes[-1] * sizes[-1] > limit:
        return Cause(
            f"probably {text} the square of an input of {number(sizes[-1])} is beyond it", hint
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


def explain(op: Op, output: Operand, kinds: Kinds, index: Index | None) -> Cause:
    if op.is_opaque:
        return Cause(
            f"it arose inside {op.kernel}, whose own operations ran untraced",
            f"call the function that {op.kernel} is given by itself, under nanguard.explain",
        )
    evidence = Evidence(op, output, kinds, index)
    with np.errstate(all="ignore"):
        cause = next(filter(None, (test(evidence) for test in _CAUSES)), UNCERTAIN)
        return cause._replace(values=evidence.summary())


def turning(op: Op, output: Operand, index: Index | None) -> str:
    """How an Inf became NaN, in a few words that follow the op's name."""
    cause = _indeterminate(Evidence(op, output, Kinds.NAN, index))
    return f", as {cause.text}" if cause and len(cause.text) < 12 else ""


def from_exception(category: str, kernel: str) -> Cause:
    """For NumPy, when the kind of floating-point exception is all that is known."""
    if category == "over":
        return Cause(
            "overflow: the result is too large for its type",
            "rescale the input, or use a wider type",
        )
    if category == "divide":
        text = "the log of zero is -Inf" if kernel in LOGS else "division by zero"
        return Cause(text, "keep the input away from 0, with a small epsilon")
    if kernel in _DOMAINS or kernel == "pow":
        return Cause(
            f"an input is outside the domain of {kernel}",
            "find why, or if it is only rounding, clamp the input to just inside the domain",
        )
    forms = {"div": "0/0 or Inf / Inf", "mul": "0 × Inf", "add": "Inf - Inf", "sub": "Inf - Inf"}
    return Cause(forms[kernel], "check the operands of this line") if kernel in forms else UNCERTAIN


def written(kinds: Kinds) -> Cause:
    hint = "use a finite value, or keep these elements out of what follows"
    return Cause(f"{kinds.word()} was given as a value, not computed", hint)


def bad_input(op: Op, operand: Operand, kinds: Kinds, index: Index | None) -> Cause:
    stats = operand.stats
    count = stats.num_nan if kinds & Kinds.NAN else stats.num_inf
    found = f"{count:,} {kinds.word()} among its {plural(stats.numel, 'value')}"
    if operand.name:
        text = f"{operand.name} was bad before this line used it, with {found}"
        return Cause(
            text, "scan the checkpoint that it came from, or trace the steps that wrote it"
        )
    sample = f", the first in sample {index[0]} (at {list(index)})" if index else ""
    arrival = "the data came in with" if op.enters else f"{UNTRACED} has"
    return Cause(
        f"bad input: {arrival} {found}{sample}",
        "fix, drop or impute that sample where it is loaded; a mask of zeros does not remove NaN",
    )
