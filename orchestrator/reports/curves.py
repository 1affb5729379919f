"""An XP's metrics as curves of a bounded size: those of its epochs, and those of its steps."""

import math
import os
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

from ..errors import RecordError, UsageError, did_you_mean
from ..experiment.files import XP_RESULT
from ..experiment.history import as_float, flatten, is_number
from ..experiment.results import result_metrics
from ..experiment.series import Series
from ..experiment.steps import StepReader
from ..experiment.xp import XP
from ..text import shorten
from .samples import MIN_POINTS, Samples

AXES = ("auto", "epoch", "step", "time")
STEP_PREFIX = "step."
Position = Callable[[int], float]
"""Gives where the point with an index lies on an axis. It never falls."""


@dataclass
class Curve:
    """The points of one metric that are to be drawn."""

    x: list[float]
    y: list[float]
    """As recorded. A value that is NaN or infinite marks a gap."""
    smoothed: list[float] | None
    x_name: str
    """The axis: "epoch", "step", or "time", which is in seconds since the XP's first step."""
    total: int
    """How many points there were before thinning."""


def check_view(x: str, smoothing: float) -> None:
    """Raise UsageError unless `x` is an axis and `smoothing` a weight."""
    if x not in AXES:
        hint = did_you_mean(x, AXES)
        raise UsageError(
            f"The x axis can't be {shorten(x)!r}.{hint} Give one of: {', '.join(AXES)}."
        )
    if not 0 <= smoothing < 1:
        raise UsageError(
            f"The smoothing is {smoothing}, but must be at least 0 and less than 1. Try 0.9."
        )


def _window(position: Position, size: int, low: float, high: float) -> tuple[int, int]:
    """Return the range of indices between two positions, with a point more where it falls short."""
    if not low <= high:
        raise UsageError(
            f"The range from {low} to {high} holds nothing. Give two numbers, the lower one first."
        )
    if high < position(0) or low > position(size - 1):
        return 0, 0
    start = bisect_left(range(size), low, key=position)
    stop = bisect_right(range(size), high, key=position)
    if start > 0 and position(start) > low:
        start -= 1
    if stop < size and position(stop - 1) < high:
        stop += 1
    return start, stop


