"""Overrides of the `slurm` settings that orch knows, where the config doesn't list them."""

from collections.abc import Callable

from ..experiment.config import ABSENT, Config, value_at
from .explanations import is_slurm_setting
from .overrides import key_of
from .signature import ChangedKey


def with_settings_added(overrides: list[str], defaults: Callable[[], Config]) -> list[str]:
    """Write `++` before each such override that has no plus, and that Hydra would refuse.

    Args:
        overrides: They are simplified.
        defaults: Gives the config as the overrides' choices of groups leave it.
    """
    forms = {override.partition("=")[0] for override in overrides}

    def needs_plus(key: str) -> bool:
        adding_forms = (f"+{key}", f"++{key}", "+slurm", "++slurm")
        may_be_unlisted = is_slurm_setting(key) and forms.isdisjoint(adding_forms)
        return may_be_unlisted and value_at(defaults(), key) is ABSENT

    return [f"++{text}" if needs_plus(text.partition("=")[0]) else text for text in overrides]


def without_added_section(changed: list[ChangedKey], overrides: list[str]) -> list[ChangedKey]:
    """The changes, less a `slurm` section that only `++` has made. Dora signs any new section."""
    added = {key_of(override) for override in overrides if override.startswith("++slurm.")}

    def is_added(change: ChangedKey) -> bool:
        is_section = change.key == "slurm" and isinstance(change.value, dict)
        return is_section and added == {f"slurm.{key}" for key in change.value}

    return [change for change in changed if not is_added(change)] if added else changed
