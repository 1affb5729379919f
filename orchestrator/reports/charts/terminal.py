"""Panels as text."""

import locale
import math
from collections.abc import Sequence
from functools import partial
from typing import TextIO

from ...text import printable, without_colours
from ...util.tables import crop, paint
from .canvas import BRAILLE, Canvas
from .legend import legend_lines
from .panel import Limits, Panel
from .ticks import linear_ticks, log_ticks, tick_labels

MIN_WIDTH = 30
MARKS = "*o+x#=@%abcdefghijkmnpqrstuvwyz"
COLOURS = (33, 208, 34, 196, 135, 37, 205, 178, 130, 244)
"""Of the 256 that terminals have, those that show on both black and white."""
_ASCII_FRAME = str.maketrans("─│┌┐└┘┤├┬┴┼", "-|+++++++++")


def takes_unicode(stream: TextIO) -> bool:
    """Whether the stream shows UTF-8. The locale is asked too, as Python ignores LC_ALL=C."""
    encodings = (stream.encoding or "utf-8", locale.getencoding())
    return all(encoding.lower().replace("-", "") == "utf8" for encoding in encodings)


def _as_text(text: str, unicode: bool) -> str:
    text = printable(text)
    return text if unicode else text.encode("ascii", "backslashreplace").decode()


def fitted(text: str, width: int, unicode: bool) -> str:
    """Return a title as the terminal can show it on one line."""
    return crop(_as_text(text, unicode), max(width, MIN_WIDTH))


def _share(value: float, limits: Limits, log: bool = False) -> float:
    """Return how far along an axis a value is, or for one far outside, a share nearer by."""
    value, low, high = map(math.log10 if log else float, (value, *limits))
    return min(max((value - low) / (high - low), -1.0), 2.0)


def _colour(style: int) -> str:
    return f"color({COLOURS[style % len(COLOURS)]})"


def _x_axis(labels: dict[int, str], margin: int, columns: int) -> list[str]:
    """Return the frame's bottom and its labels, by their column. One without room is left out."""
    bottom, text = ["─"] * columns, ""
    for column, label in sorted(labels.items()):
        start = max(0, margin + 1 + min(column - (len(label) - 1) // 2, columns - len(label)))
        if not text or start > len(text):
            bottom[column], text = "┬", text.ljust(start) + label
    return [f"{' ' * margin}└{''.join(bottom)}┘", text]


def _chart(
    panel: Panel, y_range: Limits, width: int, height: int, marks: Sequence[str]
) -> list[str]:
    """Return the frame with the curves in it, in colour."""
    along_x = partial(_share, limits=panel.x_range)
    along_y = partial(_share, limits=y_range, log=panel.log)
    x_ticks = linear_ticks(*panel.x_range, max(width // 12, 3), panel.counts_x)
    y_ticks = (log_ticks if panel.log else linear_ticks)(*y_range, max(height // 2 - 1, 5))
    margin = max(map(len, tick_labels(y_ticks)), default=0)
    canvas = Canvas(max(width - margin - 2, 1), max(height - 3, 1))
    for line, mark in zip(panel.lines[::-1], marks[::-1], strict=True):  # The first ends up on top.
        for stroke in panel.strokes(line):
            canvas.draw([(along_x(x), along_y(y)) for x, y in stroke], mark, _colour(line.style))

    by_column, by_row = {}, {}
    for tick, label in zip(x_ticks, tick_labels(x_ticks), strict=True):
        by_column[canvas.cell_of((along_x(tick), 0))[0]] = label
    for tick, label in zip(y_ticks, tick_labels(y_ticks), strict=True):
        by_row[canvas.cell_of((0, along_y(tick)))[1]] = label
    lines = [f"{' ' * margin}┌{'─' * canvas.columns}┐"]
    for row, curves in enumerate(canvas.lines()):
        left = f"{by_row[row]}┤" if row in by_row else "│"
        lines.append(f"{left:>{margin + 1}}{curves}│")
    return lines + _x_axis(by_column, margin, canvas.columns)


def draw(panel: Panel, width: int, height: int, colour: bool, unicode: bool) -> list[str]:
    """Return a panel's title, chart and legend.

    Curves are fine dots where colour tells them apart, and otherwise each has its own character.
    """
    width = max(width, MIN_WIDTH)
    styles = [line.style for line in panel.lines]
    is_fine = unicode and (len(styles) == 1 or (colour and max(styles) < len(COLOURS)))
    lines = [paint(fitted(panel.title, width, unicode), "bold")]
    if panel.y_range:
        marks = [BRAILLE if is_fine else MARKS[style] for style in styles]
        lines += _chart(panel, panel.y_range, width, height, marks)
    titles, *rows = legend_lines(panel, width - 3, partial(_as_text, unicode=unicode))
    lines.append(f"   {paint(titles, 'dim')}")
    for style, row in zip(styles, rows, strict=True):
        key = "⠶⠶" if is_fine else MARKS[style] * 2
        lines.append(f"{paint(key, _colour(style))} {row}")
    if not colour:
        lines = [without_colours(line).rstrip() for line in lines]
    return lines if unicode else [line.translate(_ASCII_FRAME) for line in lines]
