"""Tells an Inf that was put there on purpose from one that is damage."""

from __future__ import annotations

import re

from .frameworks.base import Role
from .protocol import Tally

_LEARNED_WORDS = {"weight", "weights", "kernel", "embedding", "embeddings", "w", "b"}
_LEARNED_WORDS |= {"grad", "grads", "gradient", "gradients", "avg", "moment", "momentum"}
_STATISTIC_WORDS = {"mean", "var", "variance"}
_MINIMUM_WORDS = {"min", "amin", "minimum", "best"}
_MAXIMUM_WORDS = {"max", "amax", "maximum", "best"}


def excuse(name: str, shape: tuple[int, ...], tally: Tally, role: Role) -> str | None:
    """Why the Inf in this tensor is taken to be deliberate, if it is."""
    if role is Role.PLAIN or tally.nan or not (tally.pos_inf or tally.neg_inf):
        return None
    path = re.split(r"[./]", name)
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", path[-1]).lower())
    if role is Role.STORED:
        if path[0] == "callbacks" and len(path) > 1 and tally.numel == 1:
            return "Inf in a trainer's bookkeeping"
        # A file does not say which tensors are parameters, but their names mostly do. A bias
        # with several axes is GPT-2's name for its attention mask.
        is_bias = len(shape) < 2 and {"bias", "biases"}.intersection(words)
        if "mask" not in words and (is_bias or _LEARNED_WORDS.intersection(words)):
            return None
    only_mask_values = tally.zero and tally.zero + tally.neg_inf == tally.numel
    if only_mask_values and not _STATISTIC_WORDS.intersection(words):
        return "a mask: it holds only 0 and -Inf"
    if tally.pos_inf == tally.numel and _MINIMUM_WORDS.intersection(words):
        return "a running minimum that is still at its starting Inf"
    if tally.neg_inf == tally.numel and _MAXIMUM_WORDS.intersection(words):
        return "a running maximum that is still at its starting -Inf"
    return None
