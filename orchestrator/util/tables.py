"""Rows of text as aligned columns: the layout of every table that orch prints.

rich measures and colours the cells. Its own `Table` is not used, since it takes over a millisecond
a row and pads lines to the terminal's width.
"""

import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TextIO

from rich.cells import cell_len, set_cell_size
from rich.style import Style

from ..text import printable

GAP = 2
"""The spaces between two columns."""

Rows = Sequence[Sequence[str]]
CellStyle = Callable[[int, int], str]
"""Gives the style of the cell in a row and a column, in rich's words: "bold red", or ""."""


def takes_colour(stream: TextIO) -> bool:
    """Whether the stream is a terminal on which the user wants colours."""
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str) -> str:
    """Return the text inside the escape codes of a style, such as "bold red"."""
    return Style.parse(style).render(text) if style else text


def crop(text: str, width: int) -> str:
    """Cut the text to so many columns of a terminal, ending it with an ellipsis."""
    if cell_len(text) <= width:
        return text
    return set_cell_size(text, max(width - 3, 0)) + "..."


def column_widths(rows: Rows) -> list[int]:
    """Return how many columns of a terminal the widest cell of each column takes."""
    return [max(map(cell_len, cells)) for cells in zip(*rows, strict=True)]


def table_width(widths: Collection[int]) -> int:
    """Return the width of a table whose columns have these widths."""
    return sum(widths) + GAP * (len(widths) - 1)


def columns_that_fit(widths: Sequence[int], room: int, expendable: Iterable[int]) -> list[int]:
    """Return the columns to show, after dropping `expendable` ones in order until the rest fit.

    A column goes whole, since a number that is cut short reads as another number.
    """
    kept = list(range(len(widths)))
    for column in expendable:
        if table_width([widths[index] for index in kept]) <= room:
            break
        kept.remove(column)
    return kept


def align(
    rows: Rows,
    *,
    columns: Sequence[int] | None = None,
    right: Collection[int] = (),
    style: CellStyle | None = None,
) -> list[str]:
    """Return a line for each row. Control characters are spelled out, and secrets are masked.

    Args:
        rows: The cells, with the titles as the first row if there are any.
        columns: The columns to show. By default, all.
        right: The columns to align to the right.
        style: Colours the cells. Without it, the lines are plain text.
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = column_widths(rows)
    lines = []
    for number, row in enumerate(rows):
        cells = []
        for column in range(len(widths)) if columns is None else columns:
            text = row[column]
            padding = " " * (widths[column] - cell_len(text))
            if style:
                text = paint(text, style(number, column))
            cells.append(padding + text if column in right else text + padding)
        lines.append((" " * GAP).join(cells).rstrip())
    return lines
