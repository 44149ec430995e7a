"""What a framework implements to be traced, and how its hooks find the thread's trace."""

from __future__ import annotations

import contextlib
import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from ..base import patching
from ..base.patching import Undo
from .context import Context
from .operands import Operand
from .ops import Op
from .recorder import Recorder


class Tracer(ABC):
    """It runs the program's op outside any ``try``, and its own work inside one."""

    def __init__(self, context: Context, recorder: Recorder) -> None:
        self.context, self.recorder = context, recorder
        self.sees_ops = True

    @abstractmethod
    def start(self, undo: Undo, *, first: bool) -> None:
        """Traces the calling thread's ops.

        Only the ``first`` thread holds hooks that all share, since another may outlive the trace.
        """

    @abstractmethod
    def operand(self, tensor: Any) -> Operand | None:
        """``None`` if it is not one of the framework's tensors, or has no values."""

    @abstractmethod
    def looking(self, name: str) -> Op:
        """An op that stands for nanguard's looking at a tensor, here and now."""

    def may_be_bad(self, tensor: Any) -> bool:
        """A tracer that sees every write can tell without reading it."""
        return True

    def after_backward(self) -> None:  # noqa: B027
        """For gradients that were written where it could not see, and that no op has read."""

    def leaves(self, roots: Sequence[Any]) -> Iterable[Any]:
        """The tensors that a backward pass from these has given gradients to."""
        return ()

    def failed(self, name: str, error: Exception, results: Iterable[Any] = ()) -> None:
        """Our own work on an op raised."""
        self.context.failed(name, error)
        with contextlib.suppress(Exception):  # If this fails too, they seem to come from nowhere.
            for output in filter(None, map(self.operand, results)):
                if output.kinds:
                    self.recorder.untraced(self.looking(name), error, output)

    def run_untraced(
        self, name: str, error: Exception, run: Callable[[], Any], tensors_in: Callable[[Any], Any]
    ) -> Any:
        """Our own work raised before the op had run."""
        self.context.failed(name, error)  # An error with a finding stops the op.
        result = run()
        self.failed(name, error, tensors_in(result))
        return result


class Running(Protocol):
    """A session, as its hooks see it."""

    context: Context
    tracers: dict[str, Tracer]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.sessions: list[Any] = []


local = _PerThread()


def current() -> Running | None:
    """The innermost trace of this thread."""
    return local.sessions[-1] if local.sessions and local.sessions[-1].context.is_open else None


def wrap(undo: Undo, owner: Any, name: str, framework: str, around: Callable[..., Any]) -> None:
    patching.replace(undo, owner, name, wrapped(getattr(owner, name), framework, around))


def wrapped(original: Any, framework: str, around: Callable[..., Any]) -> Callable[..., Any]:
    """In traced threads, it calls ``around(tracer, original, *args)``."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (session := current()) is None or (tracer := session.tracers.get(framework)) is None:
            return original(*args, **kwargs)
        return around(tracer, original, *args, **kwargs)

    return wrapper
