"""The largest magnitude that each layer of a model puts out."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping
from typing import Any

from ..checks import scan
from ..report.render.summary import is_float, largest
from ..tensors import nest
from ..training import events
from ..training.model_state import Subject


class Outputs:
    """``largest`` has each layer's, over the finite values, with inner layers before outer."""

    def __init__(self, subject: Subject, undo: contextlib.ExitStack) -> None:
        self.largest: dict[str, float] = {}
        # A hook would make a compiled model compile again, and into other kernels.
        if subject.kit is None or subject.is_compiled:
            return
        self._tensor = subject.kit.tensor
        modules = list(subject.modules())
        for path, module in modules[1:] or modules:
            name = path or type(module).__name__
            undo.callback(subject.kit.on_output(module, functools.partial(self._saw, name)))

    def _saw(self, name: str, output: Any) -> None:
        if events.is_replaying():
            return
        # The first only: the others are caches, and masks that hold the least number there is.
        leaves = (value for _, value in nest.plain_leaves(output))
        first = next((value for value in leaves if isinstance(value, self._tensor)), None)
        for size in magnitudes({name: first}).values():
            self.largest[name] = max(size, self.largest.get(name, 0.0))


def magnitudes(tensors: Mapping[str, Any]) -> dict[str, float]:
    return {name: largest(s) for name, s in scan(tensors).items() if is_float(s) and s.numel}


def by_layer(tensors: Iterable[tuple[str, Any]]) -> dict[str, float]:
    """For tensors that are named as parameters are."""
    layers: dict[str, float] = {}
    for name, size in magnitudes(dict(tensors)).items():
        layer = name.rpartition(".")[0] or name
        layers[layer] = max(size, layers.get(layer, 0.0))
    return layers
