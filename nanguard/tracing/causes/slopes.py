"""Where each op's derivative is not finite, and how to stay away from there."""

from __future__ import annotations

import re
from typing import NamedTuple

from .evidence import Evidence


class Slope(NamedTuple):
    where: str
    hint: str
    """``{tiny}`` stands for an epsilon that the op's dtype can hold."""
    is_undefined: bool = False
    """The derivative is itself 0/0 there, whatever gradient arrives."""
    is_at_zero: bool = False


LOGS = ("log", "log2", "log10")
# Examples use clip, which every framework has; clamp_min is torch's alone.
SLOPES = {
    "sqrt": Slope(
        "at 0",
        "keep its input above 0, as in x.clip(min={tiny}) ** 0.5; for a norm or a distance, use "
        "sqrt(sum(x * x) + {tiny})",
        is_at_zero=True,
    ),
    "rsqrt": Slope("at 0", "add a small epsilon to its input", is_at_zero=True),
    **dict.fromkeys(
        LOGS, Slope("at 0", "clamp its input above 0 before the log, not after", is_at_zero=True)
    ),
    "log1p": Slope("at -1", "clamp its input above -1"),
    "xlogy": Slope(
        "at 0 in its second input",
        "clamp that input above 0. For kl_div, whose target it is, softmax may have underflowed: "
        "pass the target's log_softmax, with log_target=True",
        is_at_zero=True,
        is_undefined=True,
    ),
    "pow": Slope(
        "at 0 for an exponent below 1",
        "keep the base above 0, as in x.clip(min={tiny}) ** p",
        is_at_zero=True,
    ),
    "norm": Slope(
        "at the zero vector",
        "use sqrt(sum(x * x) + {tiny}), or the squared norm",
        is_undefined=True,
    ),
    "std": Slope("when all values are equal", "use sqrt(var(x) + {tiny})", is_undefined=True),
    "div": Slope(
        "where the divisor is 0", "make the divisor safe before dividing, not the result after"
    ),
    "reciprocal": Slope(
        "at 0", "make its input safe before dividing, not the result after", is_at_zero=True
    ),
    **dict.fromkeys(
        ("atan2", "hypot"),
        Slope("at the origin", "add a small epsilon to one argument", is_undefined=True),
    ),
    "acosh": Slope("at 1", "clamp its input to at least 1 + {margin}"),
    **dict.fromkeys(
        ("acos", "asin", "atanh"), Slope("at ±1", "clamp its input to ±(1 - {margin})")
    ),
}
# Anything smaller rounds away: tiny beside 0, and margin beside 1.
_TINY = {"float16": "1e-4"}
_MARGIN = {"float16": "1e-3", "bfloat16": "1e-2"}
_EPSILON = re.compile(r"(?:\w*_)?eps(?:ilon)?(?:\d|_\w+)?")


def tiny(dtype: str) -> str:
    return _TINY.get(dtype, "1e-12")


def margin(dtype: str) -> str:
    return _MARGIN.get(dtype, "1e-6")


def advice(e: Evidence) -> str:
    """A library's line cannot be edited, but an epsilon within the op's call can be set."""
    names = e.op.site.inside.names(in_call_of=e.name) if e.op.site.inside else ()
    if epsilon := next(filter(_EPSILON.fullmatch, names), None):
        return f"set {epsilon}, which guards this {e.name}, to {tiny(e.dtype)} or more"
    return SLOPES[e.name].hint.format(tiny=tiny(e.dtype), margin=margin(e.dtype))
