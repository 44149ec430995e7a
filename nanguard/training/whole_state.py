"""All that training changes in a model and its optimizers, to be copied to the host and back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from .adapter import TrainingAdapter


class WholeState:
    """Frozen weights are left out, unless an optimizer has them."""

    def __init__(
        self,
        adapter: TrainingAdapter,
        optimizers: Sequence[Any],
        buffers: Sequence[tuple[Any, str, Any]],
    ) -> None:
        """Each of the ``buffers`` is a module, a name, and the tensor there."""
        self._adapter, self._buffers = adapter, buffers
        self._parameters = [p for each in optimizers for p in adapter.parameters(each)]
        held = [adapter.held(each) for each in optimizers]
        self._rearrangers = [rearrange for _, rearrange in held]
        tensors = [*self._parameters, *(tensor for *_, tensor in buffers)]
        tensors += [tensor for own, _ in held for tensor in own]
        self.tensors = list({id(each): each for each in tensors}.values())

    def copy_into(self, copies: list[Any]) -> Callable[[], None]:
        """It uses again the memory that is there, and gives what brings the state back."""
        copies += [None] * (len(self.tensors) - len(copies))
        for place, tensor in enumerate(self.tensors):
            copies[place] = self._adapter.to_host(tensor, copies[place])
        return functools.partial(self._restore, copies.copy())

    def _restore(self, copies: list[Any]) -> None:
        for module, key, tensor in self._buffers:
            if getattr(module, key, None) is not tensor:
                setattr(module, key, tensor)
        for rearrange in self._rearrangers:
            rearrange()
        for tensor, values in zip(self.tensors, copies, strict=False):
            self._adapter.from_host(tensor, values)
        for parameter in self._parameters:
            self._adapter.zero_gradient(parameter)
