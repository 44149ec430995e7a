"""Where each function is defined and where it is infinite, and the inputs that are beyond that."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...devices.formats import FORMATS, range_of
from ...report.render.summary import number
from . import slopes
from .cause import Cause, Code
from .evidence import NEGATIVE, Evidence
from .slopes import LOGS

_INF = math.inf


class Domain(NamedTuple):
    low: float
    high: float = _INF
    place: int = 0
    """Of the input that it bounds."""
    is_open: bool = False
    """The function may have no value at ``low`` itself."""
    hint: str = ""

    def __str__(self) -> str:
        if self.high < _INF:
            return f"from {self.low:g} to {self.high:g}"
        return f"{'above' if self.is_open else 'at least'} {self.low:g}"


_BESSELS = ("bessel_y", "modified_bessel_k", "scaled_modified_bessel_k")
_SHAPE = Domain(0, is_open=True)
_OF_KL_DIV = "if the target of kl_div holds log-probabilities, pass log_target=True"
DOMAINS: dict[str, tuple[Domain, ...]] = {
    **dict.fromkeys((*LOGS, "sqrt", "rsqrt", "entr"), (Domain(0),)),
    **dict.fromkeys((name + order for name in _BESSELS for order in "01"), (Domain(0),)),
    **dict.fromkeys(("acos", "asin", "atanh", "erfinv"), (Domain(-1, 1),)),
    **dict.fromkeys(("logit", "ndtri"), (Domain(0, 1),)),
    **dict.fromkeys(("igamma", "igammac", "igamma_grad_a"), (_SHAPE, Domain(0, place=1))),
    "betainc": (_SHAPE, _SHAPE._replace(place=1), Domain(0, 1, place=2)),
    "log1p": (Domain(-1),),
    "acosh": (Domain(1),),
    "logit_backward": (Domain(0, 1, place=1),),
    "xlogy": (Domain(0, place=1, hint=_OF_KL_DIV),),
    "xlog1py": (Domain(-1, place=1),),
    "zeta": (Domain(1), _SHAPE._replace(place=1)),
}
POLES = {"lgamma", "mvlgamma", "gamma", "digamma", "polygamma", "zeta"}
"""They are infinite where their last input is 0 or a negative integer."""
LOGGED = {**dict.fromkeys(LOGS, 0), "xlogy": 1}
"""The place of the input that each takes the log of."""

_REFUSING = {
    *("logpdf", "pdf", "logpmf", "pmf", "logcdf", "cdf", "logsf", "sf", "ppf", "isf", "entropy"),
    *(
        "beta",
        "loggamma",
        "gammasgn",
        "rel_entr",
        "kl_div",
        "spence",
        "expn",
        "exp1",
        "hyp1f1",
        "hyp2f1",
    ),
    *DOMAINS,
    *POLES,
}
"""Where a framework builds these from other ops, it writes NaN for what they are not defined at."""
_ORDINALS = "first", "second", "third"
_ROUNDING, _ULPS = 1e-2, 8
_ROOTS = "sqrt", "rsqrt"
_BY_ROUNDING = ", by so little that rounding is the likely reason"
_CLAMP = "clamp the input to just inside the domain, since at its edge the gradient is infinite"
_RESCALE = "shift or rescale the input, or take it from before it was scaled or normalised"


def log_of_zero(e: Evidence) -> Cause | None:
    place = LOGGED.get(e.kernel)
    if place is None or e.is_nan or not e.is_zero(place):
        return None
    return Cause(
        Code.LOG_OF_ZERO,
        f"the log of zero is -Inf, and {e.zeros(place)}",
        "clamp the input above 0; or, if it is a probability or a product, stay in log space with "
        "log_softmax, logsigmoid, logsumexp, a log-CDF or slogdet",
    )


def pole(e: Evidence) -> Cause | None:
    if e.kernel not in POLES or not e.inputs or (e.is_nan and e.kernel in DOMAINS):
        return None
    place = len(e.inputs) - 1
    # mvlgamma is a sum of lgamma(x - n / 2), for each n below p.
    shifts = [n / 2 for n in range(e.op.settings.get("p", 1))]
    x = e.value(place)
    if any(x <= shift and (x - shift).is_integer() for shift in shifts):
        text = f"{e.kernel} has a pole at {number(x + 0)}, and {_input(e, place)} is there"
    elif e.is_zero(place):
        text = f"{e.kernel} has a pole at 0, and {e.zeros(place)}"
    else:
        return None
    hint = f"keep that input above {shifts[-1]:g}"
    if not shifts[-1]:
        hint += f", as softplus(x) + {slopes.tiny(e.dtype)} does; for a factorial, pass count + 1"
    return Cause(Code.EDGE_OF_DOMAIN, text, hint)


def negative_base(e: Evidence) -> Cause | None:
    if e.kernel != "pow" or not e.is_nan or not e.may_be(0, *NEGATIVE):
        return None
    text = "a negative base is outside the domain of a fractional power"
    hint = f"keep the base above 0, as in x.clip(min={slopes.tiny(e.dtype)}) ** p"
    return _wraparound(e, text, hint) or Cause(
        Code.OUTSIDE_DOMAIN, text, f"{hint}; at 0 the gradient can be infinite"
    )


def beyond_domain(e: Evidence) -> Cause | None:
    domains = [each for each in DOMAINS.get(e.kernel, ()) if each.place < len(e.inputs)]
    found = (test(e, domain) for test in (_outside, _at_edge) for domain in domains)
    return next(filter(None, found), None)


def refusal(function: str) -> Cause | None:
    """For a NaN that one of a framework's own functions wrote as its result."""
    if function not in _REFUSING:
        return None
    domains = DOMAINS.get(function, ())
    bounds = f" ({domains[0]})" if len(domains) == 1 else ""
    return Cause(
        Code.OUTSIDE_DOMAIN,
        f"{function} writes this NaN as its result for an argument outside its domain{bounds}",
        f"check the arguments of {function} against the ranges in its documentation",
    )


