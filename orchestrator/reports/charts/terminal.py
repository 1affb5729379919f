"""Panels as text, drawn by plotext."""

import locale
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import TextIO

from ...text import printable, without_colours
from ...util.tables import crop, paint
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
    """Return how far along an axis a value is. plotext gets only these, so none is too large."""
    value, low, high = map(math.log10 if log else float, (value, *limits))
    return min(max((value - low) / (high - low), -1.0), 2.0)


def _chart(
    panel: Panel, y_range: Limits, width: int, height: int, marks: Sequence[str]
) -> list[str]:
    """Return the frame with the curves in it, in colour."""
    import plotext

    x_range = panel.x_range
    along_x = partial(_share, limits=x_range)
    along_y = partial(_share, limits=y_range, log=panel.log)
    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, height).theme("colorless")
    for line, mark in zip(panel.lines[::-1], marks[::-1], strict=True):  # The first ends up on top.
        marker = plotext.marker(mark, plotext.pixel(foreground=COLOURS[line.style % len(COLOURS)]))
        for stroke in panel.strokes(line):
            xs = [along_x(x) for x, _ in stroke]
            ys = [along_y(y) for _, y in stroke]
            figure.draw(figure.signal(xs, ys, marker=marker).lines())
    x_ticks = linear_ticks(*x_range, max(width // 12, 3), panel.counts_x)
    y_ticks = (log_ticks if panel.log else linear_ticks)(*y_range, max(height // 2 - 1, 5))
    figure.ruler("x").lim(0, 1).ticks(list(map(along_x, x_ticks)), tick_labels(x_ticks))
    figure.ruler("y").lim(0, 1).ticks(list(map(along_y, y_ticks)), tick_labels(y_ticks))
    rows = figure.build().string().splitlines()
    return [re.sub(r" +((\x1b\[0m)*)$", r"\1", row) for row in rows]  # No trailing spaces.


def draw(panel: Panel, width: int, height: int, colour: bool, unicode: bool) -> list[str]:
    """Return a panel's title, chart and legend.

    Curves are fine dots where colour tells them apart, and otherwise each has its own character.
    """
    width = max(width, MIN_WIDTH)
    styles = [line.style for line in panel.lines]
    is_fine = unicode and (len(styles) == 1 or (colour and max(styles) < len(COLOURS)))
    lines = [paint(fitted(panel.title, width, unicode), "bold")]
    if panel.y_range:
        marks = ["braille" if is_fine else MARKS[style] for style in styles]
        lines += _chart(panel, panel.y_range, width, height, marks)
    titles, *rows = legend_lines(panel, width - 3, partial(_as_text, unicode=unicode))
    lines.append(f"   {paint(titles, 'dim')}")
    for style, row in zip(styles, rows, strict=True):
        key = "⠶⠶" if is_fine else MARKS[style] * 2
        lines.append(f"{paint(key, f'color({COLOURS[style % len(COLOURS)]})')} {row}")
    if not colour:
        lines = [without_colours(line).rstrip() for line in lines]
    return lines if unicode else [line.translate(_ASCII_FRAME) for line in lines]
