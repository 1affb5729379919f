"""Composing an XP's overrides on today's defaults, to see how those differ from the XP's."""

from collections.abc import Iterator

from ...config.comparison import compare
from ...config.compose import Composer
from ...config.composed import Composed
from ...config.equivalent_xps import forced
from ...config.overrides import key_of
from ...config.programs import without_program
from ...errors import UsageError
from ...experiment.config import from_yaml, value_at
from ...experiment.xp import XP, LastRun
from ...snapshot.changes import KEY, InputChange, added_keys, drift_changes
from ...snapshot.fingerprints import digest
from ...text import shorten


def _overrides_for_today(composer: Composer, xp: XP) -> Iterator[str]:
    """Yield an XP's overrides so that no excluded key or unset variable keeps it from composing."""
    for override in without_program(xp.identity.overrides):
        if not composer.excludes(key_of(override)):
            key, _, value = override.partition("=")
            yield forced(f"{key}=set" if "${oc.env:" in value else override, composer.groups)


def _hydra_changes(composer: Composer, composed: Composed, last: LastRun) -> list[InputChange]:
    """Return the changed defaults under `hydra`, which no frozen config holds."""
    then, today = last.hydra_settings, composed.hydra_settings
    if then is None or today is None:
        return []
    overridden = tuple(f"{key_of(override)}." for override in last.overrides)
    changes = []
    for key in sorted(then.keys() | today.keys()):
        is_default = not (composer.excludes(key) or f"{key}.".startswith(overridden))
        if is_default and then.get(key) != today.get(key):
            changes.append(InputChange(KEY, key, today.get(key, ""), f"{key} has changed"))
    return changes


def default_changes(composer: Composer, xp: XP) -> list[InputChange]:
    """Return the defaults that have another value, that are new, and that are gone."""
    try:
        composed = composer.compose(list(_overrides_for_today(composer, xp)))
    except UsageError as error:
        cause = f"its overrides no longer fit the config files: {shorten(str(error), 200)}"
        return [InputChange(KEY, "", digest(cause), cause)]
    _, last_run = xp.last_run()
    drift, _ = compare(composer, composed, xp, last_run)
    frozen = xp.frozen_config() or {}
    removed = [
        InputChange(KEY, change.name, "", f"{change.name} is no longer among the defaults")
        for change in added_keys(composed.config, frozen, drift)
    ]
    given = from_yaml(last_run.config) if last_run else {}  # With the keys that were excluded then.
    added = [
        change
        for change in added_keys(frozen, composed.frozen, drift)
        if value_at(given, change.name) != value_at(composed.frozen, change.name)
    ]
    of_hydra = _hydra_changes(composer, composed, last_run) if last_run else []
    return [*drift_changes(drift), *added, *removed, *of_hydra]
