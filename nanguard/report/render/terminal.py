"""Documents on a terminal, through Rich, which is slow to import and so loaded on first use."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import IO

import rich.table
from rich.cells import chop_cells
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType
from rich.padding import Padding
from rich.text import Text

from ...base.errors import printable
from .document import GAP, INDENT, Document, Fields, Line, Table, Tone, terminal_width, width_of

_STYLES = {"plain": "", "bad": "bold red", "warn": "yellow", "good": "green", "dim": "dim"}
_NARROWEST_NAME = 18


def render(document: Document, file: IO[str]) -> str:
    console = Console(file=file, force_jupyter=False, width=terminal_width(file), height=25)
    with console.capture() as capture:
        console.print(Fitted(document))
    return capture.get()


class Fitted:
    """Names wrap, and figures never do: where they do not fit in a row, they go under the name."""

    def __init__(self, document: Document) -> None:
        self._document = document

    def __rich_console__(self, _: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        room = options.max_width - INDENT
        for number, block in enumerate(self._document):
            if number:
                yield Text()
            if isinstance(block, Line):
                yield _text(block.text, block.tone)
            elif isinstance(block, Table):
                yield from _table(block, room)
            else:
                yield from _fields(block, room)


def _text(text: str, tone: Tone = "plain") -> Text:
    """As ``Text``, a string is never read as markup or emoji codes."""
    return Text(printable(text), _STYLES[tone], overflow="fold")


def wrapped(name: str, room: int) -> list[str]:
    """Broken after its dots where possible."""
    parts = re.findall(r"[^.:/]*[.:/]|[^.:/]+", printable(name))
    pieces = [piece for part in parts for piece in chop_cells(part, max(room, 2))]
    return _packed(pieces, room, "")


def _name(name: str, tone: Tone, room: int) -> Text:
    return Text("\n".join(wrapped(name, room)), _STYLES[tone], overflow="fold")


def _indented(renderable: RenderableType, steps: int = 1) -> Padding:
    return Padding(renderable, (0, 0, 0, steps * INDENT), expand=False)


def _widest(texts: Sequence[str]) -> int:
    return max(width_of(printable(text)) for text in texts)


def _table(table: Table, room: int) -> Iterator[RenderableType]:
    columns = zip(table.headers, *(row.cells for row in table.rows), strict=True)
    widths = [_widest(column) for column in columns]
    for_names = room - sum(width + GAP for width in widths[1:])
    if for_names < min(widths[0], _NARROWEST_NAME):
        for row in table.rows:
            yield _indented(_name(row.cells[0], row.tone, room))
            pairs = zip(table.headers[1:], row.cells[1:], strict=True)
            for line in _packed([f"{h} {cell}" for h, cell in pairs if cell], room - INDENT):
                yield _indented(_text(line), 2)
        return
    grid = rich.table.Table.grid(padding=(0, GAP, 0, 0))
    for number in range(len(widths)):
        justify: JustifyMethod = "right" if number in table.numeric else "left"
        grid.add_column(justify=justify, overflow="fold", no_wrap=number > 0)
    grid.add_row(*(_text(header, "dim") for header in table.headers))
    for row in table.rows:
        grid.add_row(_name(row.cells[0], row.tone, for_names), *map(_text, row.cells[1:]))
    yield _indented(grid)


def _fields(fields: Fields, room: int) -> Iterator[RenderableType]:
    if fields.title:
        yield _text(fields.title, fields.tone)
    labels = _widest([label for label, _ in fields.pairs])
    if labels + GAP + min(_widest([text for _, text in fields.pairs]), 2 * room // 3) > room:
        for label, text in fields.pairs:
            yield _indented(_name(label, "plain", room))
            yield _indented(_text(text), 2)
        return
    grid = rich.table.Table.grid(padding=(0, GAP, 0, 0))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in fields.pairs:
        grid.add_row(_text(label), _text(text))
    yield _indented(grid)


def _packed(items: Sequence[str], room: int, separator: str = " " * GAP) -> list[str]:
    """As many items to a line as fit."""
    lines: list[str] = []
    for item in items:
        if lines and width_of(lines[-1] + separator + item) <= room:
            lines[-1] += separator + item
        else:
            lines.append(item)
    return lines
