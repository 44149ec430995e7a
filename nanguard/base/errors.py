"""The exceptions, and how names appear in their messages."""

from __future__ import annotations

import sys
import warnings
from typing import NoReturn


class UnreadableError(TypeError):
    """The values of a tensor or a file cannot be looked at."""

    def __init__(self, reason: str, name: str | None = None) -> None:
        super().__init__(reason if name is None else f"cannot read {quoted(name)}: {reason}")
        self.reason = reason


class BackendError(RuntimeError):
    """A backend that was asked for cannot be used."""


def refuse_capture() -> NoReturn:
    raise BackendError(
        "nanguard cannot be called while a CUDA graph is being captured, since a replay of the "
        "graph would not give it the answer. Call it on the graph's tensors after each replay"
    )


def printable(text: str) -> str:
    """``text`` with control and invisible characters written as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(name: str) -> str:
    return f"'{printable(name)}'" if name else "the input"


def warn(message: str, *, again: bool = False) -> None:
    """Warn at the line that called into nanguard; with ``again``, even if it was warned before."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _PACKAGES:
        frame, level = frame.f_back, level + 1
    if again:
        place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals.get("__name__")
        warnings.warn_explicit(f"nanguard: {message}", RuntimeWarning, *place)
    else:
        warnings.warn(f"nanguard: {message}", RuntimeWarning, stacklevel=level)


def warn_safely(message: str) -> None:
    """For trouble that must not end a run, even one in which warnings are errors."""
    try:
        warn(message)
    except Warning:
        import logging  # Not sooner, or the first check would wait for it.

        logging.getLogger("nanguard").warning("nanguard: %s", message)


_PACKAGES = ("nanguard", "nanguard_backends")
