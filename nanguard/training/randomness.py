"""The state of random number generators. That of the global ones is plain data and arrays."""

from __future__ import annotations

import ctypes
import random
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..base import framework_table
from ..base.patching import Undo
from . import adapter as adapters

_GENERATORS = (
    *("random.Random", "numpy.random.Generator", "numpy.random.RandomState"),
    "torch.Generator",
)
_TWISTER_BYTES = 625 * 4


def capture(own: adapters.TrainingAdapter | None) -> dict[str, Any]:
    """With no framework of its own, a step may use any."""
    state = {}
    for each in [own] if own else adapters.awake():
        state[each.name] = each.random_state()
    state["python"] = _python_state()
    if "numpy.random" in sys.modules:
        state["numpy"] = _numpy_state()
    return state


def restore(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])
    for name in state.keys() & framework_table.having("training"):
        adapters.named(name).set_random_state(state[name])


def is_generator(value: Any) -> bool:
    return _kind_of(value) is not None


def keep(undo: Undo, value: Any) -> None:
    """If it is a generator of the program's own, its state is put back when ``undo`` closes."""
    if (kind := _kind_of(value)) == "numpy.random.Generator":
        undo.add(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif kind == "random.Random":
        undo.add(value.setstate, value.getstate())
    elif kind is not None:
        undo.add(value.set_state, value.get_state())


def _kind_of(value: Any) -> str | None:
    for kind in _GENERATORS:
        module, _, name = kind.rpartition(".")
        if type(value) is getattr(sys.modules.get(module), name, None):
            return kind
    return None


class _Twister:
    """The last state that was taken of a Mersenne Twister.

    To take one costs far more than to compare its memory, and most steps draw nothing from it.
    """

    def __init__(self, generator: Any, address: int, size: int) -> None:
        self.generator = generator
        self.memory: Any = (ctypes.c_char * size).from_address(address)
        self.last: tuple[bytes, Any] = b"", None


def _of_python() -> _Twister | None:
    """In CPython, its words are all that the C class adds to an object."""
    generator: Any = getattr(random.getstate, "__self__", None)
    if sys.implementation.name != "cpython" or type(generator) is not random.Random:
        return None
    start, end = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    is_inside = end - start >= _TWISTER_BYTES
    return _Twister(generator, id(generator) + start, end - start) if is_inside else None


_python, _numpy = _of_python(), _Twister(None, 0, 0)


def _python_state() -> Any:
    if _python is None:
        return random.getstate()
    seen, state = _python.last
    if not seen.startswith(_python.memory) or state[2] is not _python.generator.gauss_next:
        _python.last = _, state = _python.memory.raw, random.getstate()
    return state


def _numpy_state() -> Any:
    global _numpy
    own, generator = _numpy, np.random.get_bit_generator()  # type: ignore[attr-defined]
    if generator is not own.generator:
        if not isinstance(generator, np.random.MT19937):
            return np.random.get_state(legacy=False)
        _numpy = own = _Twister(generator, generator.ctypes.state_address, _TWISTER_BYTES)
    seen, state = own.last
    # A spare normal value is used up without a draw.
    if not seen.startswith(own.memory) or state["has_gauss"]:
        own.last = _, state = own.memory.raw, np.random.get_state(legacy=False)
    return state
