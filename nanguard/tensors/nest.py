"""Finds the tensors in any nest of containers, models and optimizers, and names them."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections import UserDict, UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..base.errors import UnreadableError, quoted
from . import containers, frameworks, objects, optax
from .adapter import NO_ATTRIBUTES, Adapter, Attributes, Kind, Member, Node, Refusal, Role
from .adapter import join as join
from .foreign import arrays, plugin
from .search import GradientSearch, Search, open_opaque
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
        if isinstance(self.value, Refusal):
            raise UnreadableError(self.value.reason, self.name)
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


class _Level(NamedTuple):
    container: Any
    """It is held, so that no other object can take its id."""
    children: Iterator[Any]
    prefix: str
    role: Role
    fleeting: bool
    search: Search


def sampled(x: Any) -> tuple[Any, Callable[[], Iterator[Any]]]:
    """Gives what to walk in place of ``x``, and what yields some of its tensors afterwards."""
    seen = [x]

    def noting(items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            seen[0] = item
            yield item

    def tensors() -> Iterator[Any]:
        with contextlib.suppress(Exception):  # The walk itself has raised it.
            yield from (leaf.value for leaf in walk(seen[0], enter_iterators=False))

    return noting(x) if isinstance(x, Iterator) else x, tensors


def walk(x: Any, *, gradients: bool = False, enter_iterators: bool = True) -> Iterator[Leaf]:
    """Every leaf, depth first, and then the tensors that are held only in attributes.

    With ``gradients``, a model or an optimizer stands for those, and what is static is left out.
    """
    _require_content(x)
    if _is_code(x):
        yield Leaf("", x, None)
        return
    search = Search(gradients=gradients)
    everything = itertools.chain([("", x)], _found(search, gradients))
    levels = [_Level(None, everything, "", Role.PLAIN, False, search)]
    depth_of: dict[int, int] = {}
    # Once left, a container on a cycle is not entered again: a dense graph has too many paths.
    cyclic: dict[int, Any] = {}
    strings: list[str] | None = []  # Those seen before the first leaf.
    while levels:
        container, children, prefix, inherited, fleeting, search = levels[-1]
        is_stream = fleeting and isinstance(container, Iterator)
        for child in children:
            value, path = child[1], join(prefix, child[0])
            if value is None:
                continue
            role = (len(child) > 2 and child[2]) or inherited
            if id(value) in depth_of:
                cyclic.update((id(level[0]), level[0]) for level in levels[depth_of[id(value)] :])
            if (cyclic and id(value) in cyclic) or (
                not enter_iterators and isinstance(value, Iterator)
            ):
                continue
            kind = _classify(value, path, gradients)
            if kind is _PASSED_OVER:
                if strings is not None and isinstance(value, str):
                    strings.append(value)
                continue
            if not is_stream:
                search.met[id(value)] = value
            if not isinstance(kind, Node):
                strings = None
                if not isinstance(kind, Adapter):
                    yield Leaf(path, value, None, role)
                    continue
                yield Leaf(path, value, kind, role, fleeting and not kind.is_parameter(value))
                if gradients or not (attributes := kind.attributes(value)).members:
                    continue
                kind = Node((), list, attributes)
            if is_stream:  # An item is searched before the next is asked for, and then let go.
                search = Search(gradients=gradients)
                search.meet([value])
                levels.append(_Level(None, _found(search, gradients), "", role, True, search))
            if kind.attributes.members:
                search.add(path, kind.attributes, is_data=kind.is_data)
            depth_of[id(value)] = len(levels)
            streamed = fleeting or isinstance(value, Iterator)
            levels.append(_Level(value, iter(kind.children), path, role, streamed, search))
            break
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
    adapter = frameworks.adapter_for(type(tensor))
    is_one = adapter is not None and adapter.members(tensor) is None
    kind = adapter if is_one or _is_code(tensor) else _classify(tensor, "", gradients=False)
    if isinstance(kind, Node):
        raise TypeError(
            f"expected one tensor, not this {type(tensor).__name__}; "
            "nanguard.scan gives the figures of each tensor in it"
        )
    return Leaf("", tensor, kind if isinstance(kind, Adapter) else None)


def decoded(state: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """The dict itself, unless it holds packed codes that would pass for floats."""
    for adapter in frameworks.awake():
        state = adapter.decoded(state)
    return state


Rebuild = Callable[[Iterator[Any]], Any]


def flatten(x: Any) -> tuple[list[Leaf], Rebuild]:
    """The leaves as ``walk(gradients=True)`` finds them, and how to make a like nest of others."""
    _require_content(x)
    if _is_code(x):
        return [Leaf("", x, None)], next
    leaves: list[Leaf] = []
    return leaves, _flatten(x, "", leaves, {})


def _flatten(
    value: Any, name: str, leaves: list[Leaf], ancestors: dict[int, Any], role: Role = Role.PLAIN
) -> Rebuild:
    kind = _classify(value, name, gradients=True)
    if kind is _PASSED_OVER:
        return lambda _: value
    if not isinstance(kind, Node):
        leaves.append(Leaf(name, value, kind if isinstance(kind, Adapter) else None, role))
        return next
    if id(value) in ancestors:
        raise ValueError(f"the nest contains itself at {quoted(name)}, so it cannot be copied")
    ancestors[id(value)] = value
    first, children = len(leaves), list(kind.children)
    parts = [
        _flatten(child, join(name, key), leaves, ancestors, (own and own[0]) or role)
        for key, child, *own in children
    ]
    others: list[Member] = []
    if kind.attributes.members:
        search = Search(gradients=True)
        search.meet([*ancestors.values(), *(child[1] for child in children)])
        # A copy would keep an attribute that refers to a leaf, with the leaf's old values.
        search.meet(() if kind.is_copied else (leaf.value for leaf in leaves[first:]))
        search.add("", kind.attributes, is_data=True)
        others = list(_found(search, gradients=True))
    del ancestors[id(value)]
    for key, tensor, _ in others:
        adapter = frameworks.adapter_for(type(tensor)) or arrays.ADAPTER
        leaves.append(Leaf(join(name, key), tensor, adapter, Role.ATTRIBUTE))

    def rebuild(new: Iterator[Any]) -> Any:
        result = kind.rebuild([part(new) for part in parts])
        for key, tensor, _ in others:
            replacement = next(new)
            if key in objects.variables(value) and type(result) is type(value):
                object.__setattr__(result, key, replacement)
            elif replacement is not tensor:
                raise ValueError(f"{quoted(join(name, key))} cannot be replaced")
        return result

    return rebuild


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
    if depth >= _DEEPEST_PLAIN or frameworks.adapter_for(type(value)) is not None:
        return None
    if isinstance(value, (dict, UserDict)):
        return containers.mapping(value) if len(value) <= _LONGEST_PLAIN else None
    if isinstance(value, (list, tuple)):
        return containers.sequence(value) if len(value) <= _LONGEST_PLAIN else None
    if not (fields := objects.fields(value)) or plugin.adapter_for(type(value)) is not None:
        return None
    known = {id(getattr(value, field)) for field in fields}
    others = [m for m in objects.attributes(value, "", fields) if id(m.value) not in known]
    return containers.record(
        value, fields + [m.name for m in others if frameworks.is_tensor(m.value)]
    )


_DEEPEST_PLAIN, _LONGEST_PLAIN = 12, 4096
_PASSED_OVER = object()
_TEXT = (str, bytes, bytearray, UserString)
_LABELS = (type, np.dtype)


def _require_content(x: Any) -> None:
    """What is passed over inside a nest would, alone, leave nothing to check."""
    if isinstance(x, (str, os.PathLike)):
        raise TypeError(f"expected tensors, not {x!r}; to check a file, use nanguard.scan(path)")
    adapter = frameworks.adapter_for(type(x))
    if x is None or isinstance(x, _TEXT) or (adapter is not None and adapter.is_text(x)):
        what = "None" if x is None else f"{type(x).__name__} with no numbers in it"
        raise TypeError(f"expected tensors, not {what}")


def _is_code(x: Any) -> bool:
    """A function or a class may be part of a nest. Alone, it is a call that was forgotten."""
    if frameworks.adapter_for(type(x)) is not None:
        return False
    return isinstance(x, _LABELS) or (objects.is_function(x) and _open(x, "") is None)


def _classify(value: Any, name: str, gradients: bool) -> object:
    """A Node for a container, an Adapter for a tensor, ``_PASSED_OVER``, or ``None``."""
    if value is None or isinstance(value, _TEXT):
        return _PASSED_OVER
    if (adapter := frameworks.adapter_for(type(value))) is not None:
        return _of_framework(adapter, value, gradients)
    if isinstance(value, _LABELS):
        return _PASSED_OVER
    kind = _open(value, name)
    if kind is None and objects.is_function(value):
        held = [*objects.captured(value), *objects.attributes(value)]
        kind = Node((), lambda _: value, Attributes(held))
    elif kind is None and (hidden := open_opaque(value)) is not None:
        kind = Node((), lambda _: value, Attributes(list(hidden)), is_data=True)
    if not isinstance(kind, Node):
        return kind
    if not gradients:
        if optax.is_state(value):
            return kind._replace(children=optax.marked(kind.children))
        return kind._replace(children=decoded(value).items()) if isinstance(value, dict) else kind
    if kind.is_data:
        return kind
    return Node((child[:2] for child in kind.children), kind.rebuild)


def _of_framework(adapter: Adapter, value: Any, gradients: bool) -> object:
    members = adapter.gradients(value) if gradients else adapter.inner_tensors(value)
    if members is None:
        members = adapter.members(value)
    if members is None:
        return _PASSED_OVER if adapter.is_text(value) else adapter
    found = list(members)
    if gradients and adapter.kind(type(value)) is Kind.MODEL:
        found += GradientSearch(adapter, value).gradients()
    return Node(
        found,
        lambda new: {m.name: v for m, v in zip(found, new, strict=True)},
        NO_ATTRIBUTES if gradients else adapter.attributes(value),
    )


def _open(value: Any, name: str) -> Node | Adapter | None:
    """For an object that is no framework's own."""
    if isinstance(value, Mapping):
        return containers.mapping(value)
    if isinstance(value, (list, tuple)):
        return containers.sequence(value)
    if (adapter := plugin.adapter_for(type(value))) is not None:
        return adapter
    fields = objects.fields(value)
    # Only the framework knows which fields are static, and what its class holds beside them.
    if fields is not None and (node := _registered(value)) is not None:
        return node
    # A class may inherit from a dataclass that has no fields, and be something else entirely.
    if (not fields or not dataclasses.is_dataclass(value)) and arrays.ADAPTER.accepts(value):
        return arrays.ADAPTER
    if fields:
        return containers.record(value, fields)
    if isinstance(value, (Sequence, Set, ValuesView)):
        return containers.sequence(value)
    if isinstance(value, Iterator):
        return Node(_at_least_one(value, name), list, is_data=True)
    return _registered(value) if fields is None else containers.record(value, fields)


def _registered(value: Any) -> Node | None:
    return next(filter(None, (each.open_node(value) for each in frameworks.awake())), None)


def _found(search: Search, gradients: bool) -> Iterator[Member]:
    """Among gradients, an attribute matters only if it might be one too."""
    for member in search.found():
        if not gradients:
            yield member
        elif _might_be_gradient(member.value):
            yield member._replace(role=Role.ATTRIBUTE)


def _might_be_gradient(value: Any) -> bool:
    dtype = str(getattr(value, "dtype", "")).lower()
    return "float" in dtype or "complex" in dtype


def _at_least_one(items: Iterable[Any], name: str) -> Iterator[tuple[Any, Any]]:
    number = -1
    for number, item in enumerate(items):
        # As from named_parameters(). A label such as ("cat", image) reads as well this way.
        is_named = type(item) is tuple and len(item) == 2 and isinstance(item[0], str)
        yield (number, item) if not is_named else (item[0], containers.Named(item))
    if number < 0:
        raise ValueError(
            f"{quoted(name)} is an iterator that yielded nothing, so nothing was checked. "
            "Has it been used already?"
        )
