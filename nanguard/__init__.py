"""Find NaN and Inf in tensors of any framework, and unscale mixed-precision gradients."""

from .checks import all_finite, check, scan, stats
from .errors import NonFiniteError
from .protocol import Backend, Buffer, Stats
from .registry import register_backend
from .report import Report
from .scaling import unscale, unscale_

__version__ = "0.1.0"

__all__ = [
    "Backend",
    "Buffer",
    "NonFiniteError",
    "Report",
    "Stats",
    "all_finite",
    "check",
    "register_backend",
    "scan",
    "stats",
    "unscale",
    "unscale_",
]
