"""The error that carries a report and a finding."""

from __future__ import annotations

from .finding import Finding
from .report import Report


class NonFiniteError(ValueError, FloatingPointError):
    """Raised when NaN or Inf is found. ``message`` is its text."""

    report: Report | None
    """The ``Stats`` of the tensors that were checked, which show where the bad values are."""
    finding: Finding | None
    """The operation that made the first bad value, if a trace or a guard found it."""

    # Everything after the message is optional, because pickle and torch's data loader both
    # rebuild an exception from its message alone.
    def __init__(
        self, message: str, report: Report | None = None, finding: Finding | None = None
    ) -> None:
        super().__init__(message)
        self.report = report
        self.finding = finding


NonFiniteError.__module__ = "nanguard"
