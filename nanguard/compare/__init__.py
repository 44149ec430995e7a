"""Lines up two trace logs, or two checkpoints, and finds where they first differ."""

from __future__ import annotations

import os

from . import logs, weights
from .result import Comparison, Tolerance

__all__ = ["Comparison", "Tolerance", "compare"]


def compare(a: str, b: str, tolerance: Tolerance) -> Comparison:
    a, b = os.path.expanduser(a), os.path.expanduser(b)
    first, second = logs.is_log(a), logs.is_log(b)
    if first != second:
        log, other = (a, b) if first else (b, a)
        what = "is empty" if os.path.isfile(other) and not os.path.getsize(other) else "is not"
        raise ValueError(f"{log} is a trace log and {other} {what}; give two of one kind")
    return (logs.compare if first else weights.compare)(a, b, tolerance)
