"""The parts of Optax's states that are infinite by design."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .adapter import Member, Role

_STARTS_AT_INF = ("best_value", "decrease_error", "curvature_error")


def is_state(obj: Any) -> bool:
    """Flax NNX turns Optax's named tuples into mappings with the same keys."""
    module = type(obj).__module__
    if isinstance(obj, tuple):
        return module.startswith("optax.")
    return isinstance(obj, Mapping) and module.startswith("flax.nnx.")


def marked(children: Iterable[tuple[Any, ...]]) -> list[Member]:
    fields = {child[0]: child[1] for child in children}
    settings = (*_STARTS_AT_INF, "value") if _is_unused(fields.get("info")) else _STARTS_AT_INF
    return [Member(key, x, Role.SETTING if key in settings else None) for key, x in fields.items()]


def _is_unused(info: Any) -> bool:
    """Once a line search has run, its ``value`` is the loss."""
    if not is_state(info):
        return False
    fields = info if isinstance(info, Mapping) else info._asdict()
    with contextlib.suppress(KeyError, TypeError, RuntimeError):  # It is traced, or deleted.
        steps = fields["num_linesearch_steps"]
        return not np.any(np.asarray(sys.modules["jax"].tree.leaves(steps)))
    return False
