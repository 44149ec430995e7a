"""The state of a step that changes models and optimizers in place, and what in it is bad."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..base.patching import Undo
from ..tensors import deliberate, nest
from ..tensors.adapter import Role
from . import adapter as adapters
from .adapter import TrainingAdapter
from .recording import Recording
from .state import Damage, TrainState, is_unexcused
from .values import Named, bad_tally

_NONE = 0, 0, 0


class Slot(NamedTuple):
    """A buffer, with its module and its name there."""

    module: Any
    key: str
    tensor: Any

    def identity(self) -> Hashable:
        """Moving a model to another device replaces its buffers."""
        return id(self.module), self.key


class Snapshot(NamedTuple):
    buffers: list[tuple[Slot, Any]]
    """Each with a copy of its values."""
    optimizers: dict[int, Callable[[], None]]
    """Copying weights is costly, so each is there only if ``include`` was called for it."""


class ModelState(TrainState[Snapshot]):
    adapter: TrainingAdapter

    def __init__(self, model: Any, optimizer: Any) -> None:
        """Each may be several, in a list or a dict."""
        models, given = several(model), list(several(optimizer).values())
        found = {_adapter_of(each, "model") for each in models.values()}
        found |= {_adapter_of(each, "optimizer") for each in given}
        if len(found) > 1:
            raise TypeError("the models and the optimizers must be of one framework")
        self.adapter = adapter = found.pop()
        bare = {name: adapter.bare(each) for name, each in models.items()}
        self.model = bare[""] if list(bare) == [""] else adapter.bundle(bare) if bare else None
        self.optimizers = list({id(o): o for o in map(adapter.inner, given)}.values())
        self.is_compiled = any(map(adapter.is_compiled, models.values()))
        self._given = list(models.values())
        self._modules: list[Any] = []
        self._children: list[Any] | None = None

        slots = [slot for slot in self._slots() if not self._is_statistic(slot)]
        buffers = [(slot, tally) for slot in slots if (tally := bad_tally(slot.tensor))]
        weights = {id(p): _counts(p) for p in self.all_parameters()}
        self._had_nan = {key for key, (nan, *_) in weights.items() if nan}
        self._allowed: dict[Hashable, Sequence[int]] = {
            **{key: (0, *counts[1:]) for key, counts in weights.items() if any(counts)},
            **{slot.identity(): _counts(slot.tensor) for slot, _ in buffers},
        }
        """How many NaN, Inf and -Inf those may hold that had any at first. No weight may be NaN."""
        self._constants = {
            slot.identity(): _counts(slot.tensor)
            for slot, tally in buffers
            if not deliberate.excuse(slot.key, (), tally, Role.BUFFER)
        }

    def snapshot(self, recording: Recording | None = None) -> Snapshot:
        for model in self._given if self.optimizers else ():
            self.adapter.require_support(model)
        slots = self._slots()
        # Once a buffer has been set, a step that spoils it is at fault. Between steps, the program
        # may unset it again.
        for slot in slots if self._constants else ():
            if at_first := self._constants.get(slot.identity()):
                self._allowed[slot.identity()] = tuple(map(min, at_first, _counts(slot.tensor)))
        return Snapshot([(slot, self.adapter.copy(slot.tensor)) for slot in slots], {})

    def include(self, snapshot: Snapshot, optimizer: Any) -> None:
        """Adds its weights and its state, as they are now."""
        snapshot.optimizers[id(optimizer)] = self.adapter.save(optimizer)

    def restore(self, snapshot: Snapshot, result: Any = None) -> tuple[Any, bool]:
        self._write(snapshot.buffers)
        for restore in snapshot.optimizers.values():
            restore()
        return result, bool(self.optimizers)

    def damage(self, snapshot: Snapshot) -> Damage:
        """Bad weights that the snapshot has good copies of are put back, as after SAM's ascent."""
        if (bad := self.bad_parameters(self.all_parameters())) and snapshot.optimizers:
            self.restore(snapshot._replace(buffers=[]))
            bad = self.bad_parameters(bad)
        names = self.names()
        weights = {names[id(p)]: p for p in bad}
        copies = [slot._replace(tensor=copy) for slot, copy in snapshot.buffers]
        return Damage([*weights, *self._bad_among(copies)], weights)

    def rewind(self, undo: Undo, snapshot: Snapshot) -> None:
        """The weights stay as they are: they are what the fault met."""
        undo.add(self._write, [(slot, self.adapter.copy(slot.tensor)) for slot in self._slots()])
        self.adapter.prepare_replay(undo, self.all_parameters())
        self._write(snapshot.buffers)

    def modules(self) -> Iterable[tuple[str, Any]]:
        return () if self.model is None else self.adapter.modules(self.model)

    def parameters(self, optimizers: Sequence[Any]) -> list[Any]:
        return list(itertools.chain.from_iterable(map(self.adapter.parameters, optimizers)))

    def all_parameters(self) -> list[Any]:
        own = [p for _, each in self.modules() for p in self.adapter.parameters_of(each).values()]
        unique = {id(p): p for p in (*own, *self.parameters(self.optimizers))}
        for slot in self._slots():
            unique.pop(id(slot.tensor), None)
        return list(filter(self.adapter.has_values, unique.values()))

    def names(self) -> dict[int, str]:
        """Of the parameters, by ``id``."""
        names: dict[int, str] = {}
        for path, module in self.modules():
            for key, parameter in self.adapter.parameters_of(module).items():
                names.setdefault(id(parameter), nest.join(path, key))
        for number, parameter in enumerate(self.parameters(self.optimizers)):
            names.setdefault(id(parameter), f"parameter {number}")
        return names

    def gradients(self, optimizers: Sequence[Any]) -> Named:
        names = self.names()
        found = ((names[id(p)], self.adapter.gradient(p)) for p in self.parameters(optimizers))
        return {f"{name}.grad": gradient for name, gradient in found if gradient is not None}

    def has_bad_gradients(self, optimizers: Sequence[Any]) -> bool:
        return not self.are_finite(list(map(self.adapter.gradient, self.parameters(optimizers))))

    def zero_gradients(self) -> None:
        for parameter in self.parameters(self.optimizers):
            self.adapter.zero_gradient(parameter)

    def bad_buffers(self) -> Named:
        return self._bad_among(self._slots())

    def bad_parameters(self, parameters: Sequence[Any]) -> list[Any]:
        allowed = self._allowed
        if self.are_finite([p for p in parameters if id(p) not in allowed]):
            parameters = [p for p in parameters if id(p) in allowed]
        return [p for p in parameters if is_unexcused(p, "", Role.PLAIN, allowed.get(id(p), _NONE))]

    def is_sound(self, optimizer: Any) -> bool:
        """Its weights, and the state in which an Inf would stop them from learning."""
        parameters, state = self.adapter.parameters(optimizer), self.adapter.divisors(optimizer)
        if self.are_finite(parameters + state):  # The usual case, in one call.
            return True
        return not self.bad_parameters(parameters) and self.are_finite(state)

    def had_nan(self, parameter: Any) -> bool:
        """When this object was made."""
        return id(parameter) in self._had_nan

    def constants(self) -> list[str]:
        """The buffers that were not finite at the start, other than those plainly meant to be."""
        return list(self._named([s for s in self._slots() if s.identity() in self._constants]))

    def _slots(self) -> list[Slot]:
        """It is run at each step, so the model is walked again only if its modules have changed."""
        if list(map(self.adapter.children_of, self._modules)) != self._children:
            self._modules = [module for _, module in self.modules()]
            self._children = [dict(self.adapter.children_of(each)) for each in self._modules]
        holders = filter(self.adapter.may_have_buffers, self._modules)
        return [Slot(module, *each) for module in holders for each in self.adapter.buffers(module)]

    def _write(self, buffers: list[tuple[Slot, Any]]) -> None:
        for slot, values in buffers:
            if getattr(slot.module, slot.key, None) is not slot.tensor:
                setattr(slot.module, slot.key, slot.tensor)
            self.adapter.write(slot.tensor, values)

    def _bad_among(self, slots: Sequence[Slot]) -> Named:
        allowed = self._allowed
        if self.are_finite([s.tensor for s in slots if s.identity() not in allowed]):
            slots = [slot for slot in slots if slot.identity() in allowed]
        most = [allowed.get(slot.identity(), _NONE) for slot in slots]
        pairs = zip(slots, most, strict=True)
        return self._named([s for s, n in pairs if is_unexcused(s.tensor, s.key, Role.BUFFER, n)])

    def _is_statistic(self, slot: Slot) -> bool:
        """BatchNorm's are never NaN or Inf on purpose."""
        names = set(self.adapter.statistics)
        return slot.key in names and dict(self.adapter.buffers(slot.module)).keys() >= names

    def _named(self, slots: Sequence[Slot]) -> Named:
        paths = {id(module): path for path, module in self.modules()} if slots else {}
        return {nest.join(paths.get(id(s.module), ""), s.key): s.tensor for s in slots}


def several(value: Any) -> dict[str, Any]:
    if value is None:
        return {}
    if adapters.of_class(type(value)) is None and isinstance(value, (list, tuple, Mapping)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {str(key): item for key, item in items}
    return {"": value}


def _counts(tensor: Any) -> Sequence[int]:
    return (tally.nan, tally.pos_inf, tally.neg_inf) if (tally := bad_tally(tensor)) else _NONE


def _adapter_of(value: Any, role: str) -> TrainingAdapter:
    adapter = adapters.of_class(type(value))
    if adapter is None or not isinstance(value, getattr(adapter, role)):
        raise TypeError(
            f"{role} must be a torch or Paddle {role}, or several in a list or dict, not "
            f"{type(value).__name__}; for a JAX or NumPy step, leave it out"
        )
    return adapter
