"""Reads the tensors in checkpoint files, a chunk at a time and with no framework.

It is imported only once there is a file to read.
"""

from . import completeness
from .discovery import Listing, WeightFile, find
from .stream import Progress

__all__ = ["Listing", "Progress", "WeightFile", "completeness", "find"]
