"""The tensors that would not survive a cast, as a table."""

from __future__ import annotations

from ...devices.formats import FORMATS, range_of
from ..contents import Contents
from ..fitting import Fit
from .document import Document, Line, Row, Table
from .summary import largest, number, plural, shape_text


def describe(fit: Fit, report: Contents) -> Document:
    if not fit.misfits:
        which = "that was read " if report.unread else ""
        text = f"Every tensor {which}fits {fit.format}. What is computed from them may still not."
        return [Line(text, "good")] if len(report) else []
    rows = []
    for name, (overflow, flushed, nonzero) in fit.misfits.items():
        stats = report[name]
        counts = f"{overflow:,}", f"{flushed:,} of {nonzero:,}"
        cells = name, stats.dtype, shape_text(stats.shape), number(largest(stats)), *counts
        rows.append(Row(cells, "warn"))
    kept = range_of(FORMATS[fit.format])
    title = (
        f"{plural(len(rows), 'tensor')} would not fit {fit.format}, which holds magnitudes from "
        f"{number(2 * kept.underflow)} to {number(kept.largest)}"
    )
    headers = "tensor", "dtype", "shape", "largest", "overflow", "flush to zero"
    return [Line(title, "warn"), Table(headers, rows, numeric=range(3, 6))]
