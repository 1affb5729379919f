"""One metric of several XPs, ready to draw: its lines, its ranges and its legend."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from ...experiment.history import best_place
from ...text import some
from ..curves import Curve
from .ticks import number

Point = tuple[float, float]
Limits = tuple[float, float]

LARGEST = 1e100
"""An axis ends here. Near the largest float, its margins and ticks would overflow."""
BLOW_UP = 100
"""A loss of this many times its usual size runs off a linear axis: it would flatten the rest."""
_SECONDS_IN = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_OFF_THE_SCALE = "runs off the scale"


@dataclass
class Line:
    """One XP's curve in a panel."""

    sig: str
    name: str
    """Without what all the XPs of the plot share."""
    state: str
    style: int
    """The XP's place in the plot, which gives it the same colour in every panel."""
    curve: Curve


@dataclass
class Panel:
    """The chart of one metric. Both the terminal and matplotlib draw from it."""

    metric: str
    lines: list[Line]
    mode: str | None
    """Whether "min" or "max" is better, if that is known."""
    log: bool
    smoothing: float

    @property
    def title(self) -> str:
        axis = f"time in {self.x_label}" if self.x_label in _SECONDS_IN else self.x_label
        scale = ", log scale" if self.log else ""
        smoothed = f", smoothed {self.smoothing:g}" if self.smoothing else ""
        return f"{self.metric} by {axis}{scale}{smoothed}"

    @cached_property
    def x_label(self) -> str:
        """Epoch, step, or the largest unit of time of which the curves span three."""
        axis = self.lines[0].curve.x_name
        if axis != "time":
            return axis
        longest = max(line.curve.x[-1] for line in self.lines)
        return next((unit for unit, size in _SECONDS_IN.items() if longest >= 3 * size), "seconds")

    def _in_x_units(self, x: float) -> float:
        return x / _SECONDS_IN.get(self.x_label, 1)

    @property
    def x_range(self) -> Limits:
        low = self._in_x_units(min(line.curve.x[0] for line in self.lines))
        high = self._in_x_units(max(line.curve.x[-1] for line in self.lines))
        return (low, high) if low < high else (low - 1, high + 1)

    @property
    def counts_x(self) -> bool:
        """Whether only whole numbers make sense on the x axis."""
        is_count = self.x_label in ("epoch", "step")
        return is_count and all(x == int(x) for line in self.lines for x in line.curve.x)

    def strokes(self, line: Line, smoothed: bool = True) -> list[list[Point]]:
        """Return the stretches between a line's gaps."""

        def can_draw(point: Point) -> bool:
            return math.isfinite(point[1]) and (point[1] > 0 or not self.log)

        curve = line.curve
        values = curve.smoothed if smoothed and curve.smoothed else curve.y
        points = zip(map(self._in_x_units, curve.x), values, strict=True)
        return [list(stroke) for is_drawn, stroke in groupby(points, can_draw) if is_drawn]

    def _drawn_values(self, line: Line) -> list[float]:
        return [y for stroke in self.strokes(line) for _, y in stroke]

    @cached_property
    def y_range(self) -> Limits | None:
        """The limits of the vertical axis, or None if there is nothing to draw."""
        curves = [values for values in map(self._drawn_values, self.lines) if values]
        values = [value for curve in curves for value in curve]
        if not values:
            return None
        if self.mode == "min" and not self.log:
            usual_start = statistics.median_low(abs(curve[0]) for curve in curves)
            usual = max(usual_start, statistics.median_low(map(abs, values)))
            if 0 < BLOW_UP * usual < max(values):
                values = [value for value in values if value <= 2 * usual]
        floor = 1 / LARGEST if self.log else -LARGEST
        low, high = (min(max(value, floor), LARGEST) for value in (min(values), max(values)))
        if high - low > 1e-9 * max(abs(low), abs(high), 0 if self.log else 1 / LARGEST):
            return low, high
        margin = abs(low) / 10 if abs(low) >= 1 / LARGEST else 1  # The curves are flat.
        return low - margin, high + margin

    def _omissions(self, line: Line) -> Iterator[str]:
        """Yield what the picture doesn't show of a line, as the middle of a sentence."""
        finite = list(filter(math.isfinite, line.curve.y))
        if not finite:
            yield "is NaN or infinite throughout"
        elif len(finite) < len(line.curve.y):
            yield "has gaps where it is NaN or infinite"
        if self.log and finite and min(finite) <= 0:
            yield "has values of zero or less, which a log scale leaves out,"
        if self.y_range:
            low, high = self.y_range
            if not all(low <= value <= high for value in self._drawn_values(line)):
                yield _OFF_THE_SCALE

    def notes(self) -> list[str]:
        """Return a sentence for each thing that the picture doesn't show."""
        sigs_by_omission = defaultdict(list)
        for line in self.lines:
            for omission in self._omissions(line):
                sigs_by_omission[omission].append(line.sig)
        log_would_help = not self.log and self.y_range and self.y_range[1] < LARGEST
        notes = []
        for omission, sigs in sigs_by_omission.items():
            notes.append(f"{self.metric} {omission} in {some(sigs)}.")
            if omission == _OFF_THE_SCALE and log_would_help:
                notes[-1] += " A log scale shows more."
        return notes

    def legend(self) -> list[list[str]]:
        """Return the titles, then a row for each line. Only the column `smoothed` is smoothed."""
        goals = {"best": self.mode} if self.mode else {"min": "min", "max": "max"}
        titles = ["sig", "name", "state", "last", "at"]
        if self.smoothing:
            titles.append("smoothed")
        for title in goals:
            titles += [title, "at"]
        rows = [titles]
        for line in self.lines:
            row = [line.sig, line.name, line.state, *self._point_cells(line.curve, -1)]
            if line.curve.smoothed:
                row.append(number(line.curve.smoothed[-1]))
            for mode in goals.values():
                row += self._point_cells(line.curve, best_place(line.curve.y, mode))
            rows.append(row)
        return rows

    def _point_cells(self, curve: Curve, index: int | None) -> list[str]:
        if index is None:
            return ["-", "-"]
        return [number(curve.y[index]), number(self._in_x_units(curve.x[index]))]
