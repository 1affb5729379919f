"""A request's parameters, checked, and values made fit for a page."""

import json
import math
from typing import Any

from starlette.datastructures import QueryParams

from ..errors import UsageError
from ..text import printable, shorten

MAX_CELL = 200
"""Characters of one value in a table."""


class Asked:
    def __init__(self, parameters: QueryParams) -> None:
        self._parameters = parameters

    def text(self, name: str) -> str:
        return self._parameters.get(name, "")

    def texts(self, name: str, most: int) -> list[str]:
        values = list(dict.fromkeys(filter(None, self._parameters.getlist(name))))
        if len(values) > most:
            raise UsageError(
                f"{name} is given {len(values):,} times, and the limit is {most}. Choose fewer."
            )
        return values

    def whole(self, name: str) -> int | None:
        value = self.text(name)
        if value and not (value.isascii() and value.isdecimal() and len(value) < 16):
            raise UsageError(
                f"{name}={shorten(value)!r} is not a count. Give a whole number, from 0."
            )
        return int(value) if value else None


def to_number(text: str, name: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise UsageError(f"{name}={shorten(text)!r} is not a finite number.")


def cell(value: Any, most: int = MAX_CELL) -> Any:
    """A value as JavaScript can hold it. NaN and the infinities become text, to tell them from a missing value."""
    if isinstance(value, float):
        return value if math.isfinite(value) else "NaN" if math.isnan(value) else str(value)
    if value is None or (isinstance(value, int) and abs(value) < 1 << 53):
        return value
    is_nested = isinstance(value, (list, tuple, dict))
    text = (
        json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
        if is_nested
        else str(value)
    )
    return shorten(printable(text[: most + 1]), most)


def spread(items: list[Any], most: int) -> list[Any]:
    """Evenly chosen, with the first and the last."""
    return (
        items
        if len(items) <= most
        else [items[i * (len(items) - 1) // (most - 1)] for i in range(most)]
    )
