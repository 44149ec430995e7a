"""Find NaN and Inf in tensors of any framework, and unscale mixed-precision gradients."""

from .checks import all_finite, check, scan, stats
from .errors import NonFiniteError
from .guard import Guard, Incident, audit
from .protocol import Backend, Buffer, Stats
from .registry import register_backend
from .report import Report
from .report.finding import Finding
from .report.results import print_results
from .scaling import LossScaler, unscale, unscale_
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
