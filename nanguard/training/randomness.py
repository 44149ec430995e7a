"""The state of the global random number generators, as plain data and arrays."""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base import framework_table
from . import adapter as adapters

_TWISTER_BYTES = 625 * 4
_last_numpy: list[tuple[bytes, Any]] = [(b"", None)]


def capture(own: adapters.TrainingAdapter | None) -> dict[str, Any]:
    """With no framework of its own, a step may use any."""
    state = {each.name: each.random_state() for each in ([own] if own else adapters.awake())}
    state["python"] = random.getstate()
    if "numpy.random" in sys.modules:
        state["numpy"] = _numpy_state()
    return state


def restore(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    for name in state.keys() & framework_table.having("training"):
        adapters.named(name).set_random_state(state[name])


def _numpy_state() -> Any:
    """``get_state`` takes 0.1 ms, and most steps draw nothing from NumPy."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined]
    if not isinstance(generator, np.random.MT19937):
        return np.random.get_state(legacy=False)
    raw = ctypes.string_at(generator.ctypes.state_address, _TWISTER_BYTES)
    seen, state = _last_numpy[0]
    if raw != seen or state["has_gauss"]:  # A spare normal value is used up without a draw.
        state = np.random.get_state(legacy=False)
        _last_numpy[0] = raw, state
    return state
