"""Panels as a figure of matplotlib's, without pyplot, so that it needs no display and no state is left behind."""

import io
import re
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

from ...text import printable
from ...util.extras import need
from ...util.tables import crop
from .legend import legend_lines
from .panel import Panel
from .ticks import log_ticks, tick_labels

FORMATS = ("png", "svg")
COLOURS = (
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#d55e00",
    "#7b52ab",
    "#56b4e9",
    "#cc79a7",
    "#8c6d31",
    "#9bb31c",
    "#444444",
)
DASHES = ("-", "--", ":")
MAX_DOTS = 40
"""A curve of more points is a plain line."""
WIDTH_INCHES, CHART_INCHES, ROW_INCHES = 8.5, 3.1, 0.17
LEGEND_WIDTH = 100
_LITERAL = {"parse_math": False, "usetex": False}


def _load(module: str) -> Any:
    return need(module, "plot", "A plot as an image")


def _as_text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))  # XML has no way to write these two.


def _draw_lines(axes: Any, panel: Panel) -> None:
    if panel.y_range is None:
        axes.text(0.5, 0.5, "No value to draw", ha="center", color="gray", transform=axes.transAxes)
        axes.set_yticks([])
        return
    low, high = panel.y_range
    margin = (high / low) ** 0.04 if panel.log else (high - low) * 0.04
    limits = (low / margin, high * margin) if panel.log else (low - margin, high + margin)
    floor, ceiling = (
        (low / 1e50, high * 1e50) if panel.log else (low - 1e4 * margin, high + 1e4 * margin)
    )
    axes.set(yscale="log" if panel.log else "linear", ylim=limits)
    if panel.log:  # matplotlib would write the usual losses as 2 x 10^0.
        axes.set_yticks(ticks := log_ticks(low, high, 8), tick_labels(ticks))
        axes.minorticks_off()
    for line in reversed(panel.lines):
        for is_main in (False, True) if line.curve.smoothed else (True,):
            for stroke in panel.strokes(line, smoothed=is_main):
                has_dots = is_main and (len(stroke) == 1 or len(line.curve.x) <= MAX_DOTS)
                look = (
                    {"lw": 1.5, "marker": "o" * has_dots, "ms": 3}
                    if is_main
                    else {"lw": 0.7, "alpha": 0.2}
                )
                heights = [min(max(y, floor), ceiling) for _, y in stroke]
                axes.plot(
                    [x for x, _ in stroke], heights, zorder=2 + is_main, **_look(line.style), **look
                )


def _look(style: int) -> dict[str, str]:
    return {"color": COLOURS[style % len(COLOURS)], "ls": DASHES[style // len(COLOURS)]}


def _draw_panel(axes: Any, below: Any, panel: Panel) -> None:
    low, high = panel.x_range
    axes.set_xlim(low - (high - low) * 0.02, high + (high - low) * 0.02)
    axes.xaxis.set_major_locator(
        _load("matplotlib.ticker").MaxNLocator(8, integer=panel.counts_x, steps=[1, 2, 5, 10])
    )
    axes.xaxis.set_major_formatter("{x:,.10g}")
    _draw_lines(axes, panel)
    axes.set_title(
        crop(_as_text(panel.title), 80), loc="left", fontsize=11, fontweight="bold", **_LITERAL
    )
    axes.set_xlabel(panel.x_label, fontsize=9)
    axes.tick_params(which="both", labelsize=9, color="#999999")
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#999999")
    key = _load("matplotlib.lines").Line2D
    keys = [key([], [], ls=""), *(key([], [], lw=2, **_look(line.style)) for line in panel.lines)]
    rows = legend_lines(panel, LEGEND_WIDTH, _as_text)
    font = {"family": "monospace", "size": 8}
    legend = below.legend(
        keys, rows, loc="upper left", frameon=False, prop=font, borderpad=0, borderaxespad=0
    )
    legend.set_in_layout(False)
    for text in legend.get_texts():
        text.set(**_LITERAL)
    legend.get_texts()[0].set_color("gray")
    below.set_axis_off()


def build_figure(panels: Sequence[Panel], captions: Sequence[str]) -> Any:
    caption = [row for text in captions for row in textwrap.wrap(_as_text(text), 115)]
    heights = [
        inches for panel in panels for inches in (CHART_INCHES, ROW_INCHES * (len(panel.lines) + 1))
    ]
    heights += [ROW_INCHES * len(caption)] * bool(caption)
    size = (WIDTH_INCHES, sum(heights) + len(panels) + 0.15)
    figure = _load("matplotlib.figure").Figure(size, dpi=130, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.07)
    rows = figure.subplots(len(heights), height_ratios=heights)
    for index, panel in enumerate(panels):
        _draw_panel(rows[2 * index], rows[2 * index + 1], panel)
    if caption:
        rows[-1].set_axis_off()
        rows[-1].text(
            0,
            1,
            "\n".join(caption),
            va="top",
            fontsize=8,
            color="#555555",
            in_layout=False,
            **_LITERAL,
        )
    return figure


def render(figure: Any, kind: str) -> bytes:
    # An SVG keeps its text as text, which the viewer's fonts can show in any script.
    with (
        warnings.catch_warnings(),
        _load("matplotlib").rc_context({"svg.fonttype": "none"}),
        io.BytesIO() as file,
    ):
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        figure.savefig(file, format=kind, dpi="figure", facecolor="white")
        return file.getvalue()
