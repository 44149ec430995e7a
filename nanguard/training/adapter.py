"""What a guard needs from a framework whose models and optimizers have state."""

from __future__ import annotations

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from ..base import framework_table
from .scalers import Scaler

if TYPE_CHECKING:
    from .events import Ears

F = TypeVar("F", bound=Callable[..., Any])
Undo = Callable[[], None]
Members = Callable[[Any], Mapping[str, Any]]
"""A module's own, by name."""
Context = Callable[[], AbstractContextManager[Any]]

NAMES = ("torch", "paddle")
"""Each is the name of a framework's module, and of its kit's module here."""


class Settings(NamedTuple):
    """An optimizer's, for one parameter."""

    rate: float
    epsilon: float | None
    state: Mapping[str, Any]


class Kit(ABC):
    name: str
    tensor: type
    model: type
    optimizer: type
    scaler: type
    scaler_adapter: type[Scaler]
    children_of: Members
    parameters_of: Members
    buffers_of: Members
    statistics: tuple[str, ...]
    """The names of BatchNorm's running statistics."""
    wrapped_child = ""
    """The name of a submodule that only stands for its parent, and is left out of paths."""
    steps: tuple[str, ...]
    """An optimizer's methods that update the weights."""
    clears: tuple[str, ...]
    """And those that clear the gradients."""
    model_clears: str
    ears: Ears

    # Models

    def modules(self, model: Any) -> Iterator[tuple[str, Any]]:
        """With their paths, outer ones first."""
        waiting, seen = [("", model)], set()
        while waiting:
            path, module = waiting.pop()
            if module is not None and id(module) not in seen:
                seen.add(id(module))
                yield path, module
                if children := self.children_of(module):
                    waiting += [
                        (
                            path if key == self.wrapped_child else f"{path}.{key}" if path else key,
                            child,
                        )
                        for key, child in reversed(list(children.items()))
                    ]

    may_have_buffers: Callable[[Any], object]

    def buffers(self, module: Any) -> list[tuple[str, Any]]:
        return [(key, x) for key, x in self.buffers_of(module).items() if self.has_values(x)]

    @abstractmethod
    def bare(self, model: Any) -> Any:
        """Without the wrappers that compile or distribute it."""

    @abstractmethod
    def bundle(self, models: Mapping[str, Any]) -> Any:
        """One model that holds several."""

    @abstractmethod
    def on_output(self, module: Any, hook: Callable[[Any], None]) -> Undo: ...

    def require_support(self, model: Any) -> None:
        return None

    def is_compiled(self, model: Any) -> bool:
        return False

    @abstractmethod
    def set_training(self, module: Any, training: bool) -> None: ...

    # Tensors

    def has_values(self, tensor: Any) -> bool:
        return tensor is not None

    @abstractmethod
    def nbytes(self, tensor: Any) -> int: ...

    @abstractmethod
    def version(self, tensor: Any) -> int:
        """It changes when the tensor is written in place."""

    @abstractmethod
    def copy(self, tensor: Any) -> Any:
        """Cut off from any graph, and needing a gradient if the original does."""

    @abstractmethod
    def write(self, tensor: Any, values: Any) -> None: ...

    @abstractmethod
    def from_numpy(self, values: NDArray[Any], device: str) -> Any: ...

    # Training

    def inner(self, optimizer: Any) -> Any:
        """The optimizer that a trainer's wrapper stands for."""
        return optimizer

    @abstractmethod
    def parameters(self, optimizer: Any) -> list[Any]:
        """Those that the model computes with."""

    @abstractmethod
    def divisors(self, optimizer: Any) -> list[Any]:
        """The state in which an Inf stops a weight from learning, and leaves it finite."""

    @abstractmethod
    def settings(self, optimizer: Any, parameter: Any) -> Settings: ...

    @abstractmethod
    def save(self, optimizer: Any) -> Undo:
        """Copies the weights and the state."""

    @abstractmethod
    def zero_gradient(self, parameter: Any) -> None: ...

    @abstractmethod
    def replaying(self, parameters: Sequence[Any], optimizers: Sequence[Any]) -> Any:
        """A context in which gradients start from nothing. The old ones come back after it."""

    @abstractmethod
    def modes(self, parameters: Sequence[Any]) -> Context:
        """Makes contexts that bring back the present gradient and autocast modes."""

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[Any]: ...

    def backstop(self, optimizer: Any, allows: Callable[[], bool]) -> AbstractContextManager[Any]:
        """Catches a step through a method that was looked up before the guard replaced it."""
        return nullcontext()

    def dropped(self, optimizer: Any) -> None:
        """Hears that a step was left out."""
        return None

    def fingerprint(self, loss: Any) -> Hashable:
        """What tells one way of going wrong from another, or ``None`` if there is no telling."""
        return None

    def uncompiled(self, function: F, *, recursive: bool = True) -> F:
        """The function, kept from a compiler that is at work on the step."""
        return function

    # Random numbers

    @abstractmethod
    def random_state(self) -> Any:
        """Plain data and arrays."""

    @abstractmethod
    def set_random_state(self, state: Any) -> None: ...


def awake() -> list[Kit]:
    return [named(name) for name in NAMES if sys.modules.get(name) is not None]


@functools.cache
def named(name: str) -> Kit:
    kit: Kit = framework_table.load(name, "training").KIT
    return kit


def _owner(cls: type) -> Kit | None:
    return next((k for k in awake() if issubclass(cls, (k.tensor, k.model, k.optimizer))), None)


of_class: Callable[[type], Kit | None] = functools.lru_cache(maxsize=1024)(_owner)
"""For a class of tensors, models or optimizers."""


def without_gradients(kit: Kit | None) -> AbstractContextManager[Any]:
    return nullcontext() if kit is None else kit.no_grad()
