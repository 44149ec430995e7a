"""Our own failures in work that a program can do without, such as explaining and logging."""

from __future__ import annotations

import contextlib
import functools
import signal
import traceback
from collections.abc import Iterator

from .errors import printable, warn_safely


@contextlib.contextmanager
def optional(loss: str) -> Iterator[None]:
    """An error in the block becomes a warning, which says what is lost."""
    try:
        yield
    except Exception as error:
        pass_on_signals(error)
        warn_safely(f"{loss}: {problem_of(error)}")


def pass_on_signals(error: Exception) -> None:
    """A program's signal handler may raise in the middle of our work, as for a time limit."""
    handlers = map(signal.getsignal, signal.valid_signals())
    functions = (each.func if isinstance(each, functools.partial) else each for each in handlers)
    codes = {getattr(each, "__code__", None) for each in functions}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def problem_of(error: Exception) -> str:
    return printable(f"{type(error).__name__}: {error}"[:200])
