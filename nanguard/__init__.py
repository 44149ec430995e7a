"""Find NaN and Inf in tensors of any framework, and name the operation that made them.

PYTEST_DONT_REWRITE, or pytest would warn a program that imports this before it starts pytest.
"""

import importlib
from typing import TYPE_CHECKING

from .base import forks, moved

if TYPE_CHECKING:
    from .auditing import audit
    from .checks import check, scan, stats
    from .devices.protocol import Backend, Buffer, Stats
    from .devices.registry import register_backend
    from .guard import Guard, Incident
    from .report import NonFiniteError, Report
    from .report.finding import Finding
    from .report.render.results import print_results
    from .scaling import LossScaler, unscale, unscale_
    from .tensors.finite import all_finite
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

moved.keep_old_names()

# Each part is imported at its first use.
_PARTS = {
    ".tensors.finite": ("all_finite",),
    ".checks": ("check", "scan", "stats"),
    ".guard": ("Guard", "Incident"),
    ".auditing": ("audit",),
    ".devices.protocol": ("Backend", "Buffer", "Stats"),
    ".devices.registry": ("register_backend",),
    ".report": ("NonFiniteError", "Report"),
    ".report.finding": ("Finding",),
    ".report.render.results": ("print_results",),
    ".scaling": ("LossScaler", "unscale", "unscale_"),
    ".tracing": ("explain", "trace"),
}

if not TYPE_CHECKING:  # Or a type checker would let any misspelt name pass.

    def __getattr__(name: str) -> object:
        part = next((part for part, names in _PARTS.items() if name in names), None)
        if part is None:
            raise AttributeError(f"module 'nanguard' has no attribute {name!r}")
        with forks.held_off():
            globals()[name] = getattr(importlib.import_module(part, __name__), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
