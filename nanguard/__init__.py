"""Find NaN and Inf in tensors of any framework, and unscale mixed-precision gradients."""

from .checks import all_finite, check, scan, stats
from .errors import NonFiniteError
from .protocol import Stats
from .report import Report
from .scaling import unscale, unscale_

__version__ = "0.1.0"

__all__ = [
    "NonFiniteError",
    "Report",
    "Stats",
    "all_finite",
    "check",
    "scan",
    "stats",
    "unscale",
    "unscale_",
]
