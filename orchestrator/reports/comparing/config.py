"""How the configs that two XPs ran with differ. Values stay unresolved, so no secret shows."""

import dataclasses
import json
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


@dataclass
class KeyChange:
    key: str
    sides: dict[str, Any]
    """The value of "a" and of "b", where that side has the key."""
    excluded: bool = False
    is_group: bool = False


@dataclass
class _Given:
    """An XP's config by dotted key. What isn't known is None."""

    signed: dict[str, Any] | None = None
    excluded: dict[str, Any] | None = None
    choices: dict[str, Any] = field(default_factory=dict)


def written(value: Any) -> str:
    """Text that tells 1, 1.0, "1" and true apart."""
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{written(key)}: {written(item)}" for key, item in value.items()) + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(map(written, value)) + "]"
    return (
        json.dumps(value, ensure_ascii=False)
        if value is None or isinstance(value, str | bool)
        else str(value)
    )


def _granted(attempt: Attempt, values: dict[str, Any]) -> dict[str, Any]:
    """The resources that a grid, a flag or the site set, which the config doesn't show. They are stored resolved."""
    if not capabilities_of(attempt.spec).is_queued or isinstance(values.get("slurm"), str):
        return {}
    usual = dataclasses.asdict(Resources())
    secret = {
        key.split(".")[1]
        for key, value in values.items()
        if key.startswith("slurm.") and "${" in str(value)
    }
    secret.add("setup")  # A site's lines come from the user's own files, and may export a token.
    asked = {
        name: value
        for name, value in attempt.spec.resources.items()
        if name not in secret and value != values.get(f"slurm.{name}", usual.get(name))
    }
    return dict(leaves(asked, "slurm."))


def _read(status: Status) -> _Given:
    xp, attempt = status.xp, telling_attempt(status)
    frozen = xp.frozen_config()
    if attempt and attempt.number and frozen is not None:
        values, scope = dict(leaves(attempt.config())), dict(leaves(frozen))
        values |= _granted(attempt, values)
        signed = {key: value for key, value in values.items() if key in scope}
        return _Given(
            signed, {key: values[key] for key in values if key not in scope}, attempt.spec.choices
        )
    if frozen is None:
        return _Given()
    if xp.config_path != xp.folder / DORA_CONFIG:
        return _Given(dict(leaves(frozen)))
    values = dict(leaves(frozen))
    own = values.get("dora.exclude")
    signed = dict(
        leaves(
            in_scope(frozen, [*map(str, own if isinstance(own, list) else []), "dora.*", "slurm.*"])
        )
    )
    return _Given(
        signed, {key: values[key] for key in values if key not in signed}, read_choices(xp.folder)
    )


def _changes(a: dict[str, Any], b: dict[str, Any]) -> list[KeyChange]:
    pairs = {
        key: {side: one[key] for side, one in (("a", a), ("b", b)) if key in one} for key in a | b
    }
    return [
        KeyChange(key, sides)
        for key, sides in pairs.items()
        if len(sides) == 1 or written(a[key]) != written(b[key])
    ]


def _has_section(values: dict[str, Any] | None, name: str) -> bool:
    return any(key.startswith(f"{name}.") for key in values or {})


def _compare(a: _Given, b: _Given) -> list[KeyChange]:
    signed = (a.signed or {}) | (b.signed or {})
    whole = [(one.signed or {}) | (one.excluded or {}) for one in (a, b)]
    changes = _changes(*whole)
    for change in changes:
        change.excluded = change.key not in signed
    if a.excluded is None or b.excluded is None:
        changes = [change for change in changes if not change.excluded]
    groups = _changes(a.choices, b.choices) if a.choices and b.choices else []
    for group in groups:
        group.is_group = True
        group.excluded = _has_section(whole[0] | whole[1], group.key) and not _has_section(
            signed, group.key
        )
        group.key += " (group)" * any(group.key in values for values in whole)
    return sorted([*groups, *changes], key=lambda change: change.excluded)


def compare_configs(a: Status, b: Status) -> tuple[list[KeyChange], list[str]]:
    """The keys that differ, those in the signature first, and notes on what the list doesn't tell."""
    sides, notes = [], []
    for status in (a, b):
        try:
            sides.append(given := _read(status))
        except RecordError as error:
            sides.append(given := _Given())
            notes.append(f"{error}.")
        if given.signed is None:
            notes.append(
                f"The config of {status.sig} is not known, so only the overrides are compared."
            )
        elif given.excluded is None:
            notes.append(
                f"{status.sig} has no attempt of orch's, so keys outside the signature are not compared."
            )
        notes += changes_of_config(status)
        if status.drift:
            notes.append(
                f"The defaults have drifted under {status.sig}. These are the values that it ran with."
            )
    if any(side.signed is None for side in sides):
        return _changes(
            *({key.replace("-", "_"): value for key, value in one.delta} for one in (a, b))
        ), notes
    changes = _compare(*sides)
    if a.sig != b.sig and all(change.excluded for change in changes):
        notes.append(
            "The signatures differ though these keys read the same: an interpolation such as ${oc.env:...} had "
            "another value, a default was named outright, or the defaults changed in between."
        )
    return changes, notes
