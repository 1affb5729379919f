"""Comparing a wanted config with what an XP ran with: values, choices of groups and references."""

import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..experiment.config import ABSENT, Config, from_yaml, to_dictconfig, to_yaml, value_at
from ..experiment.xp import XP, LastRun
from .composed import Composed
from .drift import Drift, find_drift, with_frozen
from .overrides import key_of, to_overrides

if TYPE_CHECKING:
    from .compose import Composer

_REFERENCE = re.compile(r"\$\{ *(\w[\w.]*) *\}")


def compare(
    composer: "Composer", composed: Composed, xp: XP, last: LastRun | None
) -> tuple[Drift, Composed]:
    """The XP's drift, and the config that `--on-drift keep` takes new keys from.

    `composed` is what its overrides give today, and `last` is its newest attempt.
    """
    drift = _without_rewordings(composed, xp, composed.drift_of(xp))
    if last is None:
        return drift, composed
    choices = _moved_choices(composed, last)
    references = _moved_references(composer, composed, last)
    if not choices and not references:
        return drift, composed
    old = {key: change["old"] for key, change in (choices | references).items()}
    try:
        as_it_ran = composer.compose([*composed.overrides, *to_overrides(old, composer.groups)])
        choices_matter = as_it_ran.frozen != composed.frozen
    except UsageError:
        # The old option is gone. If it was only renamed, the XP has no key that the new one lacks.
        as_it_ran = composed
        choices_matter = _lacks_keys(composed.config, xp.frozen_config() or {})
    return drift | references | (choices if choices_matter else {}), as_it_ran


def _moved_choices(composed: Composed, last: LastRun) -> Drift:
    """The groups with another default option, which may differ only in which keys it has."""
    today = composed.choices
    return {
        group: {"old": old, "new": today[group]}
        for group, old in last.choices.items()
        if today.get(group, old) != old
    }


def _moved_references(composer: "Composer", composed: Composed, last: LastRun) -> Drift:
    """The changed defaults of excluded keys that a frozen key interpolates."""
    if not composed.follows_hydra:
        return {}
    referenced = set(_REFERENCE.findall(to_yaml(composed.frozen)))
    referenced -= {key_of(override) for override in (*composed.overrides, *last.overrides)}
    keys = sorted(
        key for key in referenced if composer.excludes(key) and not key.startswith("dora.")
    )
    if not keys:
        return {}
    return find_drift(_values_at(from_yaml(last.config), keys), _values_at(composed.config, keys))


def _values_at(config: Config, keys: list[str]) -> Config:
    values = {key: value_at(config, key) for key in keys}
    return {key: value for key, value in values.items() if value is not ABSENT}


def _without_rewordings(composed: Composed, xp: XP, drift: Drift) -> Drift:
    """The drift less what resolves as before, as `2` and `${cores}` do while `cores` is 2."""
    reworded = [key for key, change in drift.items() if "${" in str(change)]
    if not reworded or not composed.follows_hydra:
        return drift
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    then = to_dictconfig(with_frozen(composed.config, xp.frozen_config() or {}))
    today = to_dictconfig(composed.config)
    drift = dict(drift)
    for key in reworded:
        with suppress(OmegaConfBaseException):
            old, new = (OmegaConf.select(cfg, key, default=object()) for cfg in (then, today))
            if old == new:
                del drift[key]
    return drift


def _lacks_keys(config: Any, stored: Any) -> bool:
    if not (isinstance(config, dict) and isinstance(stored, dict)):
        return False
    return any(key not in config or _lacks_keys(config[key], part) for key, part in stored.items())