class Curves:
    """The curves of one XP. Files are read when first needed, and then only by `refresh`.

    Threads may share it. A damaged file gives no curves, and an entry in `problems`.
    """

    def __init__(self, xp: XP) -> None:
        self.xp = xp
        self._lock = threading.RLock()
        self._problems: dict[str, str] = {}
        self._history_stamp: tuple[int, ...] | None = None
        self._epochs: dict[str, dict[int, float]] = {}
        self._results: dict[str, dict[int, float]] = {}
        """Each is one point, at the last epoch."""
        self._durations: list[float] = []
        self._reader = StepReader(xp.folder)
        self._generation: int | None = None
        self._samples: dict[str, Samples] = {}
        self._clocks: dict[str, array[float]] = {}

    @property
    def problems(self) -> list[str]:
        with self._lock:
            return list(self._problems.values())

    def refresh(self) -> bool:
        """Read what is new, and say whether there was anything."""
        with self._lock:
            return any([self._read_history(), self._read_steps()])

    def by_epoch(self) -> dict[str, list[float]]:
        """Return the values of the history's metrics, without reading any steps."""
        with self._lock:
            return {name: list(values.values()) for name, values in self._history().items()}

    def names(self) -> list[str]:
        """Return the numeric metrics: such as `valid.loss`, then `step.loss`, then `result`."""
        with self._lock:
            of_steps = [STEP_PREFIX + key for key in self._series()]
            return list(dict.fromkeys([*self._history(), *of_steps, *self._results]))

    def get(
        self,
        name: str,
        x: str = "auto",
        smoothing: float = 0.0,
        max_points: int = 2000,
        between: tuple[float, float] | None = None,
    ) -> Curve | None:
        """Return a metric's curve, or None if the XP has no such metric.

        Args:
            name: The metric.
            x: One of AXES. If the XP's records can't place the metric on it, the curve stays on its
                own axis, which `x_name` tells.
            smoothing: The weight of the moving average, or 0 for none.
            max_points: How many points to thin it to. Extremes and gaps are kept.
            between: The part of the axis to show. A bound that falls between two points brings the
                outer one too, so that the line reaches the edge.
        """
        check_view(x, smoothing)
        if max_points < MIN_POINTS:
            raise UsageError(
                f"A curve can't be cut to {max_points} points. Allow at least {MIN_POINTS}."
            )
        key = name.removeprefix(STEP_PREFIX)
        with self._lock:
            if by_epoch := self._history().get(name) or self._results.get(name):
                samples = Samples(list(by_epoch.values()))
                x_name, position = self._axis_of_epochs(list(by_epoch), x)
            elif key != name and (series := self._series().get(key)):
                samples = self._samples.setdefault(key, Samples(()))
                samples.values = series.values
                x_name, position = self._axis_of_steps(key, x)
            else:
                return None
            size = len(samples.values)
            start, stop = _window(position, size, *between) if between else (0, size)
            kept = samples.thinned(start, stop, max_points)
            return Curve(
                x=list(map(position, kept)),
                y=[samples.values[index] for index in kept],
                smoothed=samples.smoothed(smoothing, kept) if smoothing else None,
                x_name=x_name,
                total=stop - start,
            )

    # Reading.

    def _read_history(self) -> bool:
        """Read the history and the result unless they are as they were, and say if they changed."""
        stamp: tuple[int, ...] = ()
        for path in (self.xp.history_path, self.xp.folder / XP_RESULT):
            with suppress(OSError):
                stat = os.stat(path)
                stamp += (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        before, self._history_stamp = self._history_stamp, stamp
        if stamp == before and "history" not in self._problems:
            return False
        try:
            history = self.xp.history()
            result = flatten(result_metrics(self.xp.folder, history))
            self._problems.pop("history", None)
        except RecordError as error:
            history, result, self._problems["history"] = [], {}, str(error)
        self._results = {
            name: {len(history) or 1: as_float(value)}
            for name, value in result.items()
            if is_number(value)
        }
        self._epochs, self._durations = {}, [0.0] * len(history)
        for index, entry in enumerate(history):
            for name, value in flatten(entry).items():
                if not is_number(value):
                    continue
                value = as_float(value)
                self._epochs.setdefault(name, {})[index + 1] = value
                if name.partition(".")[2] == "duration" and 0 < value < math.inf:
                    self._durations[index] += value
        return stamp != (before or ())

    def _read_steps(self) -> bool:
        """Read the new steps, and say whether there were any."""
        try:
            has_changed = self._reader.refresh()
            self._problems.pop("steps", None)
        except RecordError as error:
            has_changed = "steps" not in self._problems
            self._problems["steps"] = str(error)
        if self._reader.generation != self._generation:  # Steps were dropped, as by a resume.
            self._generation, self._samples, self._clocks = self._reader.generation, {}, {}
        return has_changed

    def _history(self) -> dict[str, dict[int, float]]:
        if self._history_stamp is None:
            self._read_history()
        return self._epochs

    def _series(self) -> dict[str, Series]:
        if self._generation is None:
            self._read_steps()
        return self._reader.series

    def _epoch_ends(self) -> dict[int, int]:
        """Return the last step of each epoch."""
        self._series()
        return dict(sorted(self._reader.epoch_ends.items()))

    # Axes.

    def _seconds(self, key: str) -> Position:
        """Return a step metric's times. They stand still while a new host's clock is behind."""
        all_series, clock = self._series(), self._clocks.setdefault(key, array("d"))
        latest = clock[-1] if clock else -math.inf
        for time in all_series[key].times[len(clock) :]:
            latest = max(latest, time)
            clock.append(latest)
        origin = min(all_series.values(), key=lambda series: series.steps[0]).times[0]
        return lambda index: max(clock[index] - origin, 0.0)

    def _axis_of_steps(self, key: str, x: str) -> tuple[str, Position]:
        """Place a step metric on `x` if the records allow, and otherwise on steps."""
        if x == "time":
            return x, self._seconds(key)
        steps = self._series()[key].steps
        ends = [(0, 0)]  # Each a step, and the epoch that ended with it.
        if x == "epoch":
            for epoch, step in self._epoch_ends().items():
                if step > ends[-1][0]:
                    ends.append((step, epoch))
        if len(ends) == 1:
            return "step", steps.__getitem__

        def epoch_at(index: int) -> float:
            """The epoch in progress is taken to be as long as the one before."""
            after = max(1, min(bisect_left(ends, (steps[index], 0)), len(ends) - 1))
            (first_step, first), (last_step, last) = ends[after - 1 : after + 1]
            return first + (last - first) * (steps[index] - first_step) / (last_step - first_step)

        return x, epoch_at

    def _axis_of_epochs(self, epochs: Sequence[int], x: str) -> tuple[str, Position]:
        """Place a metric of the history on `x` if the records allow, and otherwise on epochs."""
        ends = self._epoch_ends() if x in ("step", "time") else {}
        steps = [ends[epoch] for epoch in epochs if epoch in ends]
        has_steps = len(steps) == len(epochs) and steps == sorted(steps)
        if has_steps and x == "step":
            return x, steps.__getitem__
        if has_steps and (all_series := self._series()):
            densest = max(all_series, key=lambda key: len(all_series[key].steps))
            seconds, logged = self._seconds(densest), all_series[densest].steps
            return x, lambda index: seconds(max(bisect_right(logged, steps[index]) - 1, 0))
        if x == "time" and self._durations and all(self._durations):
            elapsed = list(accumulate(self._durations))
            return x, lambda index: elapsed[epochs[index] - 1]
        return "epoch", epochs.__getitem__
