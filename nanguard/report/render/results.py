"""Metrics as a table with one column for each loader."""

from __future__ import annotations

import cmath
import itertools
import numbers
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

from ...base.errors import printable
from ...tensors import frameworks, nest
from .display import show
from .document import GAP, INDENT, Document, Line, Row, Table, terminal_width, width_of

_SUFFIX = re.compile(r"/dataloader_idx_\d+$")
_MARK = " (!)"
_NARROWEST = 12

Column = Mapping[str, str]
"""One loader's cells, by the names of their rows."""


def print_results(results: Sequence[Mapping[str, Any]], *, file: IO[str] | None = None) -> None:
    """Print metrics as a table, with NaN and Inf marked. Only rank zero prints.

    Args:
        results: One dict of metrics for each data loader, as Lightning's ``validate`` and ``test``
            return. Dicts inside it are flattened.
        file: Where to print. The default is standard output.
    """
    given: Any = [results] if isinstance(results, Mapping) else results
    if not isinstance(given, (list, tuple)) or not all(isinstance(r, Mapping) for r in given):
        raise TypeError("results must be a list of dicts of metrics, one for each loader")
    columns = {f"loader {n}": dict(_cells(metrics)) for n, metrics in enumerate(given)}
    if not frameworks.rank():
        show(tables(columns, terminal_width(file)), file)


def cell(value: Any) -> str:
    if isinstance(value, numbers.Integral):
        return f"{value:,}"
    if not isinstance(value, numbers.Complex):
        return str(value)
    return f"{value:.6g}{'' if cmath.isfinite(value) else _MARK}"


def tables(columns: Mapping[str, Column], width: int) -> Document:
    """As many columns to a table as fit. Names wrap, and figures never do."""
    names = list(dict.fromkeys(name for column in columns.values() for name in column))
    if not names:
        return [Line("There are no metrics.", "warn")]
    room = width - INDENT
    widths = {
        title: max(min(_widest([title]), max(room // 4, _NARROWEST)), _widest(column.values()))
        for title, column in columns.items()
    }
    most = max(min(room // 2, room - GAP - max(widths.values())), _NARROWEST)
    for_names = min(_widest(["metric", *names]), most)
    groups: list[list[str]] = [[]]
    for title in columns:
        if groups[-1] and for_names + sum(widths[t] + GAP for t in (*groups[-1], title)) > room:
            groups.append([])
        groups[-1].append(title)

    document: Document = []
    for group in groups:
        limits = [for_names, *(widths[title] for title in group)]
        head, *rows = _rows(["metric", *group], limits)
        for name in names:
            if any(cells := [columns[title].get(name, "") for title in group]):
                rows += _rows([name, *cells], limits)
        document.append(Table(head.cells, rows, numeric=range(1, len(limits))))
    if any(text.endswith(_MARK) for column in columns.values() for text in column.values()):
        document.append(Line(f"{_MARK.strip()} marks NaN or Inf", "bad"))
    return document


def _cells(metrics: Any, prefix: str = "") -> Iterator[tuple[str, str]]:
    if hasattr(metrics, "tolist"):
        metrics = metrics.astype("float32") if "BFLOAT" in str(metrics.dtype) else metrics
        metrics = metrics.tolist()
    if isinstance(metrics, Mapping):
        for key, value in metrics.items():
            yield from _cells(value, nest.join(prefix, _SUFFIX.sub("", str(key))))
    elif isinstance(metrics, (list, tuple)):
        for place, value in enumerate(metrics):
            yield from _cells(value, prefix if len(metrics) == 1 else nest.join(prefix, place))
    else:
        yield prefix, cell(metrics)


def _widest(texts: Any) -> int:
    return max((width_of(printable(text)) for text in texts), default=0)


def _rows(cells: Sequence[str], limits: Sequence[int]) -> list[Row]:
    from .terminal import wrapped

    lines = itertools.zip_longest(*map(wrapped, cells, limits), fillvalue="")
    is_bad = any(text.endswith(_MARK) for text in cells[1:])
    return [Row(line, "bad" if is_bad else "plain") for line in lines]
