"""What the tracer and the guard need from a framework whose models and optimizers have state."""

from __future__ import annotations

import contextlib
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

from ..base import framework_table
from ..base.patching import Undo
from ..scaling import LossScaler
from ..tensors.adapter import join
from .compiled import Compiled
from .flags import Flags
from .graph import Graph
from .scalers import LossScalerAdapter, ScalerAdapter

F = TypeVar("F", bound=Callable[..., Any])
Members = Callable[[Any], Mapping[str, Any]]
"""A module's own, by name."""


class Settings(NamedTuple):
    """An optimizer's, for one parameter."""

    rate: float
    epsilon: float | None
    state: Mapping[str, Any]


class TrainingAdapter(ABC):
    name: str
    tensor: type
    parameter: Any
    model: type
    optimizer: type
    scheduler: type
    scaler: type
    scaler_adapter: type[ScalerAdapter]
    flags: Flags | None = None
    """Without them, each verdict is read by the host, and ``sync=False`` is refused."""
    generators: tuple[type, ...] = ()
    """Those that a step may be given, and that can be copied."""
    children_of: Members
    parameters_of: Members
    buffers_of: Members
    gradient: Callable[[Any], Any]
    statistics: tuple[str, ...]
    """The names of BatchNorm's running statistics."""
    wrapped_child = ""
    """The name of a submodule that only stands for its parent, and is left out of paths."""
    steps: tuple[str, ...]
    """The methods of an optimizer and a scaler that update. ``hook_updates`` hears the first."""
    optimizer_clears: str
    model_clears: str
    """The methods that clear the gradients."""

    # Events

    @abstractmethod
    def backward_hooks(self) -> list[tuple[Any, str, Any]]:
        """For ``events.hook``. They send each outermost backward pass to ``events.backward``."""

    @abstractmethod
    def hook_updates(self, undo: Undo) -> None:
        """Calls ``events.before_update`` and ``after_update`` for every optimizer."""

    @abstractmethod
    def hook_modules(self, undo: Undo) -> None:
        """Sends calls of modules, outside compiled code, to ``events.module_called``."""

    @abstractmethod
    def hook_optimizers(self, undo: Undo) -> None:
        """Calls ``events.optimizer_made``, and ``work_begins`` for a step that has no gate.

        A gate that is put on in answer to that is in time for the step.
        """

    def hook_loaders(self, undo: Undo) -> None:
        """Calls ``events.batch_loaded`` for each batch whose indices are known."""
        return None

    def stray_step_hooks(
        self,
        optimizer: Any,
        before: Callable[[Any, Any], tuple[Any, Any]],
        after: Callable[[], None],
    ) -> Callable[[Undo], None] | None:
        """Gives what catches a step through a method that was looked up before a gate replaced it.

        ``before`` is given its arguments and keywords, and gives those to go on with.
        """
        return None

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
                        (path if key == self.wrapped_child else join(path, key), child)
                        for key, child in reversed(list(children.items()))
                    ]

    def named_tensors(self, model: Any) -> Iterator[tuple[str, Any]]:
        """Its parameters, and then its buffers."""
        for members in self.parameters_of, self.buffers_of:
            for path, module in self.modules(model):
                own = members(module).items()
                yield from ((join(path, key), each) for key, each in own if each is not None)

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
    def on_output(self, undo: Undo, module: Any, hook: Callable[[Any], None]) -> None: ...

    def require_support(self, model: Any) -> None:
        return None

    def is_compiled(self, model: Any) -> bool:
        return False

    def has_compiled(self) -> bool:
        """Whether any code in this process may be calling modules unheard."""
        return False

    def only_distributes(self, module: Any) -> bool:
        """Whether it is a wrapper that hands its arguments on, and shares gradients among ranks."""
        return False

    @abstractmethod
    def set_training(self, module: Any, training: bool) -> None: ...

    # Tensors

    def has_values(self, tensor: Any) -> bool:
        return tensor is not None

    def may_be_bad(self, tensor: Any) -> bool:
        """By its type."""
        return True

    @abstractmethod
    def is_on_host(self, tensor: Any) -> bool: ...

    @abstractmethod
    def nbytes(self, tensor: Any) -> int: ...

    @abstractmethod
    def version(self, tensor: Any) -> int:
        """It changes when the tensor is written in place."""

    @abstractmethod
    def copy(self, tensor: Any) -> Any:
        """Cut off from any graph, and needing a gradient if the original does."""

    @abstractmethod
    def needs_gradient(self, tensor: Any) -> bool: ...

    @abstractmethod
    def is_float(self, tensor: Any) -> bool: ...

    @abstractmethod
    def detached(self, tensor: Any) -> Any:
        """As ``copy``, but in the same memory."""

    @abstractmethod
    def number(self, tensor: Any) -> Any:
        """Of a tensor with one element: a float, or a copy if to read it would wait."""

    @abstractmethod
    def to_host(self, tensor: Any, into: Any = None) -> Any:
        """A copy of this rank's part of it, in that earlier one's memory if it fits."""

    def local(self, tensor: Any) -> Any:
        """This rank's part of it."""
        return tensor

    def from_host(self, tensor: Any, values: Any) -> None:
        self.write(tensor, values)

    @abstractmethod
    def write(self, tensor: Any, values: Any) -> None: ...

    # Training

    def inner(self, optimizer: Any) -> Any:
        """The optimizer that a trainer's wrapper stands for."""
        return optimizer

    @abstractmethod
    def parameters(self, optimizer: Any) -> list[Any]:
        """Those that the model computes with."""

    def count_parameters(self, optimizer: Any) -> int:
        return len(self.parameters(optimizer))

    @abstractmethod
    def divisors(self, optimizer: Any) -> list[Any]:
        """The state in which an Inf stops a weight from learning, and leaves it finite."""

    @abstractmethod
    def settings(self, optimizer: Any, parameter: Any) -> Settings: ...

    @abstractmethod
    def updated(self, optimizer: Any) -> Iterator[tuple[str, Any, Mapping[str, Any]]]:
        """Each tensor that it writes, with its name there and its state."""

    @abstractmethod
    def save(self, optimizer: Any) -> Callable[[], None]:
        """Copies the weights and the state, and gives what puts them back, as often as asked."""

    @abstractmethod
    def held(self, optimizer: Any) -> tuple[list[Any], Callable[[], None]]:
        """The tensors that it writes, and what gives its state their present arrangement again."""

    @abstractmethod
    def rates(self, optimizer: Any) -> tuple[float, ...]:
        """For each parameter group. One that is on a device is NaN."""

    @abstractmethod
    def cap_rates(self, optimizer: Any, caps: Sequence[float]) -> None:
        """It also raises a negative rate to 0."""

    def clips(self, optimizer: Any) -> bool:
        """Whether it clips the gradients by itself."""
        return False

    def has_raw_gradients(self, optimizer: Any) -> bool:
        """Whether it unscales and clips copies, and leaves the model's own as they were."""
        return False

    @abstractmethod
    def zero_gradient(self, parameter: Any) -> None: ...

    @abstractmethod
    def drop_gradient(self, parameter: Any) -> None:
        """An optimizer then passes over it."""

    def note_refused(self, optimizer: Any) -> None:
        """Hears that a step was left out."""
        return None

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def records_gradients(self) -> bool: ...

    def is_in_backward(self) -> bool:
        return False

    def next_node(self) -> int:
        """The number that this thread's next node in autograd's graph will have, if it has one."""
        return 0

    def node_of(self, tensor: Any) -> int | None:
        """The number of the node that made it."""
        return None

    def graph(self, roots: Sequence[Any], known: Sequence[range], *, whole: bool) -> Graph | None:
        """Before a backward pass frees it. Of the nodes that are ``known``, nothing is kept."""
        return None

    def leaves(self, roots: Sequence[Any]) -> Iterable[Any]:
        """The tensors that a backward pass from these gives gradients to, if that can be seen."""
        return ()

    def replica_group(self, optimizer: Any, models: Sequence[Any]) -> list[Any]:
        """The process group over which a wrapper shares its gradients, if one does."""
        return []

    def count_collectives(self) -> int:
        """Those that all ranks have taken together so far."""
        return 0

    def fingerprint(self, loss: Any) -> Hashable:
        """What tells one way of going wrong from another, or ``None`` if there is no telling."""
        return None

    def uncompiled(self, function: F, *, recursive: bool = True) -> F:
        """The function, kept from a compiler that is at work on the step."""
        return function

    # Replays

    @abstractmethod
    def modes(self, parameters: Sequence[Any]) -> Callable[[Undo], None]:
        """Gives what brings back the present gradient and autocast modes."""

    @abstractmethod
    def prepare_replay(self, undo: Undo, parameters: Sequence[Any]) -> None:
        """Until ``undo``, gradients start from nothing and schedulers stand still."""

    @abstractmethod
    def backward_from(self, outputs: Sequence[Any]) -> None:
        """As from the sum of their means."""

    def unseen(self) -> AbstractContextManager[Any]:
        """For ops of our own, which no trace or trial may intercept."""
        return contextlib.nullcontext()

    def widen(self, undo: Undo) -> None:
        """Until ``undo``, what would run in a narrower float runs in float32."""
        return None

    def use_plain_attention(self, undo: Undo) -> None:
        return None

    def compiled(self) -> Compiled | None:
        return None

    def has_modes(self) -> bool:
        """Whether the program is intercepting ops, so that a trace cannot begin here."""
        return False

    def set_aside(self, undo: Undo, optimizer: Any) -> None:
        """Keeps what a step may set in it before the update, such as its learning rate."""
        return None

    def hidden_gradients(self, modules: Sequence[Any], *, amid_gathering: bool) -> str:
        """Why a replay would spoil the gradients of a later call that is under way, if it would."""
        return ""

    def recover(self, model: Any) -> None:
        """After a replay that stopped in the middle of a pass."""
        return None

    @abstractmethod
    def random_state(self) -> Any:
        """Plain data and arrays."""

    @abstractmethod
    def set_random_state(self, state: Any) -> None: ...


def awake() -> list[TrainingAdapter]:
    return [named(name) for name in framework_table.imported("training")]


def named(name: str) -> TrainingAdapter:
    adapter: TrainingAdapter = framework_table.load(name, "training").TRAINING
    return adapter


def _owner(cls: type) -> TrainingAdapter | None:
    owners = (x for x in awake() if issubclass(cls, (x.tensor, x.model, x.optimizer, x.scaler)))
    return next(owners, None)


of_class: Callable[[type], TrainingAdapter | None] = functools.lru_cache(maxsize=1024)(_owner)
"""For a class of tensors, models, optimizers or scalers."""


def of(value: Any) -> TrainingAdapter:
    if (adapter := of_class(type(value))) is None:
        raise TypeError(f"{type(value).__name__} is of no framework whose training nanguard knows")
    return adapter


def of_model(value: Any) -> TrainingAdapter | None:
    adapter = of_class(type(value))
    return adapter if adapter and isinstance(value, adapter.model) else None


def gradient_of(tensor: Any) -> Any:
    return of(tensor).gradient(tensor)


def scaler(value: Any) -> ScalerAdapter:
    cls = LossScalerAdapter if isinstance(value, LossScaler) else of(value).scaler_adapter
    return cls(value)
