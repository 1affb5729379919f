"""Thinning and smoothing a metric's values. They only grow at their end, so work is done once."""

import math
from array import array
from collections.abc import Sequence

MIN_POINTS = 8
"""The two ends, and a minimum, a maximum and a gap for each of two buckets."""
MIN_CACHED_WIDTH = 64
MAX_SMOOTHINGS = 2
"""How many smoothed copies are kept. Each takes as much memory as the values."""


class _MovingAverage:
    """TensorBoard's debiased moving average. A NaN or an infinity is kept, and doesn't count."""

    def __init__(self, smoothing: float) -> None:
        self.values = array("d")
        self._smoothing = smoothing
        self._mean = self._weight = 0.0

    def extend(self, values: Sequence[float]) -> None:
        for value in values:
            if not math.isfinite(value):
                self.values.append(value)
                continue
            self._weight = self._weight * self._smoothing + 1.0
            if value != self._mean:  # Rounding would make a constant curve wobble.
                share = 1.0 / self._weight
                self._mean = self._mean * (1.0 - share) + value * share
            self.values.append(self._mean)


class Samples:
    """The values of one metric. `values` may be appended to between calls, but not changed."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self._buckets: dict[tuple[int, int], list[int]] = {}
        self._averages: dict[float, _MovingAverage] = {}

    def smoothed(self, smoothing: float, indices: Sequence[int]) -> list[float]:
        """Return the moving average at these indices, which must rise."""
        average = self._averages.pop(smoothing, None) or _MovingAverage(smoothing)
        self._averages = dict([*self._averages.items(), (smoothing, average)][-MAX_SMOOTHINGS:])
        if indices:
            average.extend(self.values[len(average.values) : indices[-1] + 1])
        return [average.values[index] for index in indices]

    def thinned(self, start: int, stop: int, most: int) -> list[int]:
        """Return up to `most` indices of a range, in order: its ends and each bucket's extremes.

        A bucket's width is a power of two, and it starts at a multiple of that. So new values
        change only the last bucket, until the width doubles, and a live curve doesn't flicker.
        """
        if stop - start <= most:
            return list(range(start, stop))
        width = 2
        while 2 * ((stop - 1) // width - start // width + 1) + 2 > most:
            width *= 2
        while True:  # A gap takes a third point, for which the buckets may have to be wider.
            kept = {start, stop - 1}
            for edge in range(start - start % width, stop, width):
                kept.update(self._bucket(max(edge, start), min(edge + width, stop), width))
            if len(kept) <= most:
                return sorted(kept)
            width *= 2

    def _bucket(self, start: int, stop: int, width: int) -> list[int]:
        """Return a bucket's extremes. Those of a full and wide one are cached."""
        if stop - start < max(width, MIN_CACHED_WIDTH):
            return self._extremes(start, stop)
        if (start, width) not in self._buckets:
            self._buckets[start, width] = self._extremes(start, stop)
        return self._buckets[start, width]

    def _extremes(self, start: int, stop: int) -> list[int]:
        """Return the indices of the least and the greatest finite value, and of the first gap."""
        chunk = self.values[start:stop]
        finite = list(filter(math.isfinite, chunk))
        offsets = {chunk.index(min(finite)), chunk.index(max(finite))} if finite else set()
        if len(finite) < len(chunk):
            offsets.add(list(map(math.isfinite, chunk)).index(False))
        return [start + offset for offset in offsets]
