"""What an adapter tells the rest of nanguard about one framework's objects."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import registry
from ..errors import UnreadableError
from ..formats import Format
from ..protocol import Buffer, Reader
from ..views import Composite, Shard, View, pieces_of


class Role(enum.Enum):
    """What is known about a tensor from where it was found."""

    PLAIN = enum.auto()
    BUFFER = enum.auto()
    """Among a model's buffers."""
    STORED = enum.auto()
    """In a file."""


class Member(NamedTuple):
    name: str
    value: Any
    role: Role = Role.PLAIN


class Destination(NamedTuple):
    """Memory that ``unscale`` may write, and what to do once it has."""

    buffers: Sequence[Buffer]
    finish: Callable[[], Any]
    """Returns the tensor that holds the results."""
    partly_hidden: bool = False
    """Some of the memory is masked, and must not count towards ``found_inf``."""
    must_wait: bool = False
    """The owner's later work is on a queue that we cannot see, so the write must end first."""


class Adapter(ABC):
    """One framework. Methods raise ``UnreadableError`` with a reason; the caller adds the name."""

    @abstractmethod
    def owns(self, cls: type) -> bool:
        """Whether this is one of the framework's tensor, model or optimizer classes."""

    @abstractmethod
    def view(self, tensor: Any) -> View:
        """The values, for reading."""

    @abstractmethod
    def allocate(self, tensor: Any, fmt: Format) -> Destination:
        """A new tensor like this one, whose buffers match those of ``sources``."""

    def sources(self, tensor: Any) -> Sequence[Buffer]:
        """The memory that ``unscale`` reads, all of it at once."""
        return [piece.buffer for piece in pieces_of(self.view(tensor))]

    def overwrite(self, tensor: Any) -> Destination:
        """The tensor's own memory."""
        return Destination(self.sources(tensor), lambda: tensor)

    def members(self, obj: Any) -> Iterable[Member] | None:
        """The contents of a model, optimizer or table. ``None`` for a tensor."""
        return None

    def gradients(self, obj: Any) -> Iterable[Member] | None:
        """The gradients of a model or an optimizer. ``None`` for anything else."""
        return None

    def is_text(self, tensor: Any) -> bool:
        """Whether it holds strings or dates, which are passed over."""
        return False

    def is_parameter(self, tensor: Any) -> bool:
        return False

    def shard(self, tensor: Any) -> Shard | None:
        """For a tensor that is spread over ranks."""
        return None

    def is_sparse(self, tensor: Any) -> bool:
        return False

    def reader(self, cls: type) -> Reader | None:
        """For a class of ordinary tensors, how the CPU backend can read them by itself."""
        return None

    def tracing(self, tensor: Any) -> Tracing | None:
        """For a placeholder in a function that is being compiled, how to compute with it."""
        return None

    def open_node(self, obj: Any) -> Node | None:
        """For a container of any class that was registered with the framework, its contents."""
        return None

    def rank(self) -> int | None:
        """This process's rank, if the framework is running distributed."""
        return None


class Node(NamedTuple):
    """A container's children, and how to make another like it from new ones."""

    children: Iterable[tuple[Any, ...]]
    """Each is a key and a value, or a Member."""
    rebuild: Callable[[list[Any]], Any]


class Tracing(ABC):
    """The operations in a framework's own terms, for values that have no memory yet."""

    @abstractmethod
    def dtype(self, tensor: Any) -> Any: ...

    @abstractmethod
    def all_finite(self, tensors: Sequence[Any], so_far: Any) -> Any: ...

    @abstractmethod
    def unscale(self, tensor: Any, scale: Any, fmt: Format) -> Any: ...

    @abstractmethod
    def scale_is_good(self, scale: Any) -> Any: ...


def has_backend(device: str) -> bool:
    return device == "cpu" or registry.backend_for(device) is not None


def via_host(dtype: str, shape: Sequence[int], device: str, copy: Callable[[], View]) -> Composite:
    """A tensor on a device with no backend. Each is copied only when its turn comes."""

    def pieces() -> Any:
        registry.warn_of_host_copy(device)
        return pieces_of(copy())

    return Composite(dtype, tuple(shape), device, pieces)


def unknown_dtype(dtype: object) -> UnreadableError:
    return UnreadableError(f"its dtype, {dtype}, is not a number type that nanguard knows")


def model_members(
    parameters: Iterable[tuple[str, Any]], buffers: Iterable[tuple[str, Any]]
) -> Iterable[Member]:
    for name, parameter in parameters:
        yield Member(name, parameter)
        yield Member(f"{name}.grad", parameter.grad)
    for name, buffer in buffers:
        yield Member(name, buffer, Role.BUFFER)


def gradient_members(parameters: Iterable[tuple[Any, Any]]) -> Iterable[Member]:
    return (Member(f"{name}.grad", parameter.grad) for name, parameter in parameters)
