"""Running a failed step again, under the tracer."""

from .call import Call
from .outcome import Outcome, not_replayed

__all__ = ["Call", "Outcome", "not_replayed"]
