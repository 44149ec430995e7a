"""What a framework implements if its state lies in variables, and its step cannot be entered.

Flax NNX and Keras compile a whole step, update included, so there is no event to hear in it.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

from ..base import framework_table
from ..base.patching import Undo


class Kind(enum.Enum):
    WEIGHT = enum.auto()
    OPTIMIZER = enum.auto()
    STATISTIC = enum.auto()
    """As BatchNorm's. Like the two above, it never holds NaN on purpose."""
    BUFFER = enum.auto()
    """It may be a mask, or have held NaN from the start."""
    LOSS = enum.auto()
    """Of a metric that keeps the loss, as a ``total`` and a ``count``."""
    METRIC = enum.auto()
    """It is put back with the others, but what it holds is no incident."""
    RANDOM = enum.auto()
    """It is put back only for a replay, or a fault that depends on chance would come for ever."""


class Variable(NamedTuple):
    name: str
    kind: Kind
    handle: Any
    """The framework's own object."""


class Rate(NamedTuple):
    value: float
    can_be_set: bool


class Assignments(ABC):
    """What a trace hears of variables."""

    @abstractmethod
    def assigning(self, handle: Any, old: Any, new: Any) -> None:
        """A weight, a statistic or an optimizer's state is about to be given new values."""

    @abstractmethod
    def stepped(self, counter: Any, by: int) -> None:
        """An optimizer's count of its steps is about to rise."""


class VariableAdapter(ABC):
    writes_in_place = False
    """Whether an update changes the very tensor that ``read`` has given."""

    @abstractmethod
    def is_model(self, value: Any) -> bool: ...

    @abstractmethod
    def is_optimizer(self, value: Any) -> bool: ...

    def holds_variables(self, value: Any) -> bool:
        """For a step's argument, such as a metric, which is then protected too."""
        return self.is_model(value) or self.is_optimizer(value)

    @abstractmethod
    def variables(self, holder: Any) -> Iterable[Variable]:
        """Of anything that ``holds_variables``. Without an outline, it is asked twice a step."""

    def outline(self, holder: Any) -> object:
        """While it stays equal, so do the ``variables``. ``None`` if there is no quicker way.

        It may hold their ids, so the caller must keep them alive.
        """
        return None

    @abstractmethod
    def read(self, handle: Any) -> Any:
        """Its tensor, with no copy."""

    @abstractmethod
    def write(self, handle: Any, tensor: Any) -> None:
        """It may adopt the tensor, which may also be a NumPy array."""

    @abstractmethod
    def copy(self, tensor: Any) -> Any:
        """On the same device."""

    def copy_all(self, tensors: list[Any]) -> list[Any]:
        """One call for all may take far less time."""
        return list(map(self.copy, tensors))

    def reset(self, variable: Variable) -> None:  # noqa: B027
        """For one that the step has made, and that so has no earlier value to go back to."""

    @abstractmethod
    def count(self, optimizer: Any) -> Hashable:
        """Of its steps so far, or anything else that changes with each."""

    def rate(self, optimizer: Any) -> Rate | None:
        return None

    def set_rate(self, optimizer: Any, rate: float) -> None:
        """Only if it ``can_be_set``."""
        raise NotImplementedError

    def modules(self, model: Any) -> Iterable[tuple[str, Any]]:
        """With their dotted paths. The model's own is empty."""
        return ()

    def evaluate(self, undo: Undo, model: Any) -> None:  # noqa: B027
        """Turns off dropout and the like, where that is a setting of the model."""

    def before_call(self, undo: Undo) -> None:  # noqa: B027
        """Of a step, which may make variables."""

    def hear_assignments(self, undo: Undo, hearer: Assignments) -> None:  # noqa: B027
        """Where the framework's tracer has no other way to see an update."""


def named(name: str) -> VariableAdapter:
    adapter: VariableAdapter = framework_table.load(name, "variables").VARIABLES
    return adapter


def awake() -> list[VariableAdapter]:
    return list(map(named, framework_table.imported("variables")))


def of(holder: Any) -> VariableAdapter | None:
    return next((each for each in awake() if each.holds_variables(holder)), None)


def of_model(value: Any) -> VariableAdapter | None:
    return next((each for each in awake() if each.is_model(value)), None)


def named_tensors(adapter: VariableAdapter, model: Any) -> Iterable[tuple[str, Any]]:
    own = (each for each in adapter.variables(model) if each.kind not in (Kind.RANDOM, Kind.METRIC))
    return ((each.name, adapter.read(each.handle)) for each in own)
