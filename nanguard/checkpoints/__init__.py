"""Reads the tensors in checkpoint files, a chunk at a time and with no framework."""

from .discovery import Listing, WeightFile, find
from .readers import read
from .stream import Progress

__all__ = ["Listing", "Progress", "WeightFile", "find", "read"]
