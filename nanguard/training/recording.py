"""What a call started from, so that it can be run again."""

from __future__ import annotations

import copy
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..base.patching import Undo
from ..tensors import frameworks, nest
from . import adapter as adapters
from . import attributes, randomness
from .adapter import TrainingAdapter
from .values import Named, is_donated, leaves

_PLAIN = frozenset((type(None), bool, int, float, str))
MOST_WATCHED = 4
LARGEST_COPIED = 1 << 20
"""Bytes. A larger argument may be a whole data set, and is copied only if calls change it."""


class Recording:
    def __init__(
        self,
        adapter: TrainingAdapter | None,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        *,
        toggled: Sequence[Any] = (),
        owners: Sequence[Any] = (),
        copy_all: bool = False,
    ) -> None:
        """The call may freeze the ``toggled`` parameters, and set attributes of its ``owners``."""
        self.function, self._adapter, self._copy_all = function, adapter, copy_all
        self._uncopied: list[tuple[TrainingAdapter, Any, int]] = []
        self._takes_iterator = False
        self.floats: list[Any] = []
        """The first few tensors among the arguments that could be out of scale."""
        self.given = args, dict(kwargs)
        self.args = tuple(map(self._held, args))
        self.kwargs = {key: self._held(value) for key, value in kwargs.items()} if kwargs else {}
        self.random = randomness.capture(adapter)
        self._enter_modes = adapter.modes(toggled) if adapter else None
        self._attributes = []
        for each in owners:
            if isinstance(own := getattr(each, "__dict__", None), dict):
                self._attributes.append((each, dict(own)))

    def rewind(self, undo: Undo) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Brings back what the call found, and gives arguments that the function may use up."""
        undo.add(randomness.restore, randomness.capture(self._adapter))
        attributes.keep(undo, (owner for owner, _ in self._attributes))
        for owner, values in self._attributes:
            vars(owner).update(values)
        if self._enter_modes is not None:
            self._enter_modes(undo)
        randomness.restore(self.random)
        args, kwargs = nest.mapped((self.args, self.kwargs), _copied)
        return args, kwargs

    def lost_an_argument(self) -> bool:
        for adapter, tensor, version in self._uncopied:
            if adapter.version(tensor) != version:
                return True
        return False

    def obstacle(self) -> str:
        """Why the call cannot be run again, if it cannot."""
        if self._takes_iterator:
            return "it takes an iterator, which would lose a batch"
        if self.lost_an_argument():
            return "a large argument was changed in place"
        return "it donated an argument's memory" if self.is_donated() else ""

    def is_donated(self) -> bool:
        """Also inside a pytree, such as Flax's ``TrainState``."""
        return any(map(is_donated, self._arrays()))

    def replacing(self, tensors: Mapping[int, Any]) -> Recording:
        """With other arguments, by the ``id`` of those that they stand for."""
        other = copy.copy(self)
        found, rebuild = nest.flatten([self.args, self.kwargs])
        other.args, other.kwargs = rebuild(tensors.get(id(x.value), x.value) for x in found)
        other.given = other.args, other.kwargs
        return other

    def _arrays(self) -> Iterator[Any]:
        for _, value in nest.plain_leaves([self.args, self.kwargs]):
            if frameworks.is_tensor(value):
                yield value
            elif any(each.open_node(value) for each in frameworks.awake()):
                yield from leaves({"": value}).values()

    def named(self) -> Named:
        """The arguments, by the names of the function's parameters."""
        return self._by_name(self.args, self.kwargs)

    def originals(self) -> Named:
        """As ``named``, but the very objects that were given."""
        return self._by_name(*self.given)

    def tensors(self) -> Named:
        leaves = nest.plain_leaves(self.named())
        return {name: value for name, value in leaves if frameworks.is_tensor(value)}

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Named:
        try:
            return dict(inspect.signature(self.function).bind(*args, **kwargs).arguments)
        except (TypeError, ValueError):
            return {"args": args, **kwargs}

    def names_of_floats(self) -> list[str]:
        names = {id(value): name for name, value in nest.plain_leaves(self.named())}
        return [names.get(id(each), "") for each in self.floats]

    def _held(self, argument: Any) -> Any:
        if (cls := type(argument)) in _PLAIN:
            return argument
        if (adapter := self._adapter) is not None and cls is adapter.tensor:
            return self._kept_tensor(adapter, argument)
        return nest.mapped(argument, self._kept)

    def _kept(self, value: Any) -> Any:
        adapter = adapters.of_class(type(value))
        if adapter is not None and isinstance(value, adapter.tensor):
            return self._kept_tensor(adapter, value)
        self._takes_iterator |= isinstance(value, Iterator)
        # An array keeps no count of writes, so more is copied.
        if not (isinstance(value, np.ndarray) and value.nbytes > 16 * LARGEST_COPIED):
            value = _copied(value)
        if len(self.floats) < MOST_WATCHED and "float" in str(getattr(value, "dtype", "")).lower():
            self.floats.append(value)
        return value

    def _kept_tensor(self, adapter: TrainingAdapter, tensor: Any, /) -> Any:
        if not self._copy_all and adapter.nbytes(tensor) > LARGEST_COPIED:
            self._uncopied.append((adapter, tensor, adapter.version(tensor)))
        elif type(tensor) is adapter.tensor or not isinstance(tensor, adapter.parameter):
            tensor = adapter.copy(tensor)
        if len(self.floats) < MOST_WATCHED and adapter.is_float(tensor):
            self.floats.append(tensor)
        return tensor


def _copied(value: Any) -> Any:
    adapter = adapters.of_class(type(value))
    if adapter is not None and isinstance(value, adapter.tensor):
        return value if isinstance(value, adapter.parameter) else adapter.copy(value)
    if isinstance(value, np.ndarray):
        return value.copy("K")
    return copy.deepcopy(value) if isinstance(value, _generators()) else value


def _generators() -> tuple[type, ...]:
    found = [random.Random, *(cls for each in adapters.awake() for cls in each.generators)]
    if "numpy.random" in sys.modules:
        found += [np.random.Generator, np.random.RandomState]
    return tuple(found)
