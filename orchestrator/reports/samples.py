"""Thinning and smoothing values that only ever grow at their end, doing each piece of work once."""

import math
from array import array
from collections.abc import Sequence

MIN_POINTS = 8
"""The two ends, and a minimum, a maximum and a gap for each of two buckets."""
MIN_CACHED_WIDTH = 64
MAX_SMOOTHINGS = 2
"""How many are kept. Each takes as much memory as the values."""


class _Average:
    """TensorBoard's debiased moving average. A value that is not finite stands for itself, and counts for nothing."""

    def __init__(self, smoothing: float) -> None:
        self.smoothing, self.values = smoothing, array("d")
        self._mean = self._weight = 0.0

    def extend(self, values: Sequence[float]) -> None:
        smoothing, mean, weight = self.smoothing, self._mean, self._weight
        append, is_finite = self.values.append, math.isfinite
        for value in values:
            if is_finite(value):
                weight = weight * smoothing + 1.0
                if value != mean:  # Rounding would make a constant curve wobble.
                    share = 1.0 / weight
                    mean = mean * (1.0 - share) + value * share
                append(mean)
            else:
                append(value)
        self._mean, self._weight = mean, weight


class Samples:
    """`values` may be appended to between calls, but not otherwise changed."""

    def __init__(self, values: Sequence[float]) -> None:
        self.values = values
        self._buckets: dict[tuple[int, int], list[int]] = {}
        self._averages: dict[float, _Average] = {}

    def smoothed(self, smoothing: float, indices: Sequence[int]) -> list[float]:
        average = self._averages.pop(smoothing, None) or _Average(smoothing)
        self._averages = dict([*self._averages.items(), (smoothing, average)][-MAX_SMOOTHINGS:])
        if indices:
            average.extend(self.values[len(average.values) : indices[-1] + 1])
        return [average.values[index] for index in indices]

    def _landmarks(self, start: int, stop: int) -> list[int]:
        """Where the least and the greatest finite value are, and the first that is not finite."""
        chunk = self.values[start:stop]
        found, finite = set(), list(chunk)
        if not math.isfinite(sum(finite)):
            are_finite = list(map(math.isfinite, finite))
            finite = list(filter(math.isfinite, finite))
            if len(finite) < len(chunk):
                found.add(are_finite.index(False))
        if finite:
            found |= {chunk.index(min(finite)), chunk.index(max(finite))}
        return [start + offset for offset in found]

    def _bucket(self, start: int, stop: int, width: int) -> list[int]:
        if stop - start < max(width, MIN_CACHED_WIDTH):
            return self._landmarks(start, stop)
        if (start, width) not in self._buckets:
            self._buckets[start, width] = self._landmarks(start, stop)
        return self._buckets[start, width]

    def thinned(self, start: int, stop: int, most: int) -> list[int]:
        """At most `most` indices from a range, in order: its ends, and the landmarks of each bucket.

        A bucket's width is a power of two, and it starts at a multiple of that. So new values change only the last
        bucket, until the width doubles, and a live curve doesn't flicker.
        """
        if stop - start <= most:
            return list(range(start, stop))
        width = 2
        while 2 * ((stop - 1) // width - start // width + 1) + 2 > most:
            width *= 2
        while True:  # Gaps take a third point, for which the buckets may have to be wider.
            kept = {start, stop - 1}
            for edge in range(start - start % width, stop, width):
                kept.update(self._bucket(max(edge, start), min(edge + width, stop), width))
            if len(kept) <= most:
                return sorted(kept)
            width *= 2
