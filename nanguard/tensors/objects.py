"""What a Python object or a function holds, found without running any of its code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from .adapter import Member, Role, join

ATOMS = frozenset((type(None), bool, int, float, complex, str, bytes, type))
"""The commonest classes of attributes, none of which holds a tensor."""

_FUNCTIONS = (
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    functools.partial,
)


def variables(obj: Any) -> dict[str, Any]:
    """Its ``__dict__`` and its slots. No property and no ``__getattr__`` is called."""
    try:
        found = object.__getattribute__(obj, "__dict__")
    except (AttributeError, TypeError):
        found = {}
    if type(found) is not dict:  # As in a dict that is its own __dict__.
        found = dict(dict.items(found)) if isinstance(found, dict) else {}
    if slots := _slots(type(obj)):
        found = dict(found)
        for slot in slots:
            with contextlib.suppress(AttributeError):  # It was never set.
                found[slot.__name__] = slot.__get__(obj)
    return found


def attributes(obj: Any, prefix: str = "", without: Container[str] = ()) -> list[Member]:
    """Those that might hold a tensor."""
    return [
        Member(join(prefix, name), value)
        for name, value in variables(obj).items()
        if name not in without and type(value) not in ATOMS
    ]


def hook_names(layer: Any) -> list[str]:
    """Of the dicts in which torch's and Paddle's layers keep their forward hooks."""
    return [name for name in variables(layer) if "forward" in name and name.endswith("_hooks")]


def hooks(layer: Any, prefix: str, names: Iterable[str]) -> list[Member]:
    own = vars(layer)
    found = [hook for name in names if own.get(name) for hook in own[name].values()]
    return [Member(join(prefix, f"hooks.{n}"), hook, Role.HOOKED) for n, hook in enumerate(found)]


def public(obj: Any) -> list[Member]:
    """For a tensor or a container, whose private attributes are where it keeps its own values."""
    return [member for member in attributes(obj) if not member.name.startswith("_")]


def fields(obj: Any) -> list[str] | None:
    """The names of those that are set, if it is an instance of a dataclass or an attrs class."""
    declared: Any = getattr(type(obj), "__attrs_attrs__", None)
    if declared is None and dataclasses.is_dataclass(type(obj)):
        declared = dataclasses.fields(obj)
    return None if declared is None else [f.name for f in declared if hasattr(obj, f.name)]


def is_function(obj: Any) -> bool:
    """Also one that ``jax.jit`` or any other decorator has wrapped in an object."""
    if issubclass(type(obj), _FUNCTIONS):
        return True
    return callable(obj) and (type(obj).__name__ == "ufunc" or "__wrapped__" in variables(obj))


def captured(function: Any) -> Iterator[Member]:
    """What a function was bound to, or closes over. Global variables are not its own."""
    cls = type(function)
    if cls is types.FunctionType:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The cell is empty.
                yield Member(name, cell.cell_contents)
        positional = reversed(code.co_varnames[: code.co_argcount])
        yield from map(Member, positional, reversed(function.__defaults__ or ()))
        yield from (Member(*item) for item in (function.__kwdefaults__ or {}).items())
    elif issubclass(cls, functools.partial):
        yield Member("func", function.func)
        yield Member("args", function.args)
        yield Member("keywords", function.keywords)
    elif cls is types.MethodType:
        yield Member("self", function.__self__)
        yield Member("", function.__func__)
    elif cls is types.BuiltinFunctionType:
        yield Member("self", function.__self__)
    yield Member("", variables(function).get("__wrapped__"))


def _find_slots(cls: type) -> tuple[Any, ...]:
    return tuple(
        each
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for each in vars(base).values()
        if type(each) is types.MemberDescriptorType
    )


_slots: Callable[[type], tuple[Any, ...]] = functools.lru_cache(maxsize=1024)(_find_slots)
