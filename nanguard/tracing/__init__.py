"""``explain`` and ``trace``: which operation made the first bad value, on which line, and why."""

from .public import Trace, explain, trace

__all__ = ["Trace", "explain", "trace"]
