"""The defaults that an XP had: its frozen config, without what its overrides set."""

from typing import Any

from ..config.overrides import key_of
from ..experiment.config import leaves
from ..experiment.xp import XP
from .fingerprints import digest


def overridden_keys(xp: XP) -> set[str]:
    return {*map(key_of, xp.identity.overrides), *(key for key, _ in xp.identity.delta)}


def defaults_digest(xp: XP, choices: dict[str, Any]) -> str:
    """Equal for XPs to which any edit of the config files does the same, such as those of one sweep."""
    overridden = overridden_keys(xp)
    frozen = leaves(xp.frozen_config() or {})
    values = sorted((key, "set" if key in overridden else repr(value)) for key, value in frozen)
    groups = sorted((group, str(option), group in overridden) for group, option in choices.items())
    return digest(ascii((values, groups, sorted(key for key in overridden if key.startswith("~")))))
