"""Opens Python's own containers, dataclasses and attrs classes, and makes others like them."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from . import objects
from .adapter import NO_ATTRIBUTES, Attributes, Member, Node, Role

_BUILT_IN = (dict, list, tuple, set, frozenset, collections.deque)
_INEXACT = (float, complex, np.inexact)


class Named(tuple[str, Any]):
    """A pair whose value goes by the name beside it, with nothing added."""

    _fields = ("", "")


def mapping(value: Mapping[Any, Any]) -> Node:
    rebuild = functools.partial(_like_mapping, value)
    return Node(value.items(), rebuild, _attributes(value), True, isinstance(value, dict))


def sequence(value: Collection[Any]) -> Node:
    keys = getattr(value, "_fields", None) if isinstance(value, (list, tuple)) else None
    children = zip(keys, value, strict=False) if keys else enumerate(value)
    return Node(children, functools.partial(_like_sequence, value), _attributes(value), True)


def record(value: Any, fields: Sequence[str]) -> Node:
    """Only ``fields`` are its children."""
    children = [(field, getattr(value, field)) for field in fields]
    others = [
        Member(name, each, Role.NUMBER if issubclass(type(each), _INEXACT) else None)
        for name, each in objects.variables(value).items()
        if name not in fields
    ]
    rebuild = functools.partial(_like_record, value, fields)
    return Node(children, rebuild, Attributes(others), True, True)


def _attributes(container: Any) -> Attributes:
    cls = type(container)
    if cls in _BUILT_IN or cls is collections.ChainMap:
        return NO_ATTRIBUTES
    if not issubclass(cls, _BUILT_IN):
        return Attributes(objects.public(container))
    # A state dict has the version of each module there.
    versions = ("_metadata",) if cls is collections.OrderedDict else ()
    return Attributes(objects.attributes(container, "", versions))


def _like_mapping(old: Mapping[Any, Any], values: list[Any]) -> Any:
    items = dict(zip(old, values, strict=True))
    if type(old) is not dict:
        with contextlib.suppress(TypeError, ValueError):
            if not isinstance(old, dict):
                return type(old)(items)  # type: ignore[call-arg]
            new = copy.copy(old)
            for key, value in items.items():
                new[key] = value
            return _with_aliases(new, list(old.values()), values)
    return items


def _like_sequence(old: Any, values: list[Any]) -> Any:
    if isinstance(old, Named):
        return tuple(values)
    if isinstance(old, Sequence):
        with contextlib.suppress(TypeError):
            make: Any = getattr(old, "_make", type(old))
            return make(values)
    return values


def _like_record(old: Any, fields: Sequence[str], values: list[Any]) -> Any:
    new = _with_aliases(copy.copy(old), [getattr(old, field) for field in fields], values)
    for field, value in zip(fields, values, strict=True):
        object.__setattr__(new, field, value)  # It may be frozen.
    return new


def _with_aliases(new: Any, before: list[Any], after: list[Any]) -> Any:
    """An attribute that was another name for a child is one for the child's replacement."""
    if aliases := objects.attributes(new):
        replacements = dict(zip(map(id, before), after, strict=True))
        for name, value, _ in aliases:
            if id(value) in replacements:
                object.__setattr__(new, name, replacements[id(value)])
    return new
