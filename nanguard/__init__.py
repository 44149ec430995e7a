"""Find NaN and Inf in tensors of any framework, and unscale mixed-precision gradients."""

import importlib
from typing import TYPE_CHECKING

from . import forks
from .checks import all_finite, check, scan, stats
from .errors import NonFiniteError
from .protocol import Backend, Buffer, Stats
from .registry import register_backend
from .report import Report
from .report.finding import Finding
from .scaling import LossScaler, unscale, unscale_

if TYPE_CHECKING:
    from .guard import Guard, Incident, audit
    from .report.results import print_results
    from .tracing import explain, trace

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Buffer",
    "Finding",
    "Guard",
    "Incident",
    "LossScaler",
    "NonFiniteError",
    "Report",
    "Stats",
    "all_finite",
    "audit",
    "check",
    "explain",
    "print_results",
    "register_backend",
    "scan",
    "stats",
    "trace",
    "unscale",
    "unscale_",
]

_LOADED_ON_USE = {
    **dict.fromkeys(("Guard", "Incident", "audit"), ".guard"),
    **dict.fromkeys(("explain", "trace"), ".tracing"),
    "print_results": ".report.results",
}

if not TYPE_CHECKING:  # Or a type checker would let any misspelt name pass.

    def __getattr__(name: str) -> object:
        if name not in _LOADED_ON_USE:
            raise AttributeError(f"module 'nanguard' has no attribute {name!r}")
        with forks.held_off():
            globals()[name] = getattr(importlib.import_module(_LOADED_ON_USE[name], __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
