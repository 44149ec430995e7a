"""Divisions by zero, whether written out or inside an op, and what made the divisor 0."""

from __future__ import annotations

import math

from ...devices.formats import FORMATS, range_of
from ...report.render.summary import number, plural
from . import slopes
from .cause import Cause, Code
from .domains import LOGGED
from .evidence import NEGATIVE, Evidence
from .slopes import SLOPES

DIVISOR = {
    **dict.fromkeys(("div", "floor_divide", "remainder", "fmod"), 1),
    **dict.fromkeys(("reciprocal", "rsqrt"), 0),
    "addcdiv": 2,
}
"""Its place among the inputs."""
DIVISOR_HINT = "add a small epsilon to the divisor, or clamp it; a count of zero needs its own case"
_ROUNDS_TO_ZERO = {
    "float16": "anything below 3e-8 rounds to zero, an epsilon too, and so does 1 - 0.9999",
    "bfloat16": "1 - 0.999 rounds to zero, as may any difference of close values",
}
_SPREADS = ("var", "std", "nanvar", "nanstd")
_NORMS = ("layer_norm", "batch_norm", "group_norm", "instance_norm", "rms_norm")
_ONE_SAMPLE = "use correction=0 (ddof=0), or drop batches of one sample"
_NO_SAMPLE = "skip the empty case, or use sum() / max(count, 1)"


def divisor_of(e: Evidence) -> int | None:
    return 0 if e.kernel == "pow" and e.may_be(1, *NEGATIVE) else DIVISOR.get(e.kernel)


def zero_divisor_of(e: Evidence) -> int | None:
    place = divisor_of(e)
    return place if place is not None and e.is_zero(place) else None


def lost_epsilon(e: Evidence) -> Cause | None:
    place = LOGGED.get(e.kernel, DIVISOR.get(e.kernel))
    if e.dtype != "float16" or place is None or not e.is_zero(place):
        return None
    if (epsilon := e.op.find_epsilon() if e.op.find_epsilon else e.lost_epsilon) is None:
        return None
    inside = e.op.site.inside  # JAX has no optimizer phase.
    in_optimizer = e.op.phase == "optimizer" or (inside is not None and "optax" in inside.file)
    wider = "keep float32 master weights" if in_optimizer else "do this in float32"
    # Outside NumPy, finite values are not followed, so it may have been added to something else.
    link = "so" if e.op.find_epsilon else "which is probably why"
    return Cause(
        Code.EPSILON_UNDERFLOW,
        f"an epsilon of {epsilon:g} was used, but it rounds to zero in float16, {link} "
        f"{e.zeros(place, 'divisors' if place and e.kernel in DIVISOR else 'inputs')}",
        f"{wider}, or raise the epsilon to {slopes.tiny(e.dtype)}"
        + ("" if e.op.find_epsilon or in_optimizer else ", and see that this op's input has one"),
    )


def rounded_divisor(e: Evidence) -> Cause | None:
    """One that is given in a wider type than the division has, as a Python number is."""
    place, fmt = divisor_of(e), FORMATS.get(e.dtype)
    if place is None or fmt is None or not 0 < abs(e.value(place)) <= range_of(fmt).underflow:
        return None
    return Cause(
        Code.EPSILON_UNDERFLOW,
        f"its divisor, {number(e.value(place))}, is so small that it rounds to zero in {e.dtype}",
        f"raise the divisor to {slopes.tiny(e.dtype)} or more"
        + (", or do this in float32" if fmt.size < 4 else ""),
    )


def infinite_slope(e: Evidence) -> Cause | None:
    if e.op.phase != "backward" or e.name not in SLOPES or not e.inputs_are_finite:
        return None
    (where, _, is_undefined, is_at_zero), hint = SLOPES[e.name], slopes.advice(e)
    text = f"the gradient of {e.name} is {'undefined' if is_undefined else 'infinite'} {where}"
    place = 0 if e.kernel == "pow" else DIVISOR.get(e.kernel)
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


def zero_factor(e: Evidence) -> Cause | None:
    if e.kernel not in ("prod", "cumprod") or e.op.phase != "backward" or not e.is_nan:
        return None
    if not e.is_zero(0):
        return None
    return Cause(
        Code.DIVISION_BY_ZERO,
        f"this gradient of {e.name} divides the product by each factor, and "
        f"{e.zeros(0, 'factors')}, which gives 0/0",
        f"keep the factors off 0, as in x.clip(min={slopes.tiny(e.dtype)}), or multiply them one "
        "by one, which needs no division",
    )


