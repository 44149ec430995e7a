"""Reads the tensors in checkpoint files, a chunk at a time and with no framework.

It is imported only once there is a file to read.
"""

from .discovery import Listing, WeightFile, find
from .reporting import report_of

__all__ = ["Listing", "WeightFile", "find", "report_of"]
