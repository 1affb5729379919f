"""The parameters of a request's URL, checked."""

import math
from contextlib import suppress

from starlette.datastructures import QueryParams

from ..errors import UsageError
from ..text import shorten


class Parameters:
    """A request's parameters. A method raises UsageError for a value of the wrong form."""

    def __init__(self, query: QueryParams) -> None:
        self._query = query

    def text(self, name: str) -> str:
        """Return a parameter, or "" if it isn't given."""
        return self._query.get(name, "")

    def texts(self, name: str, most: int) -> list[str]:
        """Return the distinct values of a parameter that may be repeated `most` times."""
        values = list(dict.fromkeys(filter(None, self._query.getlist(name))))
        if len(values) > most:
            raise UsageError(
                f"{name} is given {len(values):,} times, and the limit is {most}. Choose fewer."
            )
        return values

    def count(self, name: str) -> int | None:
        """Return a parameter that is a whole number, or None if it isn't given."""
        value = self.text(name)
        if not value:
            return None
        if not (value.isascii() and value.isdecimal() and len(value) < 16):
            raise UsageError(
                f"{name}={shorten(value)!r} is not a count. Give a whole number, from 0."
            )
        return int(value)

    def number(self, name: str) -> float:
        """Return a parameter that is a finite number, or 0 if it isn't given."""
        return _finite(self.text(name) or "0", name)

    def ranges(self, name: str, most: int) -> dict[str, tuple[float, float]]:
        """Return the values `KEY:LOW~HIGH` of a parameter, by their keys."""
        ranges = {}
        for text in self.texts(name, most):
            key, _, ends = text.rpartition(":")
            low, _, high = ends.partition("~")
            ranges[key] = _finite(low, name), _finite(high, name)
        return ranges


def _finite(text: str, name: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise UsageError(f"{name}={shorten(text)!r} is not a finite number.")
