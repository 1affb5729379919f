"""Panels as text, drawn by plotext."""

import locale
import math
import re
from collections.abc import Sequence
from functools import partial
from typing import TextIO

from ...text import printable, without_colours
from ...util.tables import crop
from .legend import legend_lines
from .panel import Panel, Point
from .ticks import linear_ticks, log_ticks, tick_labels

MIN_WIDTH = 30
MARKS = "*o+x#=@%abcdefghijkmnpqrstuvwyz"
COLOURS = (33, 208, 34, 196, 135, 37, 205, 178, 130, 244)
"""Of the 256 that terminals have, those that show on both black and white."""
_ASCII_FRAME = str.maketrans("─│┌┐└┘┤├┬┴┼", "-|+++++++++")


def _share(value: float, limits: Point, log: bool = False) -> float:
    """How far along an axis a value is. plotext gets only these, so no value is too large for it."""
    value, low, high = map(math.log10 if log else float, (value, *limits))
    return min(max((value - low) / (high - low), -1.0), 2.0)


def _chart(panel: Panel, y_range: Point, size: tuple[int, int], marks: Sequence[str]) -> list[str]:
    import plotext

    plotext.terminal.limit(False, False)
    (figure := plotext.figure).clear()
    figure.plot_size(*size).theme("colorless")
    x_range, (width, height) = panel.x_range, size
    for line, mark in reversed(
        list(zip(panel.lines, marks, strict=True))
    ):  # The first ends up on top.
        marker = plotext.marker(mark, plotext.pixel(foreground=COLOURS[line.style % len(COLOURS)]))
        for stroke in panel.strokes(line):
            xs, ys = (
                [_share(x, x_range) for x, _ in stroke],
                [_share(y, y_range, panel.log) for _, y in stroke],
            )
            figure.draw(figure.signal(xs, ys, marker=marker).lines())
    x_ticks = linear_ticks(*x_range, max(width // 12, 3), panel.counts_x)
    y_ticks = (log_ticks if panel.log else linear_ticks)(*y_range, max(height // 2 - 1, 5))
    figure.ruler("x").lim(0, 1).ticks(
        [_share(tick, x_range) for tick in x_ticks], tick_labels(x_ticks)
    )
    figure.ruler("y").lim(0, 1).ticks(
        [_share(tick, y_range, panel.log) for tick in y_ticks], tick_labels(y_ticks)
    )
    return [re.sub(r" +((\x1b\[0m)*)$", r"\1", row) for row in figure.build().string().splitlines()]


def takes_unicode(stream: TextIO) -> bool:
    """Under LC_ALL=C, Python writes UTF-8 all the same, so the locale is asked too."""
    encodings = (stream.encoding or "utf-8", locale.getencoding())
    return all(encoding.lower().replace("-", "") == "utf8" for encoding in encodings)


def _as_text(text: str, unicode: bool) -> str:
    return (
        printable(text) if unicode else printable(text).encode("ascii", "backslashreplace").decode()
    )


def fitted(text: str, width: int, unicode: bool) -> str:
    return crop(_as_text(text, unicode), max(width, MIN_WIDTH))


def draw(panel: Panel, width: int, height: int, colour: bool, unicode: bool) -> list[str]:
    """Lines are fine dots where colour tells them apart, and otherwise each has a character of its own."""
    styles = [line.style for line in panel.lines]
    is_fine = unicode and (len(styles) == 1 or (colour and max(styles) < len(COLOURS)))
    marks = ["braille" if is_fine else MARKS[style] for style in styles]
    keys = ["⠶⠶" if is_fine else mark * 2 for mark in marks]
    keys = [
        f"\x1b[38;5;{COLOURS[style % len(COLOURS)]}m{key}\x1b[0m"
        for style, key in zip(styles, keys, strict=True)
    ]
    width = max(width, MIN_WIDTH)
    titles, *rows = legend_lines(panel, width - 3, partial(_as_text, unicode=unicode))
    lines = [
        f"\x1b[1m{fitted(panel.title, width, unicode)}\x1b[0m",
        *(_chart(panel, panel.y_range, (width, height), marks) if panel.y_range else ()),
        f"   \x1b[2m{titles}\x1b[0m",
        *(f"{key} {row}" for key, row in zip(keys, rows, strict=True)),
    ]
    lines = lines if colour else [without_colours(line).rstrip() for line in lines]
    return lines if unicode else [line.translate(_ASCII_FRAME) for line in lines]
