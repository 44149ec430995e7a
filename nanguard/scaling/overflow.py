"""What a scaler says when gradients overflow whatever the scale."""

from __future__ import annotations

from collections.abc import Sequence

from ..base.errors import quoted
from ..report import NonFiniteError, Report

_MOST_NAMES = 5


def listed(names: Sequence[str]) -> str:
    if not names:
        return "tensors that this process did not see overflow"
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(map(quoted, names[:_MOST_NAMES])) + more


def incurable(scale: float, names: Sequence[str], report: Report | None) -> NonFiniteError:
    return NonFiniteError(
        f"gradients keep overflowing with the loss scale down to {scale:g}, so scaling is not the "
        f"cure. NaN or Inf is in {listed(names)}. To find the operation that makes it, run the "
        "step under nanguard.explain",
        report,
    )
