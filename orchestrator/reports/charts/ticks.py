"""Round numbers for an axis, and how numbers are written."""

import math
from collections.abc import Sequence


def number(value: float, digits: int = 4) -> str:
    """Write a number with so many digits, or with all that come before the point."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e9 else f"{value:.{digits}g}"


def linear_ticks(low: float, high: float, most: int, whole: bool = False) -> list[float]:
    """Return round numbers in a range, at multiples of 1, 2 or 5 times a power of ten."""
    least_step = max((high - low) / most, 1 if whole else 0)
    power = 10.0 ** math.floor(math.log10(least_step))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least_step * 0.999)
    first, last = math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9)
    return [index * step for index in range(first, last + 1)]


def log_ticks(low: float, high: float, most: int) -> list[float]:
    """Return round numbers for a log scale: 1, 2, 5, 10 and so on, or else only powers of ten."""
    if high < 10 * low:
        return linear_ticks(low, high, most)
    bottom, top = math.log10(low), math.log10(high)
    powers = range(math.floor(bottom), math.ceil(top) + 1)
    ticks = [factor * 10.0**power for power in powers for factor in (1, 2, 5)]
    ticks = [tick for tick in ticks if low <= tick <= high]
    if len(ticks) <= most + 1:
        return ticks
    return [10.0**power for power in linear_ticks(bottom, top, most, whole=True)]


def tick_labels(ticks: Sequence[float]) -> list[str]:
    """Write the ticks with as many digits as tell them apart."""
    tries = ([number(tick, digits) for tick in ticks] for digits in range(4, 18))
    return next(labels for labels in tries if len(set(labels)) == len(labels))
