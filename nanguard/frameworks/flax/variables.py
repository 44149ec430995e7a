"""The variables of Flax NNX's modules, optimizers, metrics and streams of random keys."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ...base import patching
from ...base.failures import pass_on_signals
from ...base.patching import Undo
from ...training.variables import Assignments, Kind, Rate, Variable, VariableAdapter
from ..jax import modules

_IS_RECENT = hasattr(nnx.Variable, "get_raw_value") and hasattr(jax, "Ref")
"""An older Flax cannot be guarded, but a program that only imports it must be left alone."""
_RATE = "learning_rate"


class _Attribute:
    """An array that a module holds with no variable around it. A step may replace it too."""

    def __init__(self, owner: Any, name: str) -> None:
        self._attributes, self._name = vars(owner), name

    def get_raw_value(self) -> Any:
        return self._attributes.get(self._name)

    def set_raw_value(self, value: Any) -> None:
        self._attributes[self._name] = value


_attributes = weakref.WeakValueDictionary[tuple[int, str], _Attribute]()
"""A handle is known by its id, so there is one for each while a snapshot holds it."""


class FlaxVariables(VariableAdapter):
    def is_model(self, value: Any) -> bool:
        return _IS_RECENT and isinstance(value, nnx.Module)

    def is_optimizer(self, value: Any) -> bool:
        return _IS_RECENT and isinstance(value, nnx.Optimizer)

    def holds_variables(self, value: Any) -> bool:
        return _IS_RECENT and isinstance(value, nnx.Pytree)

    def variables(self, holder: Any) -> Iterator[Variable]:
        for path, node in nnx.iter_graph(holder):
            if isinstance(node, nnx.Variable):
                kind = Kind.LOSS if _is_loss(holder, path, node) else _kind_of(node)
                yield Variable(modules.dotted(path), kind, node)
            elif isinstance(node, nnx.Pytree):
                for name, value in vars(node).items():
                    if isinstance(value, (jax.Array, jax.Ref, np.ndarray)):
                        own = _attributes.setdefault((id(vars(node)), name), _Attribute(node, name))
                        yield Variable(modules.dotted((*path, name)), _kind_of(own), own)

    def outline(self, holder: Any) -> object:
        """``nnx.jit`` makes the containers anew in each call, so only their shapes can be kept."""
        found, nodes, places = [getattr(holder, "argname", "")], [holder], {id(holder): 0}
        try:
            for node in nodes:
                leaves, shape = jax.tree_util.tree_flatten(vars(node), _is_node)
                found += id(vars(node)), shape
                for leaf in leaves:
                    if not _is_node(leaf):
                        found.append(type(leaf))
                    elif not isinstance(leaf, nnx.Pytree):
                        found += id(leaf), type(leaf.get_raw_value())
                    else:
                        found.append(place := places.setdefault(id(leaf), len(nodes)))
                        nodes += [leaf] * (place == len(nodes))
        except Exception as error:  # A static attribute may be anything, such as a cycle of lists.
            pass_on_signals(error)
            return None
        return found

    def read(self, handle: Any) -> Any:
        """Raw, since a variable's hooks may change what is read or written."""
        value = handle.get_raw_value()
        return value[...] if isinstance(value, jax.Ref) else value

    def write(self, handle: Any, tensor: Any) -> None:
        if isinstance(value := handle.get_raw_value(), jax.Ref):
            value[...] = tensor
        else:
            handle.set_raw_value(tensor)

    def copy(self, tensor: Any) -> Any:
        return jax.tree.map(lambda x: jnp.copy(x) if isinstance(x, jax.Array) else x, tensor)

    def count(self, optimizer: Any) -> int:
        return _count(self.read(optimizer.step))

    def rate(self, optimizer: Any) -> Rate | None:
        """Only ``optax.inject_hyperparams`` keeps it in the state. A schedule overwrites it."""
        if len(found := list(_injected(optimizer.opt_state))) != 1:
            return None
        if jnp.ndim(rate := self.read(found[0].hyperparams[_RATE])):
            return None
        is_scheduled = _RATE in getattr(found[0], "hyperparams_states", (_RATE,))
        with jax.transfer_guard("allow"):
            return Rate(float(rate), can_be_set=not is_scheduled)

    def set_rate(self, optimizer: Any, rate: float) -> None:
        (state,) = _injected(optimizer.opt_state)
        handle = state.hyperparams[_RATE]
        with jax.transfer_guard("allow"):
            self.write(handle, jnp.full_like(self.read(handle), rate))

    def modules(self, model: Any) -> Iterable[tuple[str, Any]]:
        return modules.named(model)

    def evaluate(self, undo: Undo, model: Any) -> None:
        before = [(module, dict(vars(module))) for _, module in self.modules(model)]
        undo.add(_put_back_flags, before)
        model.eval()

    def hear_assignments(self, undo: Undo, hearer: Assignments) -> None:
        assign = nnx.Variable.__setattr__

        def heard(variable: Any, name: str, new: Any) -> None:
            kinds = nnx.Param, nnx.BatchStat, nnx.OptState, nnx.metrics.MetricState
            is_judged = isinstance(variable, kinds)
            if is_judged and _is_concrete(new) and _is_concrete(old := _held_by(variable, name)):
                if type(variable) is not nnx.OptState:
                    hearer.assigning(variable, old, new)
                elif old is not new:  # Optax's own state is of subclasses.
                    hearer.stepped(variable, 1 if old.is_deleted() else _count(new) - _count(old))
            assign(variable, name, new)

        if _IS_RECENT:
            patching.replace(undo, nnx.Variable, "__setattr__", heard)


