"""A wanted config against what an XP ran with: its values, its choices of groups, and what it interpolates."""

import re
from contextlib import suppress
from typing import Any

from ..errors import UsageError
from .attempt import Request
from .compose import Composed, Composer
from .config import from_yaml, is_excluded, to_yaml
from .drift import Drift, find_drift
from .overrides import key_of, to_overrides
from .xp import XP

ABSENT = object()
_REFERENCE = re.compile(r"\$\{ *(\w[\w.]*) *\}")


def value_at(config: Any, key: str) -> Any:
    """The value at a dotted key, whose parts may be numbers or hold dots themselves. ABSENT if there is none."""
    for name, value in config.items() if isinstance(config, dict) else ():
        if key == str(name):
            return value
        if key.startswith(f"{name}.") and (found := value_at(value, key[len(str(name)) + 1 :])) is not ABSENT:
            return found
    return ABSENT


def _moved_choices(composed: Composed, last: Request) -> Drift:
    """Another default option can add keys and remove others, and leave every key that both have alone."""
    now = composed.choices
    return {group: {"old": old, "new": now[group]} for group, old in last.choices.items() if now.get(group, old) != old}


def _moved_references(composer: Composer, composed: Composed, last: Request) -> Drift:
    """Excluded keys that a frozen one interpolates. Overriding one gives another signature, but its default doesn't."""
    if composed.path == "dora":
        return {}
    referenced = set(_REFERENCE.findall(to_yaml(composed.frozen)))
    referenced -= {key_of(override) for override in (*composed.overrides, *last.overrides)}
    keys = [key for key in sorted(referenced) if composer.excludes(key) and not is_excluded(key, ["dora.*"])]
    then, now = (from_yaml(last.config), composed.config) if keys else ({}, {})
    old = {key: value for key in keys if (value := value_at(then, key)) is not ABSENT}
    return find_drift(old, {key: value for key in keys if (value := value_at(now, key)) is not ABSENT})


def compare(composer: Composer, composed: Composed, xp: XP, last: Request | None) -> tuple[Drift, Composed]:
    """The drift, and the config that `--on-drift keep` adds new keys from. `last` is the XP's newest attempt."""
    drift = composed.drift_of(xp)
    if last is None:
        return drift, composed
    choices, references = _moved_choices(composed, last), _moved_references(composer, composed, last)
    if not (choices or references):
        return drift, composed
    with suppress(UsageError):
        old = {key: change["old"] for key, change in (choices | references).items()}
        as_it_ran = composer.compose([*composed.overrides, *to_overrides(old, composer.groups)])
        return drift | references | (choices if as_it_ran.frozen != composed.frozen else {}), as_it_ran
    # The old option is gone. If it was only renamed, the XP has no key that the new one lacks.
    stored = xp.frozen_config() or {}
    return drift | references | (choices if _lacks_keys(composed.config, stored) else {}), composed


def _lacks_keys(config: Any, stored: Any) -> bool:
    both = isinstance(config, dict) and isinstance(stored, dict)
    return both and any(key not in config or _lacks_keys(config[key], value) for key, value in stored.items())
