"""Finds the tensors in any nest of containers, models and optimizers, and names them."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
from collections import UserDict, UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, NamedTuple, TypeVar

from . import frameworks
from .errors import UnreadableError, quoted
from .frameworks import foreign, plugin
from .frameworks.base import Adapter, Node, Role
from .views import View

T = TypeVar("T")


class Leaf(NamedTuple):
    """A tensor, a number, or an object that is neither."""

    name: str
    value: Any
    adapter: Adapter | None
    role: Role = Role.PLAIN
    fleeting: bool = False
    """It came from an iterator, which may overwrite it to make the next item."""

    def require_adapter(self) -> Adapter:
        if self.adapter is None:
            kind = type(self.value)
            raise UnreadableError(
                f"{kind.__module__}.{kind.__qualname__} is not a tensor, a number, a container, "
                f"a model or an optimizer{plugin.broken_note()}".removeprefix("builtins."),
                self.name,
            )
        return self.adapter

    def view(self) -> View:
        return self.ask(self.require_adapter().view)

    def ask(self, method: Callable[..., T], *args: Any) -> T:
        """Calls an adapter's method on the value, and adds the name to its error."""
        try:
            return method(self.value, *args)
        except UnreadableError as error:
            raise UnreadableError(error.reason, self.name) from error.__cause__


def join(prefix: str, key: object) -> str:
    return f"{prefix}.{key}" if prefix and key != "" else prefix or str(key)


def walk(x: Any, *, gradients: bool = False, enter_iterators: bool = True) -> Iterator[Leaf]:
    """Every leaf, depth first. With ``gradients``, a model or optimizer stands for those."""
    _require_content(x)
    # Each level holds its container, so that no other object can take its id.
    levels: list[tuple[Any, Iterator[Any], str, Role, bool]] = [
        (None, iter([("", x)]), "", Role.PLAIN, False)
    ]
    depth_of: dict[int, int] = {}
    # Once left, a container on a cycle is not entered again: a dense graph has too many paths.
    cyclic: dict[int, Any] = {}
    strings: list[str] | None = []  # Those seen before the first leaf.
    while levels:
        container, children, prefix, inherited, fleeting = levels[-1]
        for child in children:
            value, path = child[1], join(prefix, child[0])
            role = child[2] if len(child) > 2 else inherited
            if id(value) in depth_of:
                cyclic.update((id(level[0]), level[0]) for level in levels[depth_of[id(value)] :])
            if (cyclic and id(value) in cyclic) or (
                not enter_iterators and isinstance(value, Iterator)
            ):
                continue
            kind = _classify(value, path, gradients)
            if isinstance(kind, Node):
                depth_of[id(value)] = len(levels)
                streamed = fleeting or isinstance(value, Iterator)
                levels.append((value, iter(kind.children), path, role, streamed))
                break
            if kind is _PASSED_OVER:
                if strings is not None and isinstance(value, str):
                    strings.append(value)
                continue
            strings = None
            if isinstance(kind, Adapter):
                yield Leaf(path, value, kind, role, fleeting and not kind.is_parameter(value))
            else:
                yield Leaf(path, value, None, role)
        else:
            levels.pop()
            depth_of.pop(id(container), None)
    for string in strings or () if enter_iterators else ():
        if os.path.lexists(string):
            raise TypeError(
                f"expected tensors, and found only strings such as the path {string!r}; "
                "to check files, pass nanguard.scan a plain list of paths"
            )


def single(tensor: Any) -> Leaf:
    """For a function that takes one tensor and no nest."""
    _require_content(tensor)
    kind = _classify(tensor, "", gradients=False)
    if isinstance(kind, Node):
        raise TypeError(
            f"expected one tensor, not this {type(tensor).__name__}; "
            "nanguard.scan gives the figures of each tensor in it"
        )
    return Leaf("", tensor, kind if isinstance(kind, Adapter) else None)


Rebuild = Callable[[Iterator[Any]], Any]


def flatten(x: Any) -> tuple[list[Leaf], Rebuild]:
    """The leaves as ``walk(gradients=True)`` finds them, and how to make a like nest of others."""
    _require_content(x)
    leaves: list[Leaf] = []
    return leaves, _flatten(x, "", leaves, set())


def _flatten(value: Any, name: str, leaves: list[Leaf], ancestors: set[int]) -> Rebuild:
    kind = _classify(value, name, gradients=True)
    if kind is _PASSED_OVER:
        return lambda _: value
    if not isinstance(kind, Node):
        leaves.append(Leaf(name, value, kind if isinstance(kind, Adapter) else None))
        return next
    if id(value) in ancestors:
        raise ValueError(f"the nest contains itself at {quoted(name)}, so it cannot be copied")
    ancestors.add(id(value))
    parts = [_flatten(child[1], join(name, child[0]), leaves, ancestors) for child in kind.children]
    ancestors.remove(id(value))
    return lambda new: kind.rebuild([part(new) for part in parts])


