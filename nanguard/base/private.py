"""Finds the names that a framework does not promise to keep, and stands in for those it has lost.

Each framework's ``compat`` module lists its own. Importing one never fails: a missing name is
heard of only when something uses it.
"""

from __future__ import annotations

import contextlib
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

from .errors import warn

Function = Callable[..., Any]


class Unsupported(RuntimeError):
    """This version of a framework, or this use of it, lacks what a feature needs."""


class Missing:
    """Takes a lost name's place. A call warns once and goes to ``otherwise``, or else raises."""

    def __init__(self, message: str, otherwise: Function | None) -> None:
        self.message, self._otherwise = message, otherwise

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._otherwise is None:
            raise Unsupported(self.message)
        warn_once(self.message)
        return self._otherwise(*args, **kwargs)


class PrivateNames:
    """Those of one framework.

    ``lost`` ends the sentence "it has no such name, so ...". ``otherwise`` does what can still be
    done. With no ``lost`` it does as well as the name did, if more slowly, and nothing is said.
    """

    def __init__(self, *packages: str) -> None:
        """A framework may be published under several names."""
        self._packages = packages
        self.listed: list[str] = []

    def find(self, *paths: str, lost: str = "", otherwise: Any = None) -> Any:
        """The first that exists. Each is written as ``module:attribute.attribute``."""
        self.listed.append(paths[0])
        for path in paths:
            with contextlib.suppress(ImportError, AttributeError):
                return resolve(path)
        return self._stand_in(paths[0].replace(":", ".").removesuffix(".__get__"), lost, otherwise)

    def later(self, path: str, *, lost: str = "", otherwise: Any = None) -> Function:
        """A function in a module that is not to be imported until it is called."""
        self.listed.append(path)

        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                function = resolve(path)
            except (ImportError, AttributeError):
                function = self._stand_in(path.replace(":", "."), lost, otherwise)
            return function(*args, **kwargs)

        return call

    def attribute(
        self, path: str, *, lost: str = "", otherwise: Any = None, sample: object = None
    ) -> Function:
        """Reads ``Class.attribute`` of an instance. With a ``sample``, no Python code is run."""
        self.listed.append(path)
        name = path.rpartition(".")[2]
        if sample is not None:
            with contextlib.suppress(AttributeError):
                read(sample, name)
                return operator.attrgetter(name)

        def get(instance: Any) -> Any:
            try:
                return read(instance, name)
            except AttributeError:
                return self._stand_in(path, lost, otherwise)(instance)

        return get

    def message(self, name: str, lost: str) -> str:
        package = next(filter(sys.modules.get, self._packages), self._packages[0])
        version = getattr(sys.modules.get(package), "__version__", "(version unknown)")
        return f"{package} {version} has no {name}, so {lost}"

    def _stand_in(self, name: str, lost: str, otherwise: Any) -> Any:
        return Missing(self.message(name, lost), otherwise) if lost else otherwise


def resolve(path: str) -> Any:
    """As ``pkgutil.resolve_name``, which is too slow for a name that is used at each step."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    return operator.attrgetter(names)(found) if names else found


read: Callable[[Any, str], Any] = getattr
_said: set[str] = set()


def require(*names: Any) -> None:
    """For a feature that must not start without them."""
    for name in names:
        if isinstance(name, Missing):
            raise Unsupported(name.message)


def warn_once(message: str) -> None:
    if message not in _said:
        _said.add(message)
        warn(message)


def always(value: Any) -> Function:
    return lambda *args, **kwargs: value
