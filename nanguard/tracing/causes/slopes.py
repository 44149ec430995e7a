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


LOGS = ("log", "log2", "log10")
# Examples use clip, which every framework has; clamp_min is torch's alone.
SLOPES = {
    "sqrt": Slope("at 0", "keep its input above 0, as in x.clip(min={tiny}) ** 0.5"),
    "rsqrt": Slope("at 0", "add a small epsilon to its input"),
    **dict.fromkeys(LOGS, Slope("at 0", "clamp its input above 0 before the log, not after")),
    "log1p": Slope("at -1", "clamp its input above -1"),
    "xlogy": Slope(
        "at 0 in its second input",
        "clamp that input above 0. For kl_div, whose target it is, softmax may have underflowed: "
        "pass the target's log_softmax, with log_target=True",
        is_undefined=True,
    ),
    "pow": Slope(
        "at 0 for an exponent below 1", "keep the base above 0, as in x.clip(min={tiny}) ** p"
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
    "reciprocal": Slope("at 0", "make its input safe before dividing, not the result after"),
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
_EPSILON = re.compile(r"\b(?:\w*_)?eps(?:ilon)?(?:\d|_\w+)?\b")


def tiny(dtype: str) -> str:
    return _TINY.get(dtype, "1e-12")


def advice(e: Evidence) -> str:
    """A library's line cannot be edited, but an epsilon within the op's call can be set."""
    site = e.op.site
    line = site.inside.code() if site.inside else ""
    call = re.search(rf"\b{re.escape(e.name)}\(([^()]*)\)", line)
    if call and (epsilon := _EPSILON.search(call[1])):
        return f"set {epsilon[0]}, which guards this {e.name}, to {tiny(e.dtype)} or more"
    return SLOPES[e.name].hint.format(tiny=tiny(e.dtype), margin=_MARGIN.get(e.dtype, "1e-6"))
