"""What a call started from, so that it can be run again or undone."""

from __future__ import annotations

import contextlib
import copy
import inspect
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..tensors import frameworks, nest
from . import adapter as kits
from . import randomness
from .model_state import Named, Slot, Subject

LARGEST_COPIED = 1 << 20
"""Bytes. A larger argument may be a whole data set, and is copied only if calls change it."""


class Buffers:
    """A copy of a model's buffers."""

    def __init__(self, subject: Subject) -> None:
        self._kit, self._slots = subject.kit, subject.slots()
        self.copies = [
            Slot(s.module, s.key, self._kit.copy(s.tensor)) for s in self._slots if self._kit
        ]

    def restore(self) -> None:
        for slot, saved in zip(self._slots, self.copies, strict=True):
            if getattr(slot.module, slot.key, None) is not slot.tensor:
                setattr(slot.module, slot.key, slot.tensor)
            if self._kit:
                self._kit.write(slot.tensor, saved.tensor)


class Recording:
    def __init__(
        self,
        subject: Subject,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        *,
        copy_all: bool = False,
    ) -> None:
        self.function, self._copy_all = function, copy_all
        self._uncopied: list[tuple[kits.Kit, Any, int]] = []
        self._takes_iterator = False
        self.given = args, dict(kwargs)
        self.args = tuple([nest.mapped(value, self._kept) for value in args])
        self.kwargs = {key: nest.mapped(value, self._kept) for key, value in kwargs.items()}
        self.random = randomness.capture(subject.kit)
        # Programs with several optimizers freeze one model while they train the other.
        toggled = subject.parameters(subject.optimizers) if len(subject.optimizers) > 1 else []
        self.modes = subject.kit.modes(toggled) if subject.kit else contextlib.nullcontext

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A copy that the function may use up."""
        args, kwargs = nest.mapped((self.args, self.kwargs), _copied)
        return args, kwargs

    def lost_an_argument(self) -> bool:
        return any(kit.version(tensor) != version for kit, tensor, version in self._uncopied)

    def obstacle(self) -> str:
        """Why the call cannot be run again, if it cannot."""
        if self._takes_iterator:
            return "it takes an iterator, which would lose a batch"
        if self.lost_an_argument():
            return "it changed a large argument in place"
        return "it donated an argument's memory" if self.is_donated() else ""

    def is_donated(self) -> bool:
        return any(getattr(each, "is_deleted", bool)() for each in self.tensors().values())

    def named(self) -> Named:
        """The arguments, by the names of the function's parameters."""
        return self._by_name(self.args, self.kwargs)

    def originals(self) -> Named:
        """As ``named``, but the very objects that were given."""
        return self._by_name(*self.given)

    def _by_name(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Named:
        try:
            return dict(inspect.signature(self.function).bind(*args, **kwargs).arguments)
        except (TypeError, ValueError):
            return {"args": args, **kwargs}

    def tensors(self) -> Named:
        return {
            name: value
            for name, value in nest.plain_leaves(self.named())
            if frameworks.is_tensor(value)
        }

    def _kept(self, value: Any) -> Any:
        kit = kits.of_class(type(value))
        if kit is not None and isinstance(value, kit.tensor):
            if not self._copy_all and kit.nbytes(value) > LARGEST_COPIED:
                self._uncopied.append((kit, value, kit.version(value)))
                return value
        elif isinstance(value, np.ndarray):  # It keeps no count of writes, so more is copied.
            if value.nbytes > 16 * LARGEST_COPIED:
                return value
        elif isinstance(value, Iterator):
            self._takes_iterator = True
        return _copied(value)


def _copied(value: Any) -> Any:
    kit = kits.of_class(type(value))
    if kit is not None and isinstance(value, kit.tensor):
        is_weight = type(value).__name__ in ("Parameter", "EagerParamBase")
        return value if is_weight else kit.copy(value)
    if isinstance(value, np.ndarray):
        return value.copy("K")
    return copy.deepcopy(value) if isinstance(value, _generators()) else value


def _generators() -> tuple[type, ...]:
    found: list[type] = [random.Random]
    if "numpy.random" in sys.modules:
        found += [np.random.Generator, np.random.RandomState]
    if torch := sys.modules.get("torch"):
        found.append(torch.Generator)
    return tuple(found)
