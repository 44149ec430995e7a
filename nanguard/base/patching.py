"""Temporary changes to other libraries, shared by the traces that are running."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..tracing.session import Session

_MISSING = object()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Session] = []


local = _PerThread()


def _stop_in_child() -> None:
    """A data-loader worker is not part of the trace."""
    for session in local.sessions:
        session.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_stop_in_child)


def current() -> Session | None:
    """The innermost trace of this thread."""
    return local.sessions[-1] if local.sessions and local.sessions[-1].is_open else None


def shared(install: Callable[[contextlib.ExitStack], None]) -> Callable[[], Any]:
    """A context that installs something for its first user, and removes it after its last."""
    lock, undo, users = threading.RLock(), contextlib.ExitStack(), [0]

    @contextlib.contextmanager
    def use() -> Iterator[None]:
        with lock:
            if not users[0]:
                with contextlib.ExitStack() as stack:
                    install(stack)
                    undo.push(stack.pop_all())
            users[0] += 1
        try:
            yield
        finally:
            with lock:
                users[0] -= 1
                if not users[0]:
                    undo.close()

    return use


def wrap(
    undo: contextlib.ExitStack,
    owner: Any,
    name: str,
    tracer: str | None,
    around: Callable[..., Any],
) -> None:
    """Has ``around(tracer, original, *args)`` called in place of a function, in traced threads.

    With no tracer's name, its first argument is the session.
    """
    replace(undo, owner, name, wrapped(getattr(owner, name), tracer, around))


def replace(undo: contextlib.ExitStack, owner: Any, name: str, wrapper: Any) -> None:
    own = vars(owner).get(name, _MISSING)

    def restore() -> None:
        if vars(owner).get(name) is wrapper:  # Or else it has been wrapped again, and ours is idle.
            delattr(owner, name) if own is _MISSING else setattr(owner, name, own)

    setattr(owner, name, wrapper)
    undo.callback(restore)


def wrapped(original: Any, tracer: str | None, around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        session = current()
        first = session if tracer is None or session is None else session.tracers.get(tracer)
        return (
            original(*args, **kwargs) if first is None else around(first, original, *args, **kwargs)
        )

    return wrapper


def family(cls: type) -> set[type]:
    """The class, and all that derive from it."""
    return {cls}.union(*map(family, cls.__subclasses__()))


def swap(module: Any, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Many functions of a module at once, leaving alone any that someone else has replaced."""
    names = vars(module)
    names.update({name: new[name] for name, value in old.items() if names.get(name) is value})


def is_pool_thread(thread: threading.Thread) -> bool:
    """Those of concurrent.futures, which end only when their pool or the interpreter does."""
    owners = type(thread), getattr(thread, "_target", None)
    return any(getattr(each, "__module__", "").startswith("concurrent.futures") for each in owners)
