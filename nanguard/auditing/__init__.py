"""``audit``, which finds the data that breaks a model."""

from .loop import audit

__all__ = ["audit"]
