"""Temporary changes to other people's objects, which come out again whatever happens.

A Ctrl-C can arrive between any two lines. So the way back is noted before a change is made, and
does no harm if it is taken twice, or if the change was never made.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Self

_MISSING = object()


class Undo:
    """As an ``ExitStack``, but a step that is interrupted is taken again."""

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[..., object], tuple[Any, ...]]] = []

    def add(self, function: Callable[..., object], *args: Any) -> None:
        self._steps.append((function, args))

    def enter(self, context: AbstractContextManager[Any]) -> None:
        """Here and in ``register``, the way back exists only once the change has been made."""
        step = context.__exit__, (None, None, None)
        context.__enter__()
        self._steps.append(step)

    def register(self, register: Callable[[Any], Any], hook: Callable[..., Any]) -> None:
        """For a framework's function that takes a hook, and gives a handle that can remove it."""
        self._steps.append((register(hook).remove, ()))

    def part(self) -> Undo:
        """One that can be closed early, and is closed with this one at the latest."""
        part = Undo()
        self.add(part.close)
        return part

    def close(self) -> None:
        steps = self._steps
        try:
            while steps:
                function, args = steps[-1]
                try:
                    function(*args)
                except Exception:
                    del steps[-1]
                    raise
                del steps[-1]
        finally:
            if steps:
                self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_nested: ContextVar[tuple[_Nested, ...]] = ContextVar("nested", default=())


class _Nested:
    def __init__(self, context: AbstractContextManager[Any]) -> None:
        self.contexts, self.is_over = [context], False

    def end(self) -> None:
        self.is_over = True
        if self not in _nested.get():
            self._exit()
        while (entered := _nested.get()) and entered[-1].is_over:
            entered[-1]._exit()
            _nested.set(entered[:-1])

    def _exit(self) -> None:
        while self.contexts:
            self.contexts.pop().__exit__(None, None, None)


def enter_nested(undo: Undo, context: AbstractContextManager[Any]) -> None:
    """For one that puts back what it found. Its exit waits for those that were entered later."""
    own = _Nested(context)
    step = own.end, ()
    context.__enter__()
    undo._steps.append(step)
    _nested.set((*_nested.get(), own))


class Shared:
    """Changes that are made for their first user, and taken back after their last."""

    def __init__(self, install: Callable[[Undo], None]) -> None:
        self._install, self._undo, self._lock = install, Undo(), threading.RLock()
        self._users: set[Undo] = set()
        self._is_installed = False

    def __call__(self, undo: Undo) -> None:
        undo.add(self._release, undo)
        with self._lock:
            self._users.add(undo)
            if not self._is_installed:
                self._install(self._undo)
                self._is_installed = True

    def _release(self, user: Undo) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._is_installed = False
                self._undo.close()


_lock = threading.RLock()
_live: dict[int, list[Any]] = {}
"""For each patch: its owner, its name, what was there before, and what took its place."""

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


def replace(undo: Undo, owner: Any, name: str, replacement: Any) -> None:
    """Patches may come out in any order."""
    with _lock:
        patch = [owner, name, vars(owner).get(name, _MISSING), replacement]
        undo.add(_restore, patch)
        _live[id(patch)] = patch
        setattr(owner, name, replacement)


def _restore(*patches: list[Any]) -> None:
    with _lock:
        for patch in patches:
            owner, name, before, replacement = patch
            if vars(owner).get(name) is replacement:
                delattr(owner, name) if before is _MISSING else setattr(owner, name, before)
            else:  # It has been wrapped again. If that was by us, the later patch takes both out.
                for later in _live.values():
                    if later[0] is owner and later[1] == name and later[2] is replacement:
                        later[2] = before
            _live.pop(id(patch), None)


class Wrappers:
    """As ``replace``, for functions that are wrapped at every step.

    A wrapper is made again only if its function has changed.
    """

    def __init__(self, places: Iterable[tuple[Any, str, Callable[[Any], Any]]]) -> None:
        """Each is an owner, a name, and what makes the wrapper."""
        self._places: list[list[Any]] = [[*each, _MISSING, None] for each in places]
        """With the function that was last wrapped, and its wrapper."""

    def __call__(self, undo: Undo) -> None:
        patches = []
        with _lock:
            for place in self._places:
                owner, name, wrap, known, wrapper = place
                if (function := getattr(owner, name)) != known:
                    place[3:] = function, (wrapper := wrap(function))
                patches.append([owner, name, vars(owner).get(name, _MISSING), wrapper])
            undo.add(_restore, *patches)
            for patch in patches:
                _live[id(patch)] = patch
                setattr(patch[0], patch[1], patch[3])


def replace_all(undo: Undo, module: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Many functions of a module at once, leaving alone any that someone else has replaced."""
    undo.add(_swap, vars(module), new, old)
    _swap(vars(module), old, new)


def _swap(names: dict[str, Any], old: dict[str, Any], new: dict[str, Any]) -> None:
    names.update({name: new[name] for name, value in old.items() if names.get(name) is value})


def append(undo: Undo, items: list[Any], item: object) -> None:
    undo.add(_remove, items, item)
    items.append(item)


def _remove(items: list[Any], item: object) -> None:
    if item in items:
        items.remove(item)


def family(cls: type) -> dict[type, None]:
    """A class and all that derive from it, each once."""
    found = [cls]
    for each in found:
        found += each.__subclasses__()
    return dict.fromkeys(found)


def definers(cls: type, name: str) -> list[type]:
    """Those of its family that define a method."""
    return [each for each in family(cls) if name in vars(each)]
