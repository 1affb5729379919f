"""Short names for XPs, as Dora writes them: `opt.lr=0.01 model=small`."""

from collections.abc import Sequence
from typing import Any

Delta = Sequence[Sequence[Any]]


def _part(key: str, value: Any) -> str:
    *parents, last = key.split(".")
    short = ".".join([*(parent[:3] for parent in parents), last])
    return short if value is True or key.startswith("~") else f"{short}={value}"


def name_of(delta: Delta) -> str:
    """Return an XP's name, from the keys in which it differs from the defaults."""
    return " ".join(_part(key, value) for key, value in delta)


def factor_names(deltas: Sequence[Delta]) -> tuple[str, list[str]]:
    """Return the part of their names that all the XPs share, and the rest of each one's name."""
    if len(deltas) < 2:
        return "", [name_of(delta) for delta in deltas]
    # By their text, since 1, 1.0 and true are equal but give different XPs, and NaN equals nothing.
    common = set(map(repr, deltas[0])).intersection(*(map(repr, delta) for delta in deltas[1:]))
    shared = name_of([entry for entry in deltas[0] if repr(entry) in common])
    rests = [[entry for entry in delta if repr(entry) not in common] for delta in deltas]
    return shared, [name_of(rest) for rest in rests]
