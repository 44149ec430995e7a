"""The largest magnitude in each layer of a model."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..base import listeners
from ..base.failures import optional
from ..base.patching import Undo
from ..checks import scan
from ..report.events import LogFile
from ..report.render.summary import is_float, largest
from ..tensors import nest
from ..training.model_state import ModelState
from ..training.state import TrainState

_optional = optional("a layer's magnitude could not be measured")


class Outputs:
    """``largest`` has each layer's, over the finite values, with inner layers before outer."""

    def __init__(self, undo: Undo, train: TrainState[Any]) -> None:
        self.largest: dict[str, float] = {}
        # A hook would make a compiled model compile again, and into other kernels.
        if not isinstance(train, ModelState) or train.is_compiled:
            return
        self._tensor = train.adapter.tensor
        modules = list(train.modules())
        for path, module in modules[1:] or modules:
            name = path or type(module).__name__
            train.adapter.on_output(undo, module, functools.partial(self._saw, name))

    @_optional
    def _saw(self, name: str, output: Any) -> None:
        if listeners.is_replaying():
            return
        # The first only: the others are caches, and masks that hold the least number there is.
        leaves = (value for _, value in nest.plain_leaves(output))
        first = next((value for value in leaves if isinstance(value, self._tensor)), None)
        for size in _magnitudes({name: first}).values():
            self.largest[name] = max(size, self.largest.get(name, 0.0))


class LayerLog(listeners.Listener):
    """Logs the outputs, gradients and weights of one call."""

    def __init__(self, undo: Undo, train: TrainState[Any], step: int, file: LogFile) -> None:
        self._train, self.optimizers = train, train.optimizers
        self._outputs, self._is_unmeasured = Outputs(undo, train).largest, False
        self._gradients: dict[str, float] = {}
        undo.add(self._write, file, step)
        listeners.listen(undo, self)

    def before_backward(self, losses: Sequence[Any]) -> None:
        self._is_unmeasured = True

    def allows_step(self, optimizer: Any, scaler: Any) -> bool:
        self._measure([optimizer])
        return True

    @_optional
    def finish(self, result: Any) -> None:
        if not isinstance(self._train, ModelState):
            self._outputs = _magnitudes({"result": result})
        elif self._is_unmeasured:
            self._measure(self.optimizers)

    @_optional
    def _measure(self, optimizers: Sequence[Any]) -> None:
        named, self._is_unmeasured = self._train.gradients(optimizers).items(), False
        self._gradients |= _by_layer((name.removesuffix(".grad"), each) for name, each in named)

    @_optional
    def _write(self, file: LogFile, step: int) -> None:
        weights = {}
        if isinstance(train := self._train, ModelState):
            names = train.names()
            weights = _by_layer((names[id(p)], p) for p in train.all_parameters())
        sizes = {"outputs": self._outputs, "gradients": self._gradients, "weights": weights}
        file.record("layers", step=step, **sizes)
        file.close()  # So that a guard needs no closing.


def _magnitudes(tensors: Mapping[str, Any]) -> dict[str, float]:
    return {name: largest(s) for name, s in scan(tensors).items() if is_float(s) and s.numel}


def _by_layer(tensors: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """For tensors that are named as parameters are."""
    layers: dict[str, float] = {}
    for name, size in _magnitudes(dict(tensors)).items():
        layer = name.rpartition(".")[0] or name
        layers[layer] = max(size, layers.get(layer, 0.0))
    return layers
