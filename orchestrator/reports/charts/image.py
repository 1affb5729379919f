"""Panels as a matplotlib figure. pyplot isn't used, so it needs no display and leaves no state."""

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
from .panel import Limits, Line, Panel, Point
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
"""Keeps `$` in users' text from starting a formula."""


def _load(module: str) -> Any:
    return need(module, "plot", "A plot as an image")


def _as_text(text: str) -> str:
    return re.sub("[\ufffe\uffff]", "\ufffd", printable(text))  # XML can't hold these two.


def _pen(line: Line) -> dict[str, str]:
    dashes, colour = divmod(line.style, len(COLOURS))
    return {"color": COLOURS[colour], "linestyle": DASHES[dashes]}


def _set_y_axis(axes: Any, low: float, high: float, log: bool) -> Limits:
    """Set the vertical axis, and return limits far outside it, to which values are clipped."""
    if log:
        margin = (high / low) ** 0.04
        axes.set(yscale="log", ylim=(low / margin, high * margin))
        ticks = log_ticks(low, high, 8)  # matplotlib would write the usual losses as 2 x 10^0.
        axes.set_yticks(ticks, tick_labels(ticks))
        axes.minorticks_off()
        return low / 1e50, high * 1e50
    margin = (high - low) * 0.04
    axes.set(ylim=(low - margin, high + margin))
    return low - 1e4 * margin, high + 1e4 * margin


def _draw_lines(axes: Any, panel: Panel, y_range: Limits) -> None:
    floor, ceiling = _set_y_axis(axes, *y_range, panel.log)

    def draw(stroke: list[Point], **style: Any) -> None:
        heights = [min(max(y, floor), ceiling) for _, y in stroke]
        axes.plot([x for x, _ in stroke], heights, **style)

    for line in reversed(panel.lines):  # The first ends up on top.
        if line.curve.smoothed:
            for stroke in panel.strokes(line, smoothed=False):
                draw(stroke, zorder=2, linewidth=0.7, alpha=0.2, **_pen(line))
        for stroke in panel.strokes(line):
            marker = "o" if len(stroke) == 1 or len(line.curve.x) <= MAX_DOTS else ""
            draw(stroke, zorder=3, linewidth=1.5, marker=marker, markersize=3, **_pen(line))


def _draw_chart(axes: Any, panel: Panel) -> None:
    low, high = panel.x_range
    axes.set_xlim(low - (high - low) * 0.02, high + (high - low) * 0.02)
    ticker = _load("matplotlib.ticker")
    axes.xaxis.set_major_locator(ticker.MaxNLocator(8, integer=panel.counts_x, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    if panel.y_range:
        _draw_lines(axes, panel, panel.y_range)
    else:
        axes.text(0.5, 0.5, "No value to draw", ha="center", color="gray", transform=axes.transAxes)
        axes.set_yticks([])
    title = crop(_as_text(panel.title), 80)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold", **_LITERAL)
    axes.set_xlabel(panel.x_label, fontsize=9)
    axes.tick_params(which="both", labelsize=9, color="#999999")
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#999999")


def _draw_legend(axes: Any, panel: Panel) -> None:
    key = _load("matplotlib.lines").Line2D
    keys = [key([], [], linewidth=2, **_pen(line)) for line in panel.lines]
    legend = axes.legend(
        [key([], [], linestyle=""), *keys],
        legend_lines(panel, LEGEND_WIDTH, _as_text),
        loc="upper left",
        frameon=False,
        prop={"family": "monospace", "size": 8},
        borderpad=0,
        borderaxespad=0,
    )
    legend.set_in_layout(False)
    for text in legend.get_texts():
        text.set(**_LITERAL)
    legend.get_texts()[0].set_color("gray")
    axes.set_axis_off()


def build_figure(panels: Sequence[Panel], captions: Sequence[str]) -> Any:
    """Return a figure with each panel's chart above its legend, and the captions at the bottom."""
    caption = [row for text in captions for row in textwrap.wrap(_as_text(text), 115)]
    heights: list[float] = []
    for panel in panels:
        heights += [CHART_INCHES, ROW_INCHES * (len(panel.lines) + 1)]
    if caption:
        heights.append(ROW_INCHES * len(caption))
    size = (WIDTH_INCHES, sum(heights) + len(panels) + 0.15)
    figure = _load("matplotlib.figure").Figure(size, dpi=130, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.12, h_pad=0.07)
    rows = figure.subplots(len(heights), height_ratios=heights)
    for index, panel in enumerate(panels):
        _draw_chart(rows[2 * index], panel)
        _draw_legend(rows[2 * index + 1], panel)
    if caption:
        rows[-1].set_axis_off()
        style = {"va": "top", "fontsize": 8, "color": "#555555", "in_layout": False}
        rows[-1].text(0, 1, "\n".join(caption), **style, **_LITERAL)
    return figure


def render(figure: Any, kind: str) -> bytes:
    """Return the figure as a file of one of the FORMATS."""
    file = io.BytesIO()
    # An SVG keeps its text as text, which the viewer's fonts can show in any script.
    with warnings.catch_warnings(), _load("matplotlib").rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", r"Glyph \d+|Matplotlib currently does not support")
        figure.savefig(file, format=kind, dpi="figure", facecolor="white")
    return file.getvalue()