def division_by_zero(e: Evidence) -> Cause | None:
    if (place := zero_divisor_of(e)) is None:
        return None
    is_quotient = place and e.kernel not in ("remainder", "fmod")
    what = "0/0" if e.is_nan and is_quotient and e.is_zero(place - 1) else "division by zero"
    hint = DIVISOR_HINT
    if e.inputs[place].is_number and not e.is_nan:
        hint = "the divisor is a plain number: clamp it above 0, or give 0 a case of its own, as "
        hint += "a temperature of 0 means argmax"
    elif what == "0/0" and e.op.site.inside and not e.inputs[place].stats.shape:
        hint = "in a library's loss, this is usually a batch whose labels are all masked: drop "
        hint += f"such samples, or check how they were truncated. Elsewhere, {DIVISOR_HINT}"
    elif rounding := _ROUNDS_TO_ZERO.get(dtype := e.inputs[place].stats.dtype):
        hint += f". If it should not be 0, compute it in float32: in {dtype}, {rounding}"
    return Cause(
        Code.DIVISION_BY_ZERO, f"{what}: {e.zeros(place, 'divisors' if place else 'inputs')}", hint
    )


def normalisation(e: Evidence) -> Cause | None:
    if not e.is_nan or not e.inputs_are_finite or not e.tensors:
        return None
    first, epsilon = e.tensors[0], e.op.settings.get("eps")
    if e.kernel == "weight_norm" and len(e.tensors) == 2 and e.at_element(first) == 0:
        return Cause(
            Code.DIVISION_BY_ZERO,
            "0/0: weight_norm divides each direction by its length, and this one's is 0",
            "give the weight nonzero values; to start from zero, set only the magnitude g to 0",
        )
    if e.kernel not in _NORMS or e.largest() ** 2 * first.stats.numel > e.limit():
        return None
    variance = e.argument("running_var", 2) if e.kernel == "batch_norm" else None
    if variance and (variance.stats.min or 0) < 0 and not e.op.settings.get("training"):
        return Cause(
            Code.OUTSIDE_DOMAIN,
            f"it takes the root of its running variance, which is negative: as low as "
            f"{number(variance.stats.min)}",
            "find what wrote the running variance, as by loading, merging or perturbing weights",
        )
    if epsilon is None or epsilon > 0:
        return None
    hint = "set eps above 0, such as 1e-5"
    if epsilon < 0:
        text = f"it takes the root of the variance plus eps, and eps is negative: {epsilon:g}"
        return Cause(Code.OUTSIDE_DOMAIN, text, hint)
    return Cause(Code.DIVISION_BY_ZERO, "0/0: eps is 0, and so is a variance", hint)


def too_few_values(e: Evidence) -> Cause | None:
    if not e.inputs_are_finite or not e.tensors:
        return None
    if e.kernel == "div" and e.op.phase != "backward" and e.is_zero(1):
        return next(filter(None, map(short_of_values, sorted(e.callers, reverse=True))), None)
    stats = e.tensors[0].stats
    if e.is_nan and not stats.numel:
        text = f"its input is empty (shape {list(stats.shape)}), and the mean of nothing is 0/0"
        return Cause(Code.TOO_FEW_VALUES, text, _NO_SAMPLE)
    count, correction = stats.numel // e.output.stats.numel, e.op.settings.get("correction", 1)
    if e.kernel in _SPREADS and count <= correction:
        text = f"the unbiased {e.kernel} of a single value divides by n - 1 = 0"
        if correction != 1:
            text = f"{plural(count, 'value')} are too few for a correction of {correction:g}"
        return Cause(Code.TOO_FEW_VALUES, text, _ONE_SAMPLE)
    ignored = e.op.settings.get("ignore_index", math.nan)
    targets = e.tensors[1].stats if e.kernel == "nll_loss" and len(e.tensors) > 1 else None
    if e.is_nan and targets and targets.min == targets.max == ignored:
        return Cause(
            Code.TOO_FEW_VALUES,
            f"every target is the ignored index, {ignored}, so this is the mean of nothing: 0/0",
            "skip such batches, or use reduction='sum' and divide by max(count, 1)",
        )
    weights = e.argument("weight", 2) if targets else None
    if e.is_nan and weights and not weights.is_number and weights.stats.num_zero:
        return Cause(
            Code.TOO_FEW_VALUES,
            "the mean divides by the sum of the targets' class weights, and every target here has "
            "a weight of 0 or is ignored: 0/0",
            "skip such batches, or use reduction='sum' and divide by a sum that is kept above 0",
        )
    return None


def short_of_values(function: str) -> Cause | None:
    """For one that a framework builds from other ops, and whose count has come to 0."""
    if function in _SPREADS:
        text = f"{function} has no answer where n - ddof is not above 0, as for a single value"
        return Cause(Code.TOO_FEW_VALUES, text, _ONE_SAMPLE)
    if function in ("mean", "nanmean"):
        text = "there are no values to count, and the mean of nothing is 0/0"
        return Cause(Code.TOO_FEW_VALUES, text, _NO_SAMPLE)
    return None
