"""An XP's metrics as curves of a bounded size: those of its epochs, and those of its steps."""

import math
import os
import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..errors import RecordError, UsageError, did_you_mean
from ..experiment.history import as_float, flatten, is_number
from ..experiment.series import Series
from ..experiment.steps import StepReader
from ..experiment.xp import XP
from ..text import shorten
from .samples import MIN_POINTS, Samples

AXES = ("auto", "epoch", "step", "time")
STEP_PREFIX = "step."
Place = Callable[[int], float]
"""Where the point with an index lies on an axis. It never falls."""


@dataclass
class Curve:
    x: list[float]
    y: list[float]
    """As recorded. A value that is NaN or infinite marks a gap."""
    smoothed: list[float] | None
    x_name: str
    """"epoch", "step", or "time", which is in seconds since the XP's first step."""
    total: int
    """How many points there were before thinning."""


def check_view(x: str, smoothing: float) -> None:
    if x not in AXES:
        hint = did_you_mean(x, AXES)
        raise UsageError(
            f"The x axis can't be {shorten(x)!r}.{hint} Give one of: {', '.join(AXES)}."
        )
    if not 0 <= smoothing < 1:
        raise UsageError(
            f"The smoothing is {smoothing}, but must be at least 0 and less than 1. Try 0.9."
        )


def _window(place: Place, size: int, between: tuple[float, float] | None) -> tuple[int, int]:
    if between is None:
        return 0, size
    (low, high), indices = between, range(size)
    if not low <= high:
        raise UsageError(
            f"The range from {low} to {high} holds nothing. Give two numbers, the lower one first."
        )
    if high < place(0) or low > place(size - 1):
        return 0, 0
    start, stop = bisect_left(indices, low, key=place), bisect_right(indices, high, key=place)
    return max(start - (place(start) > low), 0), min(stop + (place(stop - 1) < high), size)


