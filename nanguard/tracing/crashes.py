"""Tells an exception that a bad value caused from one that has nothing to do with it."""

from __future__ import annotations

import re
import traceback
from typing import TYPE_CHECKING

from ..base import stack as places
from ..report import NonFiniteError

if TYPE_CHECKING:
    from .session import Harm, Session

_COMPLAINTS = (ValueError, RuntimeError, AssertionError, ArithmeticError)
_ABOUT_BAD_VALUES = re.compile(r"\b((is)?nans?|(is)?infs?|(non-?|is)?finite)\b", re.IGNORECASE)


class Crashes:
    def __init__(self, session: Session) -> None:
        self._session = session
        # Not the exception itself, whose traceback would keep tensors alive.
        self._known: tuple[tuple[int, str], Harm] | None = None

    def blame(self, error: BaseException, harm: Harm | None) -> None:
        if harm is not None:
            self._known = _identity(error), harm

    def accounts_for(self, error: BaseException) -> bool:
        if isinstance(error, NonFiniteError):
            return error.finding is not None and self._session.harm is not None
        return self._known is not None and self._known[0] == _identity(error)

    def harm_behind(self, error: Exception) -> Harm | None:
        """For an exception that is ending the block."""
        harm = self._known[1] if self._known and self.accounts_for(error) else None
        if harm is None and isinstance(error.__cause__, NonFiniteError):  # Ours, wrapped.
            harm = self._session.harm
        if harm is None and self._session.is_on:
            harm = self._complained_of(error)
        self.blame(error, harm)
        return harm

    def _complained_of(self, error: Exception) -> Harm | None:
        """A validation or an assertion says what it objects to, and has it in a variable."""
        stack = list(traceback.walk_tb(error.__traceback__))[::-1]
        lines = [places.Line(frame.f_code.co_filename, number) for frame, number in stack]
        asserted = lines[0].code() if lines and isinstance(error, AssertionError) else ""
        says_so = _ABOUT_BAD_VALUES.search(f"{error} {asserted}") and isinstance(error, _COMPLAINTS)
        if not (says_so or type(error).__name__.endswith("LinAlgError")):
            return None
        what = f"made the program raise {type(error).__name__}"
        for frame, _ in stack:
            if frame.f_globals.get("__name__", "").startswith("nanguard"):
                continue
            for name, value in list(frame.f_locals.items()):
                # Not a bare number: that may be no more than a starting value, such as `best`.
                if hasattr(type(value), "dtype") and (
                    harm := self._session.assess(value, name, what)
                ):
                    line, inside = places.pick(lines)
                    return harm.ending_at(line or inside)
        return None


def _identity(error: BaseException) -> tuple[int, str]:
    return id(error), str(error)
