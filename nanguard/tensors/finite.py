"""``all_finite``. It needs no report, so its first call does not wait for those modules to load."""

from __future__ import annotations

import math
import sys
from typing import Any

from ..base import ranks
from ..base.compiler import breaks_graph, never_compiled
from ..devices.protocol import Verdict
from ..devices.verdicts import any_of
from . import fast_path, frameworks, nest
from .measure import find_nonfinite


@breaks_graph
def all_finite(x: Any, *, group: Any = None) -> bool:
    """Return whether ``x`` holds no NaN and no Inf.

    Inside ``jax.jit`` the result is a traced boolean.

    Args:
        x: A tensor, a number, a model, an optimizer, or any list, dict or iterator that holds them.
        group: A torch.distributed process group. Every rank in it must call this, and all get the
            same answer. By default only this process is checked.
    """
    if group is not None:
        return _on_all_ranks(x, group)
    verdict = fast_path.all_finite(x)
    if verdict is None or (type(x) is dict and may_mislead(x, verdict)):
        return _all_finite(x)  # type: ignore[no-any-return]
    return verdict


def may_mislead(state: dict[Any, Any], verdict: bool) -> bool:
    """In bitsandbytes' state dicts, codes pass for floats, and an offset for integers."""
    if verdict and "bitsandbytes" not in sys.modules:  # Spares others a look at every key.
        return False
    inner = (each for each in state.values() if type(each) is dict)
    return nest.decoded(state) is not state or any(may_mislead(each, verdict) for each in inner)


def _on_all_ranks(x: Any, group: Any) -> bool:
    finite, (x, near) = False, nest.sampled(x)
    try:
        finite = all_finite(x)
    finally:  # A rank that cannot look still votes, or the others would wait for ever.
        finite = not ranks.on_any_rank(not finite, group, near)
    return finite


@never_compiled
def _all_finite(x: Any) -> Any:
    if type(x) is float:
        return math.isfinite(x)
    started, others = fast_path.find_on_devices(x)
    if started and all(map(_is_concrete, others)):
        return not any_of([*started, bool(others) and _find_in_leaves(list(nest.walk(others)))])
    finite, tracing = True, None
    waiting: list[nest.Leaf] = []
    traced = []
    # The walk goes on after a bad value, so that an unreadable object is an error either way.
    for leaf in nest.walk(x):
        if type(leaf.value) in (float, int, bool):
            finite = finite and (type(leaf.value) is not float or math.isfinite(leaf.value))
        elif (tracer := leaf.require_adapter().tracing(leaf.value)) is not None:
            tracing = tracer
            traced.append(leaf.value)
        else:
            waiting.append(leaf)
            if leaf.fleeting:
                finite, waiting = _leaves_are_finite(waiting, finite), []
    finite = _leaves_are_finite(waiting, finite)
    return finite if tracing is None else tracing.all_finite(traced, finite)


def _is_concrete(x: Any) -> bool:
    adapter = frameworks.adapter_for(type(x))
    return adapter is not None and frameworks.is_tensor(x) and adapter.tracing(x) is None


def _leaves_are_finite(leaves: list[nest.Leaf], so_far: bool) -> bool:
    if not so_far:
        for leaf in leaves:
            leaf.view()
    return so_far and not _find_in_leaves(leaves)


def start_check(tensors: list[Any]) -> Verdict:
    """Whether any is not finite. For tensors on a device, only reading the answer waits."""
    if (finite := fast_path.all_finite(tensors)) is not None:
        return not finite
    started, others = fast_path.find_on_devices(tensors)
    return any_of([*started, bool(others) and _find_in_leaves(list(nest.walk(others)))])


def _find_in_leaves(leaves: list[nest.Leaf]) -> Verdict:
    values = [leaf.value for leaf in leaves]
    if (finite := fast_path.all_finite(values)) is not None:
        return not finite
    started, others = fast_path.find_on_devices(values)
    if started:
        left = set(map(id, others))
        leaves = [leaf for leaf in leaves if id(leaf.value) in left]
    return any_of([*started, find_nonfinite([leaf.view() for leaf in leaves])])
