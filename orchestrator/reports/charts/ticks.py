"""Round numbers for an axis, and how numbers are written."""

import math
from collections.abc import Sequence


def number(value: float, digits: int = 4) -> str:
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def linear_ticks(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    """Round numbers in a range."""
    least = max((high - low) / most, whole)
    size = 10.0 ** math.floor(math.log10(least))
    step = next(size * factor for factor in (1, 2, 5, 10) if size * factor >= least * 0.999)
    return [
        index * step
        for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
    ]


def log_ticks(low: float, high: float, most: int) -> list[float]:
    if high < 10 * low:
        return linear_ticks(low, high, most)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    ticks = [factor * 10.0**power for power in powers for factor in (1, 2, 5)]
    if len(ticks := [tick for tick in ticks if low <= tick <= high]) <= most + 1:
        return ticks
    return [
        10.0**power for power in linear_ticks(math.log10(low), math.log10(high), most, whole=True)
    ]


def tick_labels(ticks: Sequence[float]) -> list[str]:
    """With as many digits as tell them apart."""
    tries = ([number(tick, digits) for tick in ticks] for digits in range(4, 18))
    return next(labels for labels in tries if len(set(labels)) == len(labels))
