"""``Guard``, which watches training steps, and ``audit``, which watches an evaluation."""

from .auditing import audit
from .guard import Guard
from .incident import Incident

__all__ = ["Guard", "Incident", "audit"]
