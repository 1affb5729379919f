"""Checking the values of `orch plan`'s options, which may come as text.

Each function takes the option's keyword as `name`, for its error.
"""

import re
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from ..errors import UsageError, did_you_mean
from ..text import shorten

T = TypeVar("T")
MAX_INTEGER = 1 << 24
Several = int | str | Iterable[int | str] | None
"""One value, a list, or text such as `1,2,4`."""
_AMOUNT = re.compile(r"([0-9][0-9_]*\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,2})?\s*([kmbgt]?)")
_SUFFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}


def flag_of(name: str) -> str:
    """Return the command's flag for a keyword, such as `--seq-len` for `seq_len`."""
    return f"--{name.replace('_', '-')}"


def _refusal(name: str, value: Any, wanted: str, hint: str = "") -> UsageError:
    return UsageError(f"{flag_of(name)} has {shorten(repr(value))}, which must be {wanted}.{hint}")


def as_integer(name: str, value: Any, least: int = 1) -> int:
    """Return a whole number, which may be given as text."""
    is_digits = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,12}\s*", value)
    number = int(value) if is_digits else value
    is_integer = hasattr(number, "__index__") and not isinstance(number, bool)
    if not (is_integer and least <= number <= MAX_INTEGER):
        raise _refusal(name, value, f"a whole number from {least} to {MAX_INTEGER:,}")
    return int(number)


def as_choice(name: str, value: Any, choices: Sequence[T]) -> T:
    """Return the choice that the value spells, in any case."""
    known = {str(choice): choice for choice in choices}
    text = str(value).strip().lower()
    if text not in known:
        raise _refusal(name, value, f"one of {', '.join(known)}", did_you_mean(text, known))
    return known[text]


def as_list(name: str, given: Several, choices: Sequence[Any] = ()) -> list[Any] | None:
    """Return distinct whole numbers, or members of `choices`. None if there are no values."""
    if given is None:
        return None
    if isinstance(given, str):
        given = given.split(",")
    parts = given if isinstance(given, Iterable) else [given]
    values = [
        as_choice(name, part, choices) if choices else as_integer(name, part) for part in parts
    ]
    return list(dict.fromkeys(values)) or None


def as_amount(name: str, value: float | str, most: float) -> float:
    """Return a positive number, which may be written like 300B or 1.5e12."""
    if match := _AMOUNT.fullmatch(str(value).strip().lower()):
        digits, exponent, suffix = match.groups("")
        number = float(digits.replace("_", "") + exponent) * _SUFFIXES[suffix]
        if 0 < number <= most:
            return number
    hint = " Write 300B or 3e11." if name == "tokens" else ""
    raise _refusal(name, value, f"a number above 0 and up to {most:g}", hint)
