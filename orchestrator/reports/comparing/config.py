"""How the configs that two XPs ran with differ. Values stay unresolved, so no secret shows."""

import dataclasses
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from ...backends.registry import capabilities_of
from ...config.resources import Resources
from ...errors import RecordError
from ...experiment.attempt import Attempt
from ...experiment.config import in_scope, leaves
from ...experiment.dora_format import read_choices
from ...experiment.files import DORA_CONFIG
from ...states.ran_with import changes_of_config, telling_attempt
from ...states.status import Status

Values = dict[str, Any]
"""By dotted key."""


@dataclass
class KeyChange:
    """A key or a config group in which two XPs differ."""

    key: str
    sides: dict[str, Any]
    """The value of "a" and of "b", where that side has the key."""
    excluded: bool = False
    """It is outside the signature."""
    is_group: bool = False


@dataclass
class _RanWith:
    """What is known of the config that an XP ran with."""

    values: Values
    signed: set[str]
    """The keys that the signature covers."""
    choices: Values = field(default_factory=dict)
    has_excluded: bool = True
    """Whether `values` has the keys outside the signature too."""


def written(value: Any) -> str:
    """Return a value as text that tells 1, 1.0, "1" and true apart."""
    if isinstance(value, dict):
        items = (f"{written(key)}: {written(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(written, value)) + "]"
    if value is None or isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False)
    return str(value)


def compare_configs(a: Status, b: Status) -> tuple[list[KeyChange], list[str]]:
    """Return the keys that differ, those in the signature first, and notes on what is left out."""
    notes: list[str] = []
    first, second = _read_with_notes(a, notes), _read_with_notes(b, notes)
    if first is None or second is None:
        return _changes(_overridden(a), _overridden(b)), notes
    changes = _compare(first, second)
    if a.sig != b.sig and all(change.excluded for change in changes):
        notes.append(
            "The signatures differ though these keys read the same: an interpolation such as "
            "${oc.env:...} had another value, a default was named outright, or the defaults "
            "changed in between."
        )
    return changes, notes


def _overridden(status: Status) -> Values:
    return {key.replace("-", "_"): value for key, value in status.delta}


def _read_with_notes(status: Status, notes: list[str]) -> _RanWith | None:
    sig, config = status.sig, None
    try:
        config = _read(status)
    except RecordError as error:
        notes.append(f"{error}.")
    if config is None:
        notes.append(f"The config of {sig} is not known, so only the overrides are compared.")
    elif not config.has_excluded:
        notes.append(
            f"{sig} has no attempt of orch's, so keys outside the signature are not compared."
        )
    notes += changes_of_config(status)
    if status.drift:
        notes.append(
            f"The defaults have drifted under {sig}. These are the values that it ran with."
        )
    return config


def _read(status: Status) -> _RanWith | None:
    """Read the config of orch's attempt, or else the one that Dora stored, or the frozen one."""
    xp, attempt = status.xp, telling_attempt(status)
    frozen = xp.frozen_config()
    if frozen is None:
        return None
    stored = dict(leaves(frozen))
    if attempt and attempt.number:
        values = dict(leaves(attempt.config()))
        values |= _granted(attempt, values)
        return _RanWith(values, values.keys() & stored.keys(), attempt.spec.choices)
    if xp.config_path != xp.folder / DORA_CONFIG:
        return _RanWith(stored, set(stored), has_excluded=False)
    patterns = stored.get("dora.exclude")
    patterns = list(map(str, patterns)) if isinstance(patterns, list) else []
    signed = {key for key, _ in leaves(in_scope(frozen, [*patterns, "dora.*", "slurm.*"]))}
    return _RanWith(stored, signed, read_choices(xp.folder))


def _granted(attempt: Attempt, values: Values) -> Values:
    """Return the resources that a grid, a flag or the site set, which the config doesn't show."""
    if not capabilities_of(attempt.spec).is_queued or isinstance(values.get("slurm"), str):
        return {}
    # Resources are stored resolved, and a site's `setup` lines may export a token.
    may_be_secret = {"setup"} | {
        key.split(".")[1]
        for key, value in values.items()
        if key.startswith("slurm.") and "${" in str(value)
    }
    defaults = dataclasses.asdict(Resources())
    granted = {
        name: value
        for name, value in attempt.spec.resources.items()
        if name not in may_be_secret and value != values.get(f"slurm.{name}", defaults.get(name))
    }
    return dict(leaves(granted, "slurm."))


def _changes(a: Values, b: Values) -> list[KeyChange]:
    changes = []
    for key in a | b:
        sides = {side: values[key] for side, values in (("a", a), ("b", b)) if key in values}
        if len(sides) == 1 or written(a[key]) != written(b[key]):
            changes.append(KeyChange(key, sides))
    return changes


def _has_section(keys: Iterable[str], name: str) -> bool:
    return any(key.startswith(f"{name}.") for key in keys)


def _compare(a: _RanWith, b: _RanWith) -> list[KeyChange]:
    signed, all_keys = a.signed | b.signed, a.values.keys() | b.values.keys()
    changes = _changes(a.values, b.values)
    for change in changes:
        change.excluded = change.key not in signed
    if not (a.has_excluded and b.has_excluded):
        changes = [change for change in changes if not change.excluded]
    groups = _changes(a.choices, b.choices) if a.choices and b.choices else []
    for group in groups:
        group.is_group = True
        group.excluded = _has_section(all_keys, group.key) and not _has_section(signed, group.key)
        if group.key in all_keys:
            group.key += " (group)"
    return sorted([*groups, *changes], key=lambda change: change.excluded)
