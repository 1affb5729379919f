"""One metric of several XPs, ready to draw: its lines, its vertical range and its legend."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from ...experiment.history import best_place
from ...text import some
from ..curves import Curve
from .ticks import number

Point = tuple[float, float]
LARGEST = 1e100
"""An axis ends here. Near the largest float, the arithmetic of its margins and ticks would overflow."""
BLOW_UP = 100
"""A loss that is this many times its usual size would flatten the rest, and so runs off a linear axis."""
_SECONDS = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}


@dataclass
class Line:
    sig: str
    name: str
    """Without what all the XPs of the plot share."""
    state: str
    style: int
    """The XP's place in the plot, which gives it the same colour in every panel."""
    curve: Curve


@dataclass
class Panel:
    metric: str
    lines: list[Line]
    mode: str | None
    """"min" or "max", if it is known which is better."""
    log: bool
    smoothing: float

    @property
    def title(self) -> str:
        axis = f"time in {self.x_label}" if self.x_label in _SECONDS else self.x_label
        smoothed = f", smoothed {self.smoothing:g}" * bool(self.smoothing)
        return f"{self.metric} by {axis}{', log scale' * self.log}{smoothed}"

    @cached_property
    def _unit(self) -> tuple[str, int]:
        if (name := self.lines[0].curve.x_name) != "time":
            return name, 1
        longest = max(line.curve.x[-1] for line in self.lines)
        return next(
            ((unit, size) for unit, size in _SECONDS.items() if longest >= 3 * size), ("seconds", 1)
        )

    @property
    def x_label(self) -> str:
        return self._unit[0]

    @property
    def x_range(self) -> Point:
        low, high = (
            min(line.curve.x[0] for line in self.lines),
            max(line.curve.x[-1] for line in self.lines),
        )
        low, high = low / self._unit[1], high / self._unit[1]
        return (low, high) if low < high else (low - 1, high + 1)

    @property
    def counts_x(self) -> bool:
        """Whether only whole numbers make sense on the x axis."""
        return self.x_label in ("epoch", "step") and all(
            x == int(x) for line in self.lines for x in line.curve.x
        )

    def _can_draw(self, value: float) -> bool:
        return math.isfinite(value) and (value > 0 or not self.log)

    def strokes(self, line: Line, smoothed: bool = True) -> list[list[Point]]:
        """The stretches between a line's gaps."""
        values = (smoothed and line.curve.smoothed) or line.curve.y
        points = ((x / self._unit[1], y) for x, y in zip(line.curve.x, values, strict=True))
        return [
            list(stroke)
            for is_drawn, stroke in groupby(points, lambda point: self._can_draw(point[1]))
            if is_drawn
        ]

    @cached_property
    def _heights(self) -> list[list[float]]:
        return [[y for stroke in self.strokes(line) for _, y in stroke] for line in self.lines]

    @cached_property
    def y_range(self) -> Point | None:
        """None if there is nothing to draw."""
        values = [value for heights in self._heights for value in heights]
        if not values:
            return None
        floor, ceiling = 1 / LARGEST if self.log else -LARGEST, LARGEST
        if self.mode == "min" and not self.log:
            starts = [abs(heights[0]) for heights in self._heights if heights]
            usual = max(statistics.median_low(starts), statistics.median_low(map(abs, values)))
            if 0 < BLOW_UP * usual < max(values):
                values = [value for value in values if value <= 2 * usual]
        low, high = (min(max(value, floor), ceiling) for value in (min(values), max(values)))
        if high - low > 1e-9 * max(abs(low), abs(high), 0 if self.log else 1 / LARGEST):
            return low, high
        margin = abs(low) / 10 if abs(low) >= 1 / LARGEST else 1
        return low - margin, high + margin

    def notes(self) -> list[str]:
        """What the picture doesn't show."""
        low, high = self.y_range or (-math.inf, math.inf)
        sigs: dict[str, list[str]] = {}
        for line, heights in zip(self.lines, self._heights, strict=True):
            finite = list(filter(math.isfinite, line.curve.y))
            remarks = {
                "is NaN or infinite throughout": not finite,
                "has gaps where it is NaN or infinite": 0 < len(finite) < len(line.curve.y),
                "has values of zero or less, which a log scale leaves out,": self.log
                and min(finite, default=1) <= 0,
                "runs off the scale": any(not low <= value <= high for value in heights),
            }
            for remark in filter(remarks.__getitem__, remarks):
                sigs.setdefault(remark, []).append(line.sig)
        hints = {
            "runs off the scale": " A log scale shows more." * (not self.log and high < LARGEST)
        }
        return [
            f"{self.metric} {remark} in {some(sigs[remark])}.{hints.get(remark, '')}"
            for remark in sigs
        ]

    def legend(self) -> list[list[str]]:
        """The titles, then a row for each line. The values are as recorded, apart from the column `smoothed`."""
        goals = {"best": self.mode} if self.mode else {"min": "min", "max": "max"}
        titles = ["sig", "name", "state", "last", "at", *["smoothed"] * bool(self.smoothing)]
        rows = [[*titles, *(title for goal in goals for title in (goal, "at"))]]
        for line in self.lines:
            curve = line.curve
            row = [
                line.sig,
                line.name,
                line.state,
                number(curve.y[-1]),
                number(curve.x[-1] / self._unit[1]),
            ]
            row += [number(curve.smoothed[-1])] if curve.smoothed else []
            for mode in goals.values():
                at = best_place(curve.y, mode)
                row += (
                    ["-", "-"]
                    if at is None
                    else [number(curve.y[at]), number(curve.x[at] / self._unit[1])]
                )
            rows.append(row)
        return rows
