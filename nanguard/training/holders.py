"""The objects whose variables a step may assign to, and which those variables are."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from ..base import stack
from ..base.failures import optional
from ..tensors import nest
from . import reachable
from .recording import Recording
from .values import Named
from .variables import Kind, Variable, VariableAdapter


class Holders:
    def __init__(
        self, adapter: VariableAdapter, models: Mapping[str, Any], optimizers: Mapping[str, Any]
    ) -> None:
        """One that is not among several has an empty name."""
        for role, given, fits in (
            ("model", models, adapter.is_model),
            ("optimizer", optimizers, adapter.is_optimizer),
        ):
            for each in (each for each in given.values() if not fits(each)):
                raise TypeError(
                    f"the models and the optimizers must be of one framework, and a "
                    f"{type(each).__name__} is no {role} of it"
                )
        if not models:
            raise TypeError("with a Flax or Keras optimizer, give the model too")
        self._adapter, self._models = adapter, models
        self._given = {**models, **{nest.join("optimizer", n): x for n, x in optimizers.items()}}
        self._reached: dict[Hashable, tuple[Any, Named]] = {}
        """For each step: the function that was last searched, and what it leads to."""
        self._known: tuple[list[object], list[Variable]] = [], []
        """The outlines of those that were given, and their variables then."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_reached": {}, "_known": ([], [])}

    def others(self, recording: Recording | None) -> Named:
        """Those that the guard was not given: the step's arguments, and what it closes over."""
        if recording is None:
            return {}
        function, reached = recording.function, {}
        code = identity(function)
        if stack.owner_of(getattr(code, "co_filename", "")) is not stack.Owner.FRAMEWORK:
            if code not in self._reached or self._reached[code][0] != function:
                self._reached[code] = function, {}
                with optional("what the step closes over is not protected"):
                    self._reached[code] = function, self._search(function)
            reached = self._reached[code][1]
        return reached | self._unknown(nest.plain_leaves(recording.originals()))

    def variables(self, others: Named) -> list[Variable]:
        """A weight of a model that the guard was not given is protected as any state is."""
        own = self._of_given()
        known = {id(each.handle) for each in own} if others else ()
        more = (each for each in self._of(others) if id(each.handle) not in known)
        return own + [x._replace(kind=Kind.STATISTIC) if x.kind is Kind.WEIGHT else x for x in more]

    def of_models(self, *kinds: Kind) -> dict[str, Variable]:
        return {x.name: x for x in self._of(self._models) if x.kind in kinds}

    def modules(self) -> Iterable[tuple[str, Any]]:
        for name, model in self._models.items():
            yield from ((nest.join(name, path), x) for path, x in self._adapter.modules(model))

    def _search(self, function: Any) -> Named:
        adapter = self._adapter
        objects = reachable.objects([function], is_leaf=adapter.holds_variables)
        known = {id(each.handle) for each in self.variables({})}
        found = {
            name: each  # nnx.cached_partial holds clones, which share their variables.
            for name, each in self._unknown((type(x).__name__, x) for x in objects).items()
            if any(id(own.handle) not in known for own in adapter.variables(each))
        }
        # With no optimizer a model is likely a frozen one, and too large to copy for nothing.
        has_optimizer = any(map(adapter.is_optimizer, found.values()))
        return {name: x for name, x in found.items() if has_optimizer or not adapter.is_model(x)}

    def _unknown(self, named: Iterable[tuple[str, Any]]) -> Named:
        known = set(map(id, self._given.values()))
        found: Named = {}
        for name, each in named:
            if id(each) not in known and self._adapter.holds_variables(each):
                found[f"{name} {len(found)}" if name in found else name] = each
        return found

    def _of_given(self) -> list[Variable]:
        outlines = list(map(self._adapter.outline, self._given.values()))
        earlier, own = self._known
        with contextlib.suppress(ValueError):  # A pytree's metadata may be an array.
            if None not in outlines and outlines == earlier:
                return own
        self._known = outlines, (own := self._of(self._given))
        return own

    def _of(self, holders: Mapping[str, Any]) -> list[Variable]:
        """A shared variable is there under its first name."""
        found: dict[int, Variable] = {}
        for name, holder in holders.items():
            for each in self._adapter.variables(holder):
                if id(each.handle) not in found:
                    found[id(each.handle)] = each._replace(name=nest.join(name, each.name))
        return list(found.values())


def identity(function: Any) -> Hashable:
    """The same for each wrapper of a step, and for each closure that is made of it."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(inspect.unwrap(function), "__code__", type(function).__name__)
