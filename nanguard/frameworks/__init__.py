"""Finds the adapter for an object. An adapter wakes only once its framework has been imported."""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator

from .. import forks
from .base import Adapter

_FRAMEWORKS = {
    "numpy": "numpy",
    "torch": "torch.adapter",
    "jax": "jax.adapter",
    "paddle": "paddle.adapter",
    "pandas": "pandas",
    "polars": "polars",
    "pyarrow": "arrow",
    "scipy.sparse": "scipy",
    "transformers": "transformers.adapter",
    "dask": "dask",
}
"""The name of each framework's module, and of its adapter's module here."""

_RANK_VARIABLES = [("RANK", "WORLD_SIZE"), ("PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM")]


def awake() -> Iterator[Adapter]:
    for name in _FRAMEWORKS:
        if sys.modules.get(name) is not None:
            yield _adapter(name)


@functools.cache
@forks.held_off()
def _adapter(name: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"{__name__}.{_FRAMEWORKS[name]}").ADAPTER
    return adapter


def _owner(cls: type) -> Adapter | None:
    return next((adapter for adapter in awake() if adapter.owns(cls)), None)


adapter_for: Callable[[type], Adapter | None] = functools.lru_cache(maxsize=1024)(_owner)
"""The adapter of the framework that a class belongs to."""


def name_of(adapter: Adapter) -> str:
    """Its framework's. Incident dumps store it."""
    return next(name for name in _FRAMEWORKS if sys.modules.get(name) and _adapter(name) is adapter)


def is_tensor(value: object) -> bool:
    adapter = adapter_for(type(value))
    return adapter is not None and adapter.has_rows and hasattr(value, "shape")


def rank() -> int | None:
    """This process's rank, in a distributed run."""
    for adapter in awake():
        if (number := adapter.rank()) is not None:
            return number
    # Launchers set these before the process group exists.
    for variable, size in _RANK_VARIABLES:
        if os.environ.get(variable, "").isdecimal() and os.environ.get(size, "1") != "1":
            return int(os.environ[variable])
    return None
