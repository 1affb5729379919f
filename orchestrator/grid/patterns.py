"""Choosing some of a grid's XPs, by name, signature or row number."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from ..config.composed import Composed
from ..errors import UsageError
from ..scheduling.wanted import WantedXP
from ..states.names import name_of
from ..states.status import Status

T = TypeVar("T")
Row = TypeVar("Row", bound=WantedXP | Status)
"""An XP of a grid, or the status of one that has no signature yet."""


def _settings_of(xp: WantedXP | Status) -> Composed | Status:
    return xp.composed if isinstance(xp, WantedXP) else xp


def _matches(wanted: WantedXP | Status, pattern: str) -> bool:
    if pattern.startswith("!"):
        return not _has(wanted, pattern[1:])
    return _has(wanted, pattern)


def _has(wanted: WantedXP | Status, glob: str) -> bool:
    # An override that gives the default value is in no name.
    if glob == wanted.sig or glob in _settings_of(wanted).overrides:
        return True
    delta = _settings_of(wanted).delta
    names = (name_of(delta), " ".join(f"{key}={value}" for key, value in delta))
    return any(glob in name or fnmatchcase(name, f"*{glob}*") for name in names)


def pick(rows: Sequence[T], number: int) -> T:
    """Return the row with this number, or raise an error that says how many there are."""
    if not -len(rows) <= number < len(rows):
        hint = " If that is a signature, give all of it." if number >= 1000 else ""
        raise UsageError(
            f"There is no XP number {number}: the table has {len(rows)}, numbered from 0.{hint}"
        )
    return rows[number]


def select(wanted_xps: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    """Return the XPs that match every pattern.

    As in Dora, `!` negates a pattern, and numbers pick rows of what the other patterns leave.
    """
    numbers = [pattern for pattern in patterns if re.fullmatch(r"-?[0-9]{1,7}", pattern)]
    globs = [pattern for pattern in patterns if pattern not in numbers]
    matching = [xp for xp in wanted_xps if all(_matches(xp, glob) for glob in globs)]
    if patterns and not matching:
        message = f"No XP of the grid matches {' '.join(patterns)!r}."
        if wanted_xps:
            message += f" Names look like {name_of(_settings_of(wanted_xps[0]).delta)!r}."
        raise UsageError(message)
    if not numbers:
        return matching
    rows = dict.fromkeys(pick(range(len(matching)), int(number)) for number in numbers)
    return [matching[row] for row in rows]
