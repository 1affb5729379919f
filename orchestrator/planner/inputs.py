"""The values of `orch plan`'s options, which may come as text."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from ..errors import UsageError, did_you_mean
from ..text import shorten

T = TypeVar("T")
MOST = 1 << 24
Several = int | str | Iterable[int | str] | None
"""One value, a list, or text such as `1,2,4`."""
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def _refusal(name: str, value: Any, wanted: str, hint: str = "") -> UsageError:
    return UsageError(
        f"--{name.replace('_', '-')} has {shorten(repr(value))}, which must be {wanted}.{hint}"
    )


def whole(name: str, value: Any, least: int = 1) -> int:
    number = (
        int(value)
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,12}\s*", value)
        else value
    )
    if isinstance(number, bool) or not hasattr(number, "__index__") or not least <= number <= MOST:
        raise _refusal(name, value, f"a whole number from {least} to {MOST:,}")
    return int(number)


def word(name: str, value: Any, words: Sequence[T]) -> T:
    known = {str(one): one for one in words}
    if (plain := str(value).strip().lower()) not in known:
        raise _refusal(name, value, f"one of {', '.join(known)}", did_you_mean(plain, known))
    return known[plain]


def several(name: str, given: Several, words: Sequence[Any] = ()) -> list[Any] | None:
    if given is None:
        return None
    parts = (
        given.split(",")
        if isinstance(given, str)
        else given
        if isinstance(given, Iterable)
        else [given]
    )
    return (
        list(dict.fromkeys(word(name, one, words) if words else whole(name, one) for one in parts))
        or None
    )


def amount(name: str, value: float | str, most: float) -> float:
    """Such as 300B or 1.5e12."""
    match = re.fullmatch(
        r"([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?\s*([kmbgt]?)",
        str(value).strip().lower(),
    )
    number = (
        float(match[1].replace("_", "") + (match[2] or "")) * _SUFFIXES[match[3]]
        if match
        else math.nan
    )
    if not 0 < number <= most:
        raise _refusal(
            name,
            value,
            f"a number above 0 and up to {most:g}",
            " Write 300B or 3e11." * (name == "tokens"),
        )
    return number
