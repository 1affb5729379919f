"""How today's defaults differ from those that an XP had. This takes Hydra, so it is imported only when needed."""

from collections.abc import Iterator

from ...config.comparison import compare
from ...config.compose import Composer
from ...config.equivalent_xps import forced
from ...config.overrides import key_of
from ...errors import UsageError
from ...experiment.config import from_yaml, value_at
from ...experiment.xp import XP
from ...snapshot.fingerprints import digest
from ...snapshot.inputs import KEY, Change, added_keys, drift_changes
from ...text import shorten


def _overrides_for_today(composer: Composer, xp: XP) -> Iterator[str]:
    """Neither an excluded key that has gone, nor a variable that is unset here, must keep it from composing."""
    for override in xp.identity.overrides:
        if not composer.excludes(key_of(override)):
            key, _, value = override.partition("=")
            yield forced(f"{key}=set" if "${oc.env:" in value else override, composer.groups)


def default_changes(composer: Composer, xp: XP) -> list[Change]:
    try:
        composed = composer.compose(list(_overrides_for_today(composer, xp)))
    except UsageError as error:
        cause = f"its overrides no longer fit the config files: {shorten(str(error), 200)}"
        return [Change(KEY, "", digest(cause), cause)]
    last = xp.last_run()[1]
    drift, _ = compare(composer, composed, xp, last)
    frozen = xp.frozen_config() or {}
    removed = [
        Change(KEY, gone.name, "", f"{gone.name} is no longer among the defaults")
        for gone in added_keys(composed.config, frozen, drift)
    ]
    given = from_yaml(last.config) if last else {}  # It has the keys that were excluded then.
    added = [
        new
        for new in added_keys(frozen, composed.frozen, drift)
        if value_at(given, new.name) != value_at(composed.frozen, new.name)
    ]
    return [*drift_changes(drift), *added, *removed]
