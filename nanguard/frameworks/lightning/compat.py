"""The names that nanguard uses, and that Lightning and torchmetrics do not promise to keep."""

from __future__ import annotations

from typing import Any

from ...base.private import PrivateNames, always

NAMES = PrivateNames("lightning", "pytorch_lightning")
METRICS = PrivateNames("torchmetrics")
_REPLAYING = "a guard cannot replay a step without moving the trainer's counters"

optimizers_of = NAMES.attribute("Strategy._lightning_optimizers", lost=_REPLAYING)
_COUNTERS = {
    name: NAMES.attribute(f"LightningOptimizer.{name}", lost=_REPLAYING)
    for name in ("_on_before_step", "_on_after_step")
}
_update_count = METRICS.attribute("Metric._update_count", lost=_REPLAYING)
defaults_of = METRICS.attribute(
    "Metric._defaults",
    lost="a metric's starting Inf may be taken for damage",
    otherwise=always({}),
)
NOT_STATE = frozenset(("_defaults", "_cache", "_computed", "_forward_cache"))
"""A metric's starting values, and its results, which are NaN by design for a class never seen."""


def step_counters(optimizer: Any) -> list[str]:
    """The names of the methods by which it counts the trainer's global step."""
    return [name for name, get in _COUNTERS.items() if get(optimizer) is not None]


def state_names(metric: Any) -> list[str]:
    """Of the attributes that an update changes."""
    _update_count(metric)
    return [*metric.metric_state, "_update_count"]
