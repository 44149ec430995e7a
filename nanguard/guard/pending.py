"""Between calls, drops the update that a failed call was accumulating gradients for."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from ..base import listeners
from ..base.patching import Undo
from ..training import adapter as adapters
from ..training import events
from ..training.adapter import TrainingAdapter


class PendingUpdate(listeners.Listener):
    """The program may step outside the guarded function. Each optimizer loses one step at most."""

    def __init__(self, adapter: TrainingAdapter, optimizers: Sequence[Any], *, drops: bool) -> None:
        self._adapter, self.optimizers, self._drops = adapter, list(optimizers), drops
        self.is_settled = False
        """The program has taken the step, or given it up."""
        self.undo = Undo()
        self._finalizer: Any = None

    def start(self) -> None:
        source = events.source(self._adapter)
        listeners.listen_to_all_threads(self.undo, self)
        source.hear_passes(self.undo)  # A scaler's step is among them.
        source.hear_clears(self.undo, self.optimizers)
        for optimizer in self.optimizers:
            source.gate(optimizer).hold(self.undo, self)

    def lasts_no_longer_than(self, owner: object) -> None:
        """A run may end between the calls that gather gradients and their step."""
        self._finalizer = weakref.finalize(owner, self.end)
        self._finalizer.atexit = False

    def end(self) -> None:
        """A step that has the next call as its closure still asks, and is then let through."""
        self.optimizers = []
        self.undo.close()
        if self._finalizer is not None:
            self._finalizer.detach()

    def allows_step(self, optimizer: Any, scaler: Any) -> bool:
        is_refused = self._drops and optimizer in self.optimizers
        self._settle([optimizer])
        if is_refused:
            self._adapter.note_refused(optimizer)
            if scaler is not None:
                adapters.scaler(scaler).forgo(optimizer, backs_off=False)
        return not is_refused

    def cleared(self, owner: Any) -> None:
        if isinstance(owner, self._adapter.model):
            own = {id(tensor) for _, tensor in self._adapter.named_tensors(owner)}
            parameters = self._adapter.parameters
            if cleared := [o for o in self.optimizers if own & set(map(id, parameters(o)))]:
                self._settle(cleared)
        elif owner in self.optimizers:
            self._settle([owner])

    def _settle(self, optimizers: Sequence[Any]) -> None:
        self.is_settled = True
        self.optimizers = [each for each in self.optimizers if each not in optimizers]
        if not self.optimizers:
            self.undo.close()
