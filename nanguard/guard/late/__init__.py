"""``sync=False``: the device skips a bad update, and the policy hears of it in the next call."""

from .state import state_for

__all__ = ["state_for"]
