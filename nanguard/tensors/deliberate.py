"""Tells an Inf that was put there on purpose from one that is damage.

Checks, the tracer and the guard all ask here.
"""

from __future__ import annotations

import re

from ..devices.protocol import Tally
from .adapter import Role

_LEARNED_WORDS = {"weight", "weights", "kernel", "embedding", "embeddings", "w", "b"}
_LEARNED_WORDS |= {"grad", "grads", "gradient", "gradients", "avg", "moment", "momentum"}
_STATISTIC_WORDS = {"mean", "var", "variance"}
_RESULT_WORDS = _STATISTIC_WORDS | {"loss", "losses", "sum", "total", "scale", "scales", "output"}
_MINIMUM_WORDS = {"min", "amin", "minimum", "best"}
_MAXIMUM_WORDS = {"max", "amax", "maximum", "best"}
_MASK_WORDS = {"mask", "masks"}
_BIAS_WORDS = {"bias", "biases"}
_BOUND_WORDS = {"inf", "infinity", "bound", "bounds", "limit", "limits", "threshold"}
_LOWER_WORDS, _UPPER_WORDS = {"lo", "low", "lower"}, {"hi", "high", "upper"}
_CLAMP_WORDS = {"clip", "clamp", "min", "max", "value"}
_CLAMPED_WORDS = {"clip", "clamp", "input", "output"}
_FILL_WORDS = {"fill", "pad", "padding", "masked", "ignore", "sentinel", "floor", "zero"}
_FILL_WORDS |= {"neg", "negative", "minus", "inf", "ninf", "neginf"}
_SETTING_WORDS = _MINIMUM_WORDS | _MAXIMUM_WORDS | _BOUND_WORDS | _LOWER_WORDS | _UPPER_WORDS
_SETTING_WORDS |= _FILL_WORDS | _MASK_WORDS | {"clip", "clamp", "cap", "cutoff", "ceiling"}
_SETTING_WORDS |= {"timeout", "deadline", "patience", "budget", "tol", "tolerance"}


def is_fill(tally: Tally) -> bool:
    """Nothing but Inf, as in the value that a mask is filled with."""
    return not (tally.finite or tally.nan)


def rules_out(tally: Tally) -> bool:
    """-Inf beside finite values, as where logits or attention scores shut a choice out."""
    return 0 < tally.finite == tally.numel - tally.neg_inf


def is_additive_mask(tally: Tally) -> bool:
    """Nothing but 0 and -Inf."""
    return rules_out(tally) and tally.zero == tally.finite


def may_be_meant(tally: Tally) -> bool:
    """By its values alone, whatever it is called."""
    return is_fill(tally) or rules_out(tally)


def excuse(name: str, shape: tuple[int, ...], tally: Tally, role: Role) -> str | None:
    """Why the Inf in this tensor is taken to be deliberate, if it is."""
    if role is Role.PLAIN or tally.nan or not (tally.pos_inf or tally.neg_inf):
        return None
    if role in (Role.MASKED, Role.HOOKED):
        if rules_out(tally):
            return "masked values: its only Inf is -Inf"
        role = Role.ATTRIBUTE
    path = re.split(r"[./]", name)
    if role is Role.NUMBER:
        role = Role.ATTRIBUTE if _SETTING_WORDS.isdisjoint(_words(path[-1])) else Role.SETTING
    if role is Role.ATTRIBUTE:  # A list's items and a Flax variable's value go by its name.
        path = [part for part in path if not part.isdecimal() and part != "value"] or path
    words = _words(path[-1])
    if role is Role.STORED:
        if path[0] == "callbacks" and len(path) > 1 and tally.numel == 1:
            return "Inf in a trainer's bookkeeping"
        # A file does not say which tensors are parameters, but their names mostly do. A bias
        # with several axes is GPT-2's name for its attention mask.
        is_bias = len(shape) < 2 and _BIAS_WORDS.intersection(words)
        if "mask" not in words and (is_bias or _LEARNED_WORDS.intersection(words)):
            return None
    if role is Role.ATTRIBUTE and not _MASK_WORDS.intersection(words):
        # Freezing and weight norm leave weights in attributes, under their own names.
        first = set(words[:1])
        if first & _LEARNED_WORDS or (len(shape) < 2 and first & _BIAS_WORDS):
            return None
    if is_additive_mask(tally) and not _STATISTIC_WORDS.intersection(words):
        return "a mask: it holds only 0 and -Inf"
    if tally.pos_inf == tally.numel and _MINIMUM_WORDS.intersection(words):
        return "a running minimum that is still at its starting Inf"
    if tally.neg_inf == tally.numel and _MAXIMUM_WORDS.intersection(words):
        return "a running maximum that is still at its starting -Inf"
    # An observer's `max_val` or `running_max` that overflowed looks the same but for its name.
    side = "min" if tally.neg_inf else "max"
    if tally.numel == 1 and words[1:] == [side] and words[0] in _CLAMPED_WORDS:
        return "a bound that is left open"
    if role is Role.SETTING:
        return "a setting or a starting value"
    return _excuse_attribute(words, shape, tally) if role is Role.ATTRIBUTE else None


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def _excuse_attribute(name: list[str], shape: tuple[int, ...], tally: Tally) -> str | None:
    """Models keep more kinds of constant in attributes than they register as buffers."""
    words = set(name)
    # Only the last word says what a thing is: `low_rank` is no bound, and nor is `clip_features`.
    # A bare `low` may be a running minimum, which starts at the other end.
    bounds = _BOUND_WORDS | (_LOWER_WORDS if len(name) == 1 or not tally.pos_inf else set())
    bounds |= _UPPER_WORDS if len(name) == 1 or not tally.neg_inf else set()
    if bounds.intersection(name[-1:]) or (words & {"clip", "clamp"} and words <= _CLAMP_WORDS):
        return "a bound that is left open"
    if words & _RESULT_WORDS or (tally.pos_inf and tally.neg_inf):
        return None
    is_minimum, is_maximum = ((words - {"best"}) & x for x in (_MINIMUM_WORDS, _MAXIMUM_WORDS))
    if is_minimum or tally.pos_inf:
        is_start = is_minimum and tally.pos_inf
        return "a running minimum, part of which is at its starting Inf" if is_start else None
    if is_maximum:
        return "a running maximum, part of which is at its starting -Inf"
    if words & _MASK_WORDS or (len(shape) > 1 and words & {"alibi", *_BIAS_WORDS}):
        return "an additive mask: its only Inf is -Inf"
    is_filled = words & _FILL_WORDS and tally.neg_inf == tally.numel
    return "a mask's fill value: it holds only -Inf" if is_filled else None
