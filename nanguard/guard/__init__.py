"""``Guard``, which watches training steps."""

from .guard import Guard
from .incidents.incident import Incident

__all__ = ["Guard", "Incident"]
