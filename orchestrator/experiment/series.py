"""One step metric's points, in arrays, since a run can have millions."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from operator import itemgetter, lt
from typing import Any

from .journal import Row


@dataclass
class Series:
    """One metric's points. In a series that a reader returns, the steps strictly rise."""

    steps: "array[int]" = field(default_factory=lambda: array("q"))
    values: "array[float]" = field(default_factory=lambda: array("d"))
    times: "array[float]" = field(default_factory=lambda: array("d"))

    def __len__(self) -> int:
        return len(self.steps)

    def _truncate(self, length: int) -> None:
        del self.steps[length:], self.values[length:], self.times[length:]

    def drop_after(self, step: float) -> bool:
        """Remove the points after a step, and return whether there were any."""
        length = len(self)
        self._truncate(bisect_right(self.steps, step))
        return len(self) < length

    def extend(self, new: "Series") -> bool:
        """Add points, and return whether that changed any that were there.

        Of two values for a step, the later one stays.
        """
        start = bisect_left(self.steps, min(new.steps))
        overlaps = start < len(self)
        if overlaps or not all(map(lt, new.steps, new.steps[1:])):
            values = dict(zip(self.steps[start:], self.values[start:], strict=True))
            values.update(zip(new.steps, new.values, strict=True))
            times = dict(zip(self.steps[start:], self.times[start:], strict=True))
            times.update(zip(new.steps, new.times, strict=True))
            steps = sorted(values)
            new = Series(
                array("q", steps),
                array("d", [values[step] for step in steps]),
                array("d", [times[step] for step in steps]),
            )
            self._truncate(start)
        self.steps += new.steps
        self.values += new.values
        self.times += new.times
        return overlaps


def fits_a_float(value: Any) -> bool:
    """Whether a value is a number that an array of doubles can hold."""
    return isinstance(value, float) or (isinstance(value, int) and abs(value) < 1e308)


def _column(rows: list[Row], key: str, typecode: str = "d") -> "array[Any]":
    return array(typecode, list(map(itemgetter(key), rows)))


def series_by_metric(rows: list[Row]) -> dict[str, Series]:
    """Return the points of each metric in rows that all have a step and a time."""
    if not rows:
        return {}
    steps, times = _column(rows, "step", "q"), _column(rows, "time")
    series = {}
    for key in rows[0]:  # A metric that every row has takes no loop in Python.
        with suppress(KeyError, TypeError, OverflowError):
            series[key] = Series(steps, _column(rows, key), times)
    rows_by_key = defaultdict(list)
    for row in rows:
        if len(row) > len(series):
            for key, value in row.items():
                if key not in series and fits_a_float(value):
                    rows_by_key[key].append(row)
    for key, having in rows_by_key.items():
        steps, times = _column(having, "step", "q"), _column(having, "time")
        series[key] = Series(steps, _column(having, key), times)
    del series["step"], series["time"]
    return series
