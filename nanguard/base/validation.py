"""Checks of arguments, with errors that name the argument."""

from __future__ import annotations

import math
import numbers
from typing import Any


def require_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low <= float(value) <= high:
        raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value!r}")


def require_count(name: str, value: Any, low: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < low:
        raise ValueError(f"{name} must be at least {low}, not {value!r}")
