"""Drift: defaults have changed under an XP, so its signature doesn't say what it trained with."""

from pathlib import Path
from typing import Any

from ..secrets import revealed

Drift = dict[str, dict[str, Any]]
"""The `old` and `new` value of each dotted key. For data and variables, a `cause` in words."""


def find_drift(frozen: dict[Any, Any], current: dict[Any, Any], prefix: str = "") -> Drift:
    """Each frozen key whose value differs today. A key that was added or removed is no drift."""
    drift: Drift = {}
    for key, old in frozen.items():
        new = current.get(key, old)
        if isinstance(old, dict) and isinstance(new, dict):
            drift |= find_drift(old, new, f"{prefix}{key}.")
        elif _differ(old, new):
            drift[f"{prefix}{key}"] = {"old": old, "new": new}
    return drift


def _as_stored(value: Any) -> Any:
    """The value with text in place of a structured config's paths."""
    if isinstance(value, dict):
        return {key: _as_stored(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_stored, value))
    return str(value) if isinstance(value, Path) else value


def _differ(old: Any, new: Any) -> bool:
    if old == new or repr(old) == repr(new):  # NaN differs from itself.
        return False
    # One may have a reference in place of a secret.
    return revealed(_as_stored(old)) != revealed(_as_stored(new))


def with_frozen(current: dict[Any, Any], frozen: dict[Any, Any]) -> dict[Any, Any]:
    """The frozen values, and the defaults of keys that were added since."""
    merged = dict(current)
    for key, old in frozen.items():
        new = merged.get(key)
        if key in merged and new is old:
            continue
        merged[key] = old
        # The arguments of another class are no additions: they would be mixed into this one's.
        if isinstance(old, dict) and isinstance(new, dict) and _is_same_class(old, new):
            merged[key] = with_frozen(new, old)
    return merged


def _is_same_class(old: dict[Any, Any], new: dict[Any, Any]) -> bool:
    return old.get("_target_") in (None, new.get("_target_"))


def describe(drift: Drift) -> str:
    """The drift in words, such as "lr was 0.1 and is now 0.2"."""
    return ", ".join(
        change.get("cause") or f"{key} was {change['old']!r} and is now {change['new']!r}"
        for key, change in drift.items()
    )
