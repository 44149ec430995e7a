"""Why an op made a bad value."""

from .cause import Cause, Code
from .evidence import Evidence
from .origins import FORESEEN, ONLY_COMPILED, RECEIVED, UNINITIALISED, bad_input, written
from .rules import explain, from_signal, turning

__all__ = [
    "FORESEEN",
    "ONLY_COMPILED",
    "RECEIVED",
    "UNINITIALISED",
    "Cause",
    "Code",
    "Evidence",
    "bad_input",
    "explain",
    "from_signal",
    "turning",
    "written",
]
