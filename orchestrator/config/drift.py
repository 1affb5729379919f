"""Drift: the defaults have changed under an XP, so its signature no longer says what it was trained with."""

from typing import Any

from ..secrets import revealed

Drift = dict[str, dict[str, Any]]


def find_drift(frozen: dict[Any, Any], current: dict[Any, Any]) -> Drift:
    """Each frozen key whose value differs now. A key that was only added or only removed is no drift."""
    drift: Drift = {}

    def compare(old: Any, new: Any, key: str) -> None:
        if isinstance(old, dict) and isinstance(new, dict):
            for name in old:
                if name in new:
                    compare(old[name], new[name], f"{key}.{name}" if key else str(name))
        elif old != new and repr(old) != repr(new):  # NaN differs from itself.
            if revealed(old) == revealed(new):
                return  # One of them has a reference in place of a value that is also in `.env`.
            drift[key] = {"old": old, "new": new}

    compare(frozen, current, "")
    return drift


def with_frozen(current: dict[Any, Any], frozen: dict[Any, Any]) -> dict[Any, Any]:
    """The frozen values, and the defaults of keys that were added since."""
    merged = dict(current)
    for key, old in frozen.items():
        new = merged.get(key)
        # The arguments of another class are no additions: they would be mixed into this one's.
        if (
            isinstance(old, dict)
            and isinstance(new, dict)
            and old.get("_target_") in (None, new.get("_target_"))
        ):
            merged[key] = with_frozen(new, old)
        else:
            merged[key] = old
    return merged


def describe(drift: Drift) -> str:
    """A change of data or of a variable has its `cause`, since only digests of the values are known."""
    return ", ".join(
        change.get("cause") or f"{key} was {change['old']!r} and is now {change['new']!r}"
        for key, change in drift.items()
    )
