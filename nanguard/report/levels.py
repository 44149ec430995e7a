"""How much a check prints, and whether it stops."""

from __future__ import annotations

import enum
import os

VARIABLE = "NANGUARD_LEVEL"


class Level(enum.IntEnum):
    RAISE = 0
    WARN = 1
    OVERFLOW = 2
    ALL = 3

    @staticmethod
    def parse(level: object, source: str = "level") -> Level:
        """From a name or a number. ``None`` means the environment's, or else ``raise``."""
        if level is None:
            level, source = os.environ.get(VARIABLE, "").strip() or "raise", VARIABLE
        found = level if isinstance(level, Level) else _SPELLINGS.get(str(level).strip().lower())
        if found is None:
            choices = ", ".join(f"{each.name.lower()} ({each.value})" for each in Level)
            raise ValueError(f"{source}={level!r} is not a level; choose from: {choices}")
        return found


_SPELLINGS = {text: each for each in Level for text in (each.name.lower(), str(each.value))}
