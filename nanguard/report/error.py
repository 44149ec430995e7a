"""The error that carries a report and a finding."""

from __future__ import annotations

from .finding import Finding
from .report import Report


class NonFiniteError(ValueError, FloatingPointError):
    """NaN or Inf was found. ``report`` says where and, under a trace, ``finding`` says why."""

    report: Report | None
    finding: Finding | None

    # Everything after the message is optional, because pickle and torch's data loader both
    # rebuild an exception from its message alone.
    def __init__(
        self, message: str, report: Report | None = None, finding: Finding | None = None
    ) -> None:
        super().__init__(message)
        self.report = report
        self.finding = finding


NonFiniteError.__module__ = "nanguard"
