"""Reports, and how they are shown."""

from .levels import Level
from .log import announce
from .render.summary import error_message
from .report import Report

__all__ = ["Level", "Report", "announce", "error_message"]
