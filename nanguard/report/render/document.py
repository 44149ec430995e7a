"""Lines and tables, and their forms as plain text and HTML.

Any string in a document may come from a file. Each renderer escapes all of them.
"""

from __future__ import annotations

import html
import os
import sys
from collections.abc import Container, Iterator, Sequence
from typing import IO, Literal, NamedTuple

from ...base.errors import printable

Tone = Literal["plain", "bad", "warn", "good", "dim"]


class Line(NamedTuple):
    text: str
    tone: Tone = "plain"


class Row(NamedTuple):
    cells: Sequence[str]
    tone: Tone = "plain"


class Table(NamedTuple):
    """The first column holds names, and is the one that wraps."""

    headers: Sequence[str]
    rows: Sequence[Row]
    numeric: Container[int] = ()


class Fields(NamedTuple):
    """Labels, each with a text beside it."""

    pairs: Sequence[tuple[str, str]]
    title: str = ""
    tone: Tone = "plain"


Document = list[Line | Table | Fields]

INDENT, GAP = 2, 2
_WIDEST_ALIGNED = 100  # One enormous name should not push every other row out of sight.
_USUAL_WIDTH = 80
_COLOURS = {"bad": "#d32f2f", "warn": "#b26a00", "good": "#2e7d32", "dim": "#757575"}


def as_text(document: Document) -> str:
    return "\n\n".join("\n".join(_text_lines(block)) for block in document)


def _text_lines(block: Line | Table | Fields) -> Iterator[str]:
    if isinstance(block, Line):
        yield printable(block.text)
    elif isinstance(block, Table):
        yield from _aligned([block.headers, *(row.cells for row in block.rows)], block.numeric)
    else:
        if block.title:
            yield printable(block.title)
        yield from _aligned(block.pairs, ())


def _aligned(rows: Sequence[Sequence[str]], numeric: Container[int]) -> Iterator[str]:
    safe = [list(map(printable, row)) for row in rows]
    widths = [min(max(map(width_of, texts)), _WIDEST_ALIGNED) for texts in zip(*safe, strict=True)]
    for row in safe:
        cells = []
        for column, cell in enumerate(row):
            padding = " " * (widths[column] - width_of(cell))
            cells.append(padding + cell if column in numeric else cell + padding)
        yield (" " * INDENT + (" " * GAP).join(cells)).rstrip()


def terminal_width(file: IO[str] | None) -> int:
    """Of the terminal that ``file`` is, which need not be that of the standard streams."""
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size((file or sys.stdout).fileno()).columns or _USUAL_WIDTH
    except (OSError, ValueError, AttributeError):
        return _USUAL_WIDTH


def width_of(text: str) -> int:
    """In terminal cells, of which a Chinese character takes two."""
    if text.replace("×", "").isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def as_html(document: Document) -> str:
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(map(_html_block, document))}</div>'


def _html_block(block: Line | Table | Fields) -> str:
    if isinstance(block, Line):
        return _element("p", block.text, block.tone)
    if isinstance(block, Table):
        head = _html_row("th", Row(block.headers), block.numeric)
        body = "".join(_html_row("td", row, block.numeric) for row in block.rows)
        return f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
    title = _element("p", block.title, block.tone) if block.title else ""
    body = "".join(_html_row("td", Row(pair), ()) for pair in block.pairs)
    return f"{title}<table>{body}</table>"


def _html_row(tag: str, row: Row, numeric: Container[int]) -> str:
    cells = (
        _element(tag, cell, "plain" if column else row.tone, column in numeric)
        for column, cell in enumerate(row.cells)
    )
    return f"<tr>{''.join(cells)}</tr>"


def _element(tag: str, text: str, tone: Tone, numeric: bool = False) -> str:
    style = "text-align:right" if numeric else "text-align:left;overflow-wrap:anywhere"
    colour = f";color:{_COLOURS[tone]}" if tone in _COLOURS else ""
    return f'<{tag} style="{style}{colour}">{html.escape(printable(text))}</{tag}>'