def plain_leaves(x: Any, name: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Whatever is inside dicts, lists, tuples and dataclasses. No other object is opened."""
    if (node := _plain_node(x, depth)) is None:
        yield name, x
    else:
        for key, value in node.children:
            yield from plain_leaves(value, join(name, key), depth + 1)


def mapped(x: Any, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A like nest, with ``change`` applied to each of its ``plain_leaves``."""
    if (node := _plain_node(x, depth)) is None:
        return change(x)
    return node.rebuild([mapped(value, change, depth + 1) for _, value in node.children])


def _plain_node(value: Any, depth: int) -> Node | None:
    """One that is too deep may be a cycle, and one that is too long is a data set."""
    if isinstance(value, (dict, list, tuple, UserDict)):
        is_plain = len(value) <= _LONGEST_PLAIN
    elif frameworks.adapter_for(type(value)) is not None:
        return None
    else:
        is_plain = dataclasses.is_dataclass(value)
    node = _classify(value, "", gradients=False) if is_plain and depth < _DEEPEST_PLAIN else None
    return node if isinstance(node, Node) else None


_DEEPEST_PLAIN, _LONGEST_PLAIN = 12, 4096
_PASSED_OVER = object()
_TEXT = (str, bytes, bytearray, UserString)


def _require_content(x: Any) -> None:
    """What is passed over inside a nest would, alone, leave nothing to check."""
    if isinstance(x, (str, os.PathLike)):
        raise TypeError(f"expected tensors, not {x!r}; to check a file, use nanguard.scan(path)")
    adapter = frameworks.adapter_for(type(x))
    if x is None or isinstance(x, _TEXT) or (adapter is not None and adapter.is_text(x)):
        what = "None" if x is None else f"{type(x).__name__} with no numbers in it"
        raise TypeError(f"expected tensors, not {what}")


def _classify(value: Any, name: str, gradients: bool) -> object:
    """A Node for a container, an Adapter for a tensor, ``_PASSED_OVER``, or ``None``."""
    if value is None or isinstance(value, _TEXT):
        return _PASSED_OVER
    adapter = frameworks.adapter_for(type(value))
    if adapter is not None:
        members = adapter.gradients(value) if gradients else None
        if members is None:
            members = adapter.members(value)
        if members is None:
            return _PASSED_OVER if adapter.is_text(value) else adapter
        found = list(members)
        return Node(found, lambda new: {m.name: v for m, v in zip(found, new, strict=True)})
    if isinstance(value, Mapping):
        return Node(value.items(), functools.partial(_like_mapping, value))
    if isinstance(value, (list, tuple)):
        keys = getattr(value, "_fields", None)
        children = zip(keys, value, strict=False) if keys else enumerate(value)
        return Node(children, functools.partial(_like_sequence, value))
    if (adapter := plugin.adapter_for(type(value))) is not None:
        return adapter
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        named = ((field, getattr(value, field)) for field in fields)
        return Node(named, functools.partial(_like_dataclass, value, fields))
    if foreign.ADAPTER.accepts(value):
        return foreign.ADAPTER
    if isinstance(value, (Sequence, Set, ValuesView)):
        return Node(enumerate(value), functools.partial(_like_sequence, value))
    if isinstance(value, Iterator):
        return Node(_at_least_one(value, name), list)
    return next(filter(None, (each.open_node(value) for each in frameworks.awake())), None)


def _at_least_one(items: Iterable[Any], name: str) -> Iterator[tuple[Any, Any]]:
    number = -1
    for number, item in enumerate(items):
        # As from named_parameters(). A label such as ("cat", image) reads as well this way.
        is_named = type(item) is tuple and len(item) == 2 and isinstance(item[0], str)
        yield (number, item) if not is_named else (item[0], _Named(item))
    if number < 0:
        raise ValueError(
            f"{quoted(name)} is an iterator that yielded nothing, so nothing was checked. "
            "Has it been used already?"
        )


class _Named(tuple[str, Any]):
    """A pair whose value goes by the name beside it, with nothing added."""

    _fields = ("", "")


def _like_mapping(old: Mapping[Any, Any], values: list[Any]) -> Any:
    items = dict(zip(old, values, strict=True))
    if type(old) is not dict:
        with contextlib.suppress(TypeError, ValueError):
            if not isinstance(old, dict):
                return type(old)(items)  # type: ignore[call-arg]
            new = copy.copy(old)
            for key, value in items.items():
                new[key] = value
            return new
    return items


def _like_sequence(old: Any, values: list[Any]) -> Any:
    if isinstance(old, _Named):
        return tuple(values)
    if isinstance(old, Sequence):
        with contextlib.suppress(TypeError):
            make: Any = getattr(old, "_make", type(old))
            return make(values)
    return values


def _like_dataclass(old: Any, fields: list[str], values: list[Any]) -> Any:
    new = copy.copy(old)
    for field, value in zip(fields, values, strict=True):
        object.__setattr__(new, field, value)  # It may be frozen.
    return new
