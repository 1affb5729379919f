"""Values made fit for a page: of a bounded size, and of the types that JavaScript has."""

import json
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from ..text import printable, shorten

MAX_CELL = 200
"""Characters of one value in a table."""

T = TypeVar("T")


def cell(value: Any, most: int = MAX_CELL) -> Any:
    """Return a number, None or short text. NaN and the infinities are text, and so not missing."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value).replace("nan", "NaN")
    if value is None or (isinstance(value, int) and abs(value) < 2**53):
        return value
    if isinstance(value, list | tuple | dict):
        value = json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    return shorten(printable(str(value)[: most + 1]), most)


def even_sample(items: Sequence[T], most: int) -> list[T]:
    """Return at most so many of the items, evenly spaced, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[index * (len(items) - 1) // (most - 1)] for index in range(most)]