_nodes: dict[type, bool] = {}


def _is_node(value: Any) -> bool:
    """By its class, since Flax answers ``isinstance`` in Python."""
    if (known := _nodes.get(cls := type(value))) is None:
        known = isinstance(value, (nnx.Variable, nnx.Pytree))
        if not isinstance(value, jax.core.Tracer):  # One may stand for a variable.
            _nodes[cls] = known
    return known


def _is_loss(holder: Any, path: tuple[Any, ...], variable: Any) -> bool:
    if not isinstance(variable, nnx.metrics.MetricState):
        return False
    return "loss" in modules.dotted((getattr(holder, "argname", ""), *path)).lower()


def _kind_of(handle: Any) -> Kind:
    value = handle.get_raw_value()
    is_key = isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype)
    if is_key or isinstance(handle, nnx.RngState):
        return Kind.RANDOM
    is_record = isinstance(handle, (nnx.metrics.MetricState, nnx.Intermediate))
    if is_record or value is None or isinstance(value, str):
        return Kind.METRIC
    kinds = {nnx.Param: Kind.WEIGHT, nnx.OptState: Kind.OPTIMIZER, nnx.BatchStat: Kind.STATISTIC}
    return next((kind for cls, kind in kinds.items() if isinstance(handle, cls)), Kind.BUFFER)


def _held_by(variable: Any, name: str) -> Any:
    """Nothing, if it is only being made."""
    with contextlib.suppress(AttributeError):
        return object.__getattribute__(variable, name)


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def _count(steps: Any) -> int:
    with jax.transfer_guard("allow"):
        return int(np.asarray(steps).max())  # There is one for each model under vmap.


def _injected(state: Any) -> Iterator[Any]:
    """The parts of an Optax state that hold a learning rate."""
    if isinstance(held := getattr(state, "hyperparams", None), Mapping) and _RATE in held:
        yield state
    elif isinstance(state, (tuple, dict)):
        for part in state.values() if isinstance(state, dict) else state:
            yield from _injected(part)


def _put_back_flags(before: list[tuple[Any, dict[str, Any]]]) -> None:
    for module, attributes in before:
        for name, value in attributes.items():
            if isinstance(value, (bool, type(None))) and vars(module).get(name) is not value:
                setattr(module, name, value)


VARIABLES = FlaxVariables()
