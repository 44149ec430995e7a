"""The inert objects that a pickle is read into."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any


class Global:
    """A class or a function, by its dotted name."""

    __slots__ = ("name",)

    def __init__(self, module: str, name: str) -> None:
        module = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins")
        self.name = f"{module}.{name}"


class Record:
    """The call that would make an object, and what would then be put into it. Also a dict."""

    __slots__ = ("_args", "flat_pairs", "items", "key", "maker", "phrase", "state")
    key: str
    """Of the storage, if it has a phrase."""

    def __init__(self, maker: Any, args: tuple[Any, ...]) -> None:
        self.maker: str = maker.name if type(maker) is Global else ""
        # A maker that is itself an object, such as a partial, may hold tensors too.
        self._args = args if type(maker) is Global else (args, maker)
        self.state: Any = None
        self.items: list[Any] | None = None
        self.flat_pairs: list[Any] | None = None
        self.phrase: Phrase | None = None

    @property
    def args(self) -> tuple[Any, ...]:
        """Those of a tensor are made when they are first asked for, which for most is never."""
        if self.phrase is not None and not self._args:
            self._args = self.phrase.args(self.key)
        return self._args

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        flat = iter(self.flat_pairs or ())
        return zip(flat, flat, strict=False)


class Reference:
    """A persistent id: something that is kept outside the pickle."""

    __slots__ = ("id",)

    def __init__(self, id: Any) -> None:
        self.id = id


@dataclasses.dataclass(slots=True, eq=False)
class Phrase:
    """The arguments that torch.save gives for a tensor, apart from the key of its storage.

    Records that have the same phrase have the same maker too.
    """

    before_key: tuple[Any, ...]
    after_key: tuple[Any, ...]
    offset: int
    shape: tuple[int, ...]
    steps: tuple[int, ...]
    is_tracked: bool
    hooks: Any
    more: tuple[Any, ...]
    instructions: int

    def args(self, key: str) -> tuple[Any, ...]:
        storage = Reference((*self.before_key, key, *self.after_key))
        place = storage, self.offset, self.shape, self.steps
        return *place, self.is_tracked, Record(self.hooks, ()), *self.more
