"""A wanted config against what an XP ran with: its values, its choices of groups, and what it interpolates."""

import re
from contextlib import suppress
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ..errors import UsageError
from ..experiment.config import ABSENT, from_yaml, is_excluded, to_dictconfig, to_yaml, value_at
from ..experiment.xp import XP, LastRun
from .compose import Composed, Composer
from .drift import Drift, find_drift, with_frozen
from .overrides import key_of, to_overrides

_REFERENCE = re.compile(r"\$\{ *(\w[\w.]*) *\}")


def _moved_choices(composed: Composed, last: LastRun) -> Drift:
    """Another default option can add keys and remove others, and leave every key that both have alone."""
    now = composed.choices
    return {
        group: {"old": old, "new": now[group]}
        for group, old in last.choices.items()
        if now.get(group, old) != old
    }


def _moved_references(composer: Composer, composed: Composed, last: LastRun) -> Drift:
    """Excluded keys that a frozen one interpolates. Overriding one gives another signature, but its default doesn't."""
    if composed.path == "dora":
        return {}
    referenced = set(_REFERENCE.findall(to_yaml(composed.frozen)))
    referenced -= {key_of(override) for override in (*composed.overrides, *last.overrides)}
    keys = [
        key
        for key in sorted(referenced)
        if composer.excludes(key) and not is_excluded(key, ["dora.*"])
    ]
    then, now = (from_yaml(last.config), composed.config) if keys else ({}, {})
    old = {key: value for key in keys if (value := value_at(then, key)) is not ABSENT}
    return find_drift(
        old, {key: value for key in keys if (value := value_at(now, key)) is not ABSENT}
    )


def _without_rewordings(composed: Composed, xp: XP, drift: Drift) -> Drift:
    """`workers: 2` and `workers: ${cores}` are the same while `cores` is 2, and have the same signature."""
    reworded = [key for key, change in drift.items() if "${" in str(change)]
    if not reworded or composed.path == "dora":
        return drift
    then, now = (
        to_dictconfig(with_frozen(composed.config, xp.frozen_config() or {})),
        to_dictconfig(composed.config),
    )
    same = set()
    for key in reworded:
        with suppress(OmegaConfBaseException):
            old, new = (OmegaConf.select(cfg, key, default=object()) for cfg in (then, now))
            same |= {key} if old == new else set()
    return {key: change for key, change in drift.items() if key not in same}


def compare(
    composer: Composer, composed: Composed, xp: XP, last: LastRun | None
) -> tuple[Drift, Composed]:
    """The drift, and the config that `--on-drift keep` adds new keys from. `last` is the XP's newest attempt."""
    drift = _without_rewordings(composed, xp, composed.drift_of(xp))
    if last is None:
        return drift, composed
    choices, references = (
        _moved_choices(composed, last),
        _moved_references(composer, composed, last),
    )
    if not (choices or references):
        return drift, composed
    with suppress(UsageError):
        old = {key: change["old"] for key, change in (choices | references).items()}
        as_it_ran = composer.compose([*composed.overrides, *to_overrides(old, composer.groups)])
        return drift | references | (
            choices if as_it_ran.frozen != composed.frozen else {}
        ), as_it_ran
    # The old option is gone. If it was only renamed, the XP has no key that the new one lacks.
    stored = xp.frozen_config() or {}
    return drift | references | (choices if _lacks_keys(composed.config, stored) else {}), composed


def _lacks_keys(config: Any, stored: Any) -> bool:
    both = isinstance(config, dict) and isinstance(stored, dict)
    return both and any(
        key not in config or _lacks_keys(config[key], value) for key, value in stored.items()
    )
