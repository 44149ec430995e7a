"""Why an op made a bad value."""

from .cause import Cause, Code
from .evidence import Evidence
from .origins import (
    FORESEEN,
    ONLY_COMPILED,
    RECEIVED,
    UNINITIALISED,
    WORKSPACE,
    bad_input,
    bad_rate,
    written,
)
from .rules import explain, from_signal, turning

__all__ = [
    "FORESEEN",
    "ONLY_COMPILED",
    "RECEIVED",
    "UNINITIALISED",
    "WORKSPACE",
    "Cause",
    "Code",
    "Evidence",
    "bad_input",
    "bad_rate",
    "explain",
    "from_signal",
    "turning",
    "written",
]
