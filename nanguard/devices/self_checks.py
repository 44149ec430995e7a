"""Remembers whether code has been seen to work on a device."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from time import monotonic
from typing import NamedTuple

from ..base.errors import BackendError

_LONGEST_PAUSE = 600.0


class _Failure(NamedTuple):
    problem: str
    pause: float
    retry_at: float


class SelfChecks:
    """A wrong answer is held against the code for good. An error may pass, as a lack of memory
    does, so that check is run again: at once, and then after pauses that double."""

    def __init__(self) -> None:
        self._answers: dict[Hashable, str | None] = {}
        self._failures: dict[Hashable, _Failure] = {}

    def problem(self, key: Hashable, check: Callable[[], str | None]) -> str | None:
        """``check`` says what is wrong. If it raises ``BackendError``, so does this."""
        if key in self._answers:
            return self._answers[key]
        last = self._failures.get(key)
        if last is not None and monotonic() < last.retry_at:
            return last.problem
        try:
            answer = self._answers[key] = check()
        except BackendError:
            raise
        except Exception as error:
            pause = 0.0 if last is None else min(2 * last.pause or 1.0, _LONGEST_PAUSE)
            answer = f"{type(error).__name__}: {error}".removesuffix(": ")
            self._failures[key] = _Failure(answer, pause, monotonic() + pause)
        return answer
