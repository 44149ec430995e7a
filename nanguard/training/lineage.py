"""Finds a step's state from call to call: what the last one returned, and this one is given."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..tensors import frameworks, nest
from . import arrays
from .values import Named, leaves

_MOMENT = re.compile(
    r"(^|[._])(opt|optim\w*|adam|[mv]|[mn]u|moment\w*|vel|velocit\w+|trace|squares)($|[._])"
)


class Lineage:
    """It keeps no array alive."""

    def __init__(self) -> None:
        self._last: dict[str, Callable[[], Any]] = {}
        self._holders: set[type] | None = None
        """The classes in the last result. Any other object may be a data set, and stays shut."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Lineage, ()

    def is_new(self) -> bool:
        return self._holders is None

    def given(self, arguments: Named) -> Named:
        """The arrays and numbers among them."""
        found: Named = {}
        for name, value in nest.plain_leaves(arguments):
            if arrays.is_usable(value):
                found[name] = value
            elif frameworks.adapter_for(type(value)) is None and self._may_hold_state(value):
                found |= {n: x for n, x in leaves({name: value}).items() if arrays.is_usable(x)}
        return found

    def places(self, given: Named) -> dict[str, str]:
        """For each result that has come back, the name of the argument that it is now."""
        names: dict[int, list[str]] = {}
        for name, value in given.items():
            names.setdefault(id(value), []).append(name)
        found = ((result, names.get(id(get()))) for result, get in self._last.items())
        return {result: _most_like(result, alike) for result, alike in found if alike}

    def note(self, result: Any, returned: Named) -> None:
        self._holders = {type(value) for _, value in nest.plain_leaves(result)}
        self._last = {name: _reference(value) for name, value in returned.items()}

    def _may_hold_state(self, value: Any) -> bool:
        if value is None or inspect.isroutine(value):  # Optax's closures are slow to search.
            return False
        if self._holders is not None:
            return type(value) in self._holders
        return isinstance(value, Mapping) or any(
            each.open_node(value) for each in frameworks.awake() if not isinstance(value, list)
        )


def _most_like(result: str, names: list[str]) -> str:
    """Equal small integers are one object, so a count may seem to have come back twice."""
    if len(names) == 1:
        return names[0]
    return max(names, key=lambda name: sum(map(str.__eq__, name[::-1], result[::-1])))


def _reference(value: Any) -> Callable[[], Any]:
    return (lambda: value) if isinstance(value, arrays.NUMBERS) else weakref.ref(value)


def weights_among(state: Named, first_sizes: Mapping[str, float]) -> list[str]:
    """Without an optimizer's moments, which follow the gradients and so grow with the data too.

    A moment is known by its name, or by starting at 0 beside a weight of its shape.
    """
    floats = {name: np.shape(value) for name, value in state.items() if arrays.is_float(value)}
    named = [name for name in floats if floats[name] and not _MOMENT.search(name)] or [*floats]
    weights = [name for name in named if first_sizes.get(name) != 0]
    taken = {floats[name] for name in weights}
    for name in named:
        if floats[name] not in taken:
            weights.append(name)
            taken.add(floats[name])
    return weights


def with_state(result: Any, old: Named, given: Named) -> Any:
    """Both go by the names of the results. An array that was updated in place is put back so."""
    found, rebuild = nest.flatten({"result": result})

    def chosen(name: str, new: Any) -> Any:
        if name not in old or arrays.is_key(new):  # Or the same chance would come again.
            return new
        if new is given.get(name) and isinstance(new, np.ndarray) and new.flags.writeable:
            new[...] = old[name]
            return new
        return old[name]

    return rebuild(chosen(leaf.name, leaf.value) for leaf in found)["result"]