class Curves:
    """Files are read when first needed, and then only by `refresh`. Threads may share it.

    A damaged file gives no curves, and an entry in `problems`.
    """

    def __init__(self, xp: XP) -> None:
        self.xp = xp
        self._lock = threading.RLock()
        self._problems: dict[str, str] = {}
        self._history_stamp: tuple[int, ...] | None = None
        self._epochs: dict[str, dict[int, float]] = {}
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

    def _read_history(self) -> bool:
        try:
            stat = os.stat(self.xp.history_path)
            stamp: tuple[int, ...] = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        except OSError:
            stamp = ()
        before, self._history_stamp = self._history_stamp, stamp
        if stamp == before and "history" not in self._problems:
            return False
        try:
            history = self.xp.history()
            self._problems.pop("history", None)
        except RecordError as error:
            history, self._problems["history"] = [], str(error)
        self._epochs, self._durations = {}, [0.0] * len(history)
        for index, entry in enumerate(history):
            for name, value in flatten(entry).items():
                if not is_number(value):
                    continue
                self._epochs.setdefault(name, {})[index + 1] = value = as_float(value)
                if name.partition(".")[2] == "duration" and 0 < value < math.inf:
                    self._durations[index] += value
        return stamp != (before or ())

    def _read_steps(self) -> bool:
        try:
            changed = self._reader.refresh()
            self._problems.pop("steps", None)
        except RecordError as error:
            changed, self._problems["steps"] = "steps" not in self._problems, str(error)
        if self._reader.generation != self._generation:
            self._generation, self._samples, self._clocks = self._reader.generation, {}, {}
        return changed

    def _history(self) -> dict[str, dict[int, float]]:
        if self._history_stamp is None:
            self._read_history()
        return self._epochs

    def _series(self) -> dict[str, Series]:
        if self._generation is None:
            self._read_steps()
        return self._reader.series

    def _epoch_ends(self) -> dict[int, int]:
        self._series()
        return dict(sorted(self._reader.epoch_ends.items()))

    def by_epoch(self) -> dict[str, list[float]]:
        """The values of the history's metrics, for which none of the steps are read."""
        with self._lock:
            return {name: list(values.values()) for name, values in self._history().items()}

    def names(self) -> list[str]:
        """The numeric metrics: those of epochs, such as `valid.loss`, then those of steps, such as `step.loss`."""
        with self._lock:
            return list(
                dict.fromkeys([*self._history(), *(STEP_PREFIX + key for key in self._series())])
            )

    def _seconds(self, key: str) -> Place:
        """A requeued job may land on a host whose clock is behind, so the time is held until it catches up."""
        everything, clock = self._series(), self._clocks.setdefault(key, array("d"))
        latest = clock[-1] if clock else -math.inf
        for time in everything[key].times[len(clock) :]:
            clock.append(latest := time if time > latest else latest)
        origin = min(everything.values(), key=lambda series: series.steps[0]).times[0]
        return lambda index: max(clock[index] - origin, 0.0)

    def _place_steps(self, key: str, x: str) -> tuple[str, Place]:
        steps = self._series()[key].steps
        if x == "time":
            return x, self._seconds(key)
        marks = [(0, 0)]
        for epoch, end in self._epoch_ends().items() if x == "epoch" else ():
            marks += [(end, epoch)] * (end > marks[-1][0])
        if len(marks) == 1:
            return "step", steps.__getitem__

        def epoch_at(index: int) -> float:
            """The epoch in progress is taken to be as long as the one before."""
            after = max(1, min(bisect_left(marks, (steps[index], 0)), len(marks) - 1))
            (first_step, first), (last_step, last) = marks[after - 1 : after + 1]
            return first + (last - first) * (steps[index] - first_step) / (last_step - first_step)

        return x, epoch_at

    def _place_epochs(self, epochs: Sequence[int], x: str) -> tuple[str, Place]:
        ends = self._epoch_ends() if x in ("step", "time") else {}
        steps = [ends[epoch] for epoch in epochs if epoch in ends]
        if len(steps) == len(epochs) and steps == sorted(steps):
            if x == "step":
                return x, steps.__getitem__
            if everything := self._series():
                key = max(everything, key=lambda key: len(everything[key].steps))
                seconds, logged = self._seconds(key), everything[key].steps
                return x, lambda index: seconds(max(bisect_right(logged, steps[index]) - 1, 0))
        if x == "time" and all(self._durations):
            elapsed = list(accumulate(self._durations))
            return x, lambda index: elapsed[epochs[index] - 1]
        return "epoch", epochs.__getitem__

    def get(
        self,
        name: str,
        x: str = "auto",
        smoothing: float = 0.0,
        max_points: int = 2000,
        between: tuple[float, float] | None = None,
    ) -> Curve | None:
        """None if the XP has no such metric.

        Where the XP's records can't place the metric on `x`, it stays on its own axis, which `x_name` tells. A bound of
        `between` that falls between two points brings the outer one too, so that the line reaches the edge.
        """
        check_view(x, smoothing)
        if max_points < MIN_POINTS:
            raise UsageError(
                f"A curve can't be cut to {max_points} points. Allow at least {MIN_POINTS}."
            )
        with self._lock:
            if by_epoch := self._history().get(name):
                samples, (x_name, place) = (
                    Samples(list(by_epoch.values())),
                    self._place_epochs(list(by_epoch), x),
                )
            elif (key := name.removeprefix(STEP_PREFIX)) != name and (
                series := self._series().get(key)
            ):
                samples, (x_name, place) = (
                    self._samples.setdefault(key, Samples(())),
                    self._place_steps(key, x),
                )
                samples.values = series.values
            else:
                return None
            start, stop = _window(place, len(samples.values), between)
            kept = samples.thinned(start, stop, max_points)
            smoothed = samples.smoothed(smoothing, kept) if smoothing else None
            return Curve(
                list(map(place, kept)),
                [samples.values[i] for i in kept],
                smoothed,
                x_name,
                stop - start,
            )
