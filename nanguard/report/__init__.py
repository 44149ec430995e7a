"""Reports, and how they are shown."""

from .levels import Level
from .log import announce
from .report import Report
from .summary import error_message

__all__ = ["Level", "Report", "announce", "error_message"]