def _at_edge(e: Evidence, domain: Domain) -> Cause | None:
    edge = next((x for x in (domain.low, domain.high) if e.may_be(domain.place, x, x)), None)
    if e.is_nan or edge is None:
        return None
    where = f"{edge:g}, the edge of its domain"
    step = slopes.margin(e.dtype) if edge else slopes.tiny(e.dtype)
    return Cause(
        Code.EDGE_OF_DOMAIN,
        f"{e.kernel} is infinite at {where}, and {_input(e, domain.place)} is there",
        f"clamp the input to at least {step} inside that",
    )


def _outside(e: Evidence, domain: Domain) -> Cause | None:
    low, high, place = domain[:3]
    value, stats = e.value(place), e.inputs[place].stats
    if math.isnan(value) and not e.is_nan:  # Then the Inf is more likely from an edge.
        return None
    below = e.may_be(place, -_INF, low if domain.is_open else math.nextafter(low, -_INF))
    if not below and not (high < _INF and e.may_be(place, math.nextafter(high, _INF), _INF)):
        return None
    known = [x for x in (value, stats.min, stats.max) if x is not None and not math.isnan(x)]
    worst, edge = (min(known), low) if below else (max(known), high)
    gap, scale = abs(worst - edge), max(1.0, e.inputs[place].largest())
    fmt = FORMATS.get(stats.dtype) if "float" in stats.dtype else None
    is_close = fmt is not None and 0 < gap <= _ULPS * range_of(fmt).epsilon

    def figure(x: float) -> str:
        return f"{x + 0:.{9 if abs(x - edge) < _ROUNDING else 4}g}"

    extreme = f"as {'low' if below else 'high'} as {figure(worst)}"
    is_only = place == 0 and len(DOMAINS[e.kernel]) == 1
    which = "a negative input" if worst < 0 == edge and is_only else _input(e, place)
    text = f"{which}, {extreme if math.isnan(value) else figure(value)}, is outside the domain of "
    text += f"{e.kernel} ({domain})"
    if not math.isnan(value) and figure(value) != figure(worst):
        text += f", and others are {extreme}"
    if is_close or not gap:
        hint = _CLAMP
    elif domain.hint:
        hint = domain.hint
    elif e.kernel in _ROOTS or gap < _ROUNDING * scale:  # Its terms may have been far larger.
        hint = (
            f"if it is a difference of close values, it is rounding: {_CLAMP}. If not, {_RESCALE}"
        )
    else:
        hint = f"this far out, a clamp would only hide the fault; {_RESCALE}"
    if gap >= 1 and below and high == _INF and e.kernel in (*LOGS, *_ROOTS) and not e.wraparound:
        hint += ". If it is a square or a sum of integers, they may have overflowed"
    if worst < 0 and below and high == _INF and (wrapped := _wraparound(e, text, hint)):
        return wrapped
    return Cause(Code.OUTSIDE_DOMAIN, text + _BY_ROUNDING * is_close, hint)


def _input(e: Evidence, place: int) -> str:
    return f"its {_ORDINALS[place]} input" if len(e.inputs) > 1 else "an input"


def _wraparound(e: Evidence, text: str, otherwise: str) -> Cause | None:
    hint = "cast the integers to float before that arithmetic, as in x.astype(float) or x.float()"
    if found := e.op.find_wraparound and e.op.find_wraparound():
        return Cause(Code.INTEGER_OVERFLOW, f"{text}: {found}", hint)
    if e.wraparound:  # Finite values are not followed, so it need not have led here.
        hint += f". If they do not lead here: {otherwise}"
        return Cause(Code.INTEGER_OVERFLOW, f"{text}, probably because {e.wraparound}", hint)
    return None
