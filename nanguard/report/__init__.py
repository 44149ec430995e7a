"""Reports, and how they are shown."""

from .error import NonFiniteError
from .levels import Level
from .log import announce
from .render.summary import error_message
from .report import Report

__all__ = ["Level", "NonFiniteError", "Report", "announce", "error_message"]
