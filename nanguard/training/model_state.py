"""The model and the optimizers that a guard watches, and what in them counts as bad."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..base.errors import UnreadableError, warn
from ..checks import all_finite
from ..devices.protocol import Tally
from ..scaling import LossScaler
from ..tensors import deliberate, nest
from ..tensors.adapter import Role
from ..tensors.measure import measure
from . import adapter as kits
from .adapter import Kit
from .scalers import OwnScaler, Scaler

Named = dict[str, Any]

_RESULT_ROLES = {Role.PLAIN: Role.BUFFER}  # A result may be a mask, as a buffer may.
_VALUES = operator.methodcaller("values")


class Slot(NamedTuple):
    """A buffer, with its module and its name there."""

    module: Any
    key: str
    tensor: Any

    def identity(self) -> Hashable:
        """Moving a model to another device replaces its buffers."""
        return id(self.module), self.key


class Subject:
    def __init__(self, model: Any, optimizer: Any) -> None:
        models, given = _several(model), list(_several(optimizer).values())
        found = {_kit_of(each, "model") for each in models.values()}
        found |= {_kit_of(each, "optimizer") for each in given}
        if len(found) > 1:
            raise TypeError("the models and the optimizers must be of one framework")
        self.kit = kit = next(iter(found), None)
        self.model, self.is_compiled = None, False
        self.optimizers: list[Any] = []
        if kit is not None:
            bare = {name: kit.bare(each) for name, each in models.items()}
            self.model = bare[""] if list(bare) == [""] else kit.bundle(bare) if bare else None
            self.is_compiled = any(map(kit.is_compiled, models.values()))
            self.optimizers = list({id(o): o for o in map(kit.inner, given)}.values())
        self._given = list(models.values())
        self._modules: list[Any] = []
        self._children: list[Any] | None = None
        self._has_warned = False
        self._at_start: dict[Hashable, Tally] = {}
        """The figures of the tensors that were not finite when the guard was made."""
        buffers = [(s.identity(), s.tensor) for s in self.slots() if not self._is_statistic(s)]
        for key, tensor in [*((id(p), p) for p in self.all_parameters()), *buffers]:
            if (tally := bad_tally(tensor)) is not None:
                self._at_start[key] = tally
        self._allowed = dict(self._at_start)
        """How much that is not finite each of those may hold in this step."""
        for key in self._allowed.keys() - dict(buffers).keys():
            self._allowed[key] = self._allowed[key]._replace(nan=0)  # No weight is NaN on purpose.
        self._constants = {
            slot.identity()
            for slot in self.slots()
            if (tally := self._at_start.get(slot.identity()))
            and not deliberate.excuse(slot.key, (), tally, Role.BUFFER)
        }

    def constants(self) -> list[str]:
        """The buffers that were not finite at the start, other than those plainly meant to be."""
        return list(self._named([s for s in self.slots() if s.identity() in self._constants]))

    def begin_step(self) -> None:
        if self.kit and self.optimizers:
            for model in self._given:
                self.kit.require_support(model)
        # Once a buffer has been set, a step that spoils it is at fault. Between steps, the program
        # may unset it again.
        for slot in self.slots() if self._constants else ():
            if (key := slot.identity()) in self._constants:
                now, start = bad_tally(slot.tensor) or Tally(), self._at_start[key]
                self._allowed[key] = start._replace(
                    nan=min(now.nan, start.nan),
                    pos_inf=min(now.pos_inf, start.pos_inf),
                    neg_inf=min(now.neg_inf, start.neg_inf),
                )

    def adapt(self, scaler: Any) -> list[Scaler]:
        if scaler is None:
            return []
        if isinstance(scaler, LossScaler):
            return [OwnScaler(scaler)]
        if self.kit is None or not isinstance(scaler, self.kit.scaler):
            raise TypeError(
                "scaler must be a nanguard.LossScaler, or a GradScaler of the model's framework, "
                f"not {type(scaler).__name__}"
            )
        return [self.kit.scaler_adapter(scaler)]

    def modules(self) -> Iterable[tuple[str, Any]]:
        return () if self.kit is None or self.model is None else self.kit.modules(self.model)

    def slots(self) -> list[Slot]:
        """It is run at each step, so the model is walked again only if its modules have changed."""
        if (kit := self.kit) is None:
            return []
        if self._submodules(kit) != self._children:
            self._modules = [module for _, module in self.modules()]
            self._children = self._submodules(kit)
        holders = filter(kit.may_have_buffers, self._modules)
        return [Slot(module, *each) for module in holders for each in kit.buffers(module)]

    def _submodules(self, kit: Kit) -> list[Any]:
        families = map(kit.children_of, self._modules)
        return list(itertools.chain.from_iterable(map(_VALUES, families)))

    def _own_parameters(self, module: Any) -> Mapping[str, Any]:
        return self.kit.parameters_of(module) if self.kit else {}

    def _is_statistic(self, slot: Slot) -> bool:
        """BatchNorm's are never NaN or Inf on purpose."""
        if self.kit is None or slot.key not in self.kit.statistics:
            return False
        return dict(self.kit.buffers(slot.module)).keys() >= set(self.kit.statistics)

    def _named(self, slots: Sequence[Slot]) -> Named:
        paths = {id(module): path for path, module in self.modules()} if slots else {}
        return {nest.join(paths.get(id(s.module), ""), s.key): s.tensor for s in slots}

    def parameters(self, optimizers: Sequence[Any]) -> list[Any]:
        return [p for each in optimizers for p in self.kit.parameters(each)] if self.kit else []

    def all_parameters(self) -> list[Any]:
        own = [p for _, module in self.modules() for p in self._own_parameters(module).values()]
        unique = {id(p): p for p in (*own, *self.parameters(self.optimizers))}
        for slot in self.slots():
            unique.pop(id(slot.tensor), None)
        return [p for p in unique.values() if self.kit and self.kit.has_values(p)]

    def names(self) -> dict[int, str]:
        """Of the parameters, by ``id``."""
        names: dict[int, str] = {}
        for path, module in self.modules():
            for key, parameter in self._own_parameters(module).items():
                names.setdefault(id(parameter), nest.join(path, key))
        for number, parameter in enumerate(self.parameters(self.optimizers)):
            names.setdefault(id(parameter), f"parameter {number}")
        return names

    def gradients(self, optimizers: Sequence[Any]) -> Named:
        names = self.names()
        found = ((names[id(p)], p.grad) for p in self.parameters(optimizers))
        return {f"{name}.grad": gradient for name, gradient in found if gradient is not None}

    def are_finite(self, tensors: list[Any]) -> bool:
        try:
            return all_finite(tensors)
        except UnreadableError:
            return not [each for each in tensors if not self._is_finite(each)]

    def bad_buffers(self, slots: Sequence[Slot]) -> Named:
        known = self._at_start
        if self.are_finite([s.tensor for s in slots if s.identity() not in known]):
            slots = [slot for slot in slots if slot.identity() in known]
        bad = [s for s in slots if self._is_worse(s.identity(), s.tensor, s.key, Role.BUFFER)]
        return self._named(bad)

    def bad_parameters(self, parameters: Sequence[Any]) -> list[Any]:
        known = self._at_start
        if self.are_finite([p for p in parameters if id(p) not in known]):
            parameters = [p for p in parameters if id(p) in known]
        return [p for p in parameters if self._is_worse(id(p), p, "", Role.PLAIN)]

    def is_sound(self, parameters: list[Any], state: list[Any]) -> bool:
        if self.are_finite(parameters + state):  # The usual case, in one call.
            return True
        return not self.bad_parameters(parameters) and self.are_finite(state)

    def had_nan(self, parameter: Any) -> bool:
        """When the guard was made."""
        return bool(self._at_start.get(id(parameter), Tally()).nan)

    def bad_results(self, result: Any, expected: Container[str] = ()) -> Named:
        """Among a function's results. A deliberate Inf, such as a mask, is not bad.

        The ``expected`` ones are looked at apart, so that one call still settles all the others.
        """
        leaves = list(nest.walk({"result": result}, enter_iterators=False))
        if not leaves:
            self._warn("the function returned no tensors, so there is nothing to check")
        if self.are_finite([leaf.value for leaf in leaves if leaf.name not in expected]):
            leaves = [leaf for leaf in leaves if leaf.name in expected]
        return {
            leaf.name: leaf.value
            for leaf in leaves
            if self._is_worse(None, leaf.value, leaf.name, _RESULT_ROLES.get(leaf.role, leaf.role))
        }

    def with_nan(self, x: Any, name: str) -> Named:
        leaves = [leaf for leaf in nest.walk({name: x}, enter_iterators=False) if leaf.adapter]
        return {leaf.name: leaf.value for leaf in leaves if (bad_tally(leaf.value) or Tally()).nan}

    def _is_worse(self, key: Hashable, tensor: Any, name: str, role: Role) -> bool:
        if (tally := bad_tally(tensor)) is None:
            return False
        most = self._allowed.get(key, Tally())
        if (
            tally.nan <= most.nan
            and tally.pos_inf <= most.pos_inf
            and tally.neg_inf <= most.neg_inf
        ):
            return False
        # Only the number of axes matters, and a nested tensor has no shape.
        return deliberate.excuse(name, (1,) * getattr(tensor, "ndim", 0), tally, role) is None

    def _is_finite(self, tensor: Any) -> bool:
        try:
            return tensor is None or all_finite(tensor)
        except UnreadableError as error:
            self._warn(f"one of the step's values is not being checked: {error.reason}")
            return True

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(message)


def bad_tally(tensor: Any) -> Tally | None:
    try:
        if all_finite(tensor):
            return None
        # A quantized weight is several tensors, and it is its scales that go bad.
        tallies = (each.tally for each in measure([leaf.view() for leaf in nest.walk(tensor)]))
        return next((tally for tally in tallies if tally.finite < tally.numel), None)
    except UnreadableError:
        return None


def _several(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if kits.of_class(type(value)) is None and isinstance(value, (list, tuple, Mapping)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): item for key, item in items}
    return {"": value}


def _kit_of(value: Any, role: str) -> Kit:
    kit = kits.of_class(type(value))
    if kit is None or not isinstance(value, getattr(kit, role)):
        raise TypeError(
            f"{role} must be a torch or Paddle {role}, or several in a list or dict, not "
            f"{type(value).__name__}; for a JAX or NumPy step, leave it out"
        )
    return kit
