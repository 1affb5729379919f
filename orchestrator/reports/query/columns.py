"""The columns that a query shows unless told otherwise: the settings that vary, and the main metrics."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from ...experiment.config import is_excluded
from ...experiment.history import is_number
from ...experiment.xp import DORAS_CONFIG
from . import configs
from .fields import SAMPLE, Field, Fields
from .rows import STEP, Row

MAX_METRICS = 6
_LESSER = ("epoch", "duration", "lr", "step")


def _varying_under_one_choice(rows: Sequence[Row], groups: Sequence[str]) -> set[str]:
    """The keys that differ even among XPs with the same options of these groups."""
    alike = defaultdict(list)
    for row in rows:
        alike[repr([row.choices.get(group) for group in groups])].append(row.frozen)
    return {
        key
        for same in alike.values()
        for key, seen in configs.spellings(same).items()
        if len(seen) > 1
    }


def _place(group: str) -> str:
    """Where a group's keys are, unless its files say otherwise."""
    return (group.partition("@")[2] or group).replace("/", ".")


def is_within(key: str, other: str) -> bool:
    """`other` is the key itself, a mapping that holds it, or its group."""
    return key == other or key.startswith((f"{_place(other)}.", f"{other}/"))


def varying(rows: Sequence[Row]) -> list[str]:
    """The groups and keys that differ among the XPs. Keys that differ only through a group's option are left out.

    A key that some XPs lack, because it came into the defaults after them, doesn't vary by that alone.
    """
    values = configs.spellings(row.frozen for row in rows)
    distinct = list({repr(row.choices): row.choices for row in rows}.values())
    options = {
        group: {repr(one[group]) for one in distinct if group in one}
        for every in distinct
        for group in every
    }
    groups = [group for group, seen in options.items() if len(seen) > 1]
    changed = dict.fromkeys(row.key_of(key) for row in rows for key, _ in row.identity.delta)
    keys = [key for key, seen in values.items() if len(seen) > 1]
    # What was added or deleted by an override, and all that is known of an XP with no stored config.
    for key in changed:
        is_mapping = key not in values and key not in options
        inner = [other for other in values if other.startswith(f"{key}.")] if is_mapping else []
        for one in inner or [key]:
            if one not in keys and one not in groups and _differs(rows, one):
                (groups if one in options else keys).append(one)
    free = _varying_under_one_choice(rows, groups) if groups else set()
    own = [
        key
        for key in keys
        if key in free
        or any(is_within(key, other) for other in changed if other not in options)
        or not any(is_within(key, group) for group in groups)
    ]
    unsigned = _excluded_by_dora(rows)
    return [key for key in (*groups, *own) if not is_excluded(key, unsigned)]


def _excluded_by_dora(rows: Sequence[Row]) -> list[str]:
    """The config that Dora stores also has the keys outside the signature."""
    if not (doras := [row for row in rows if row.identity.config_file == DORAS_CONFIG]):
        return []
    listed = (configs.value_of(row.frozen, "dora.exclude") for row in doras[:SAMPLE])
    return [
        "dora.*",
        "slurm.*",
        *{str(pattern) for one in listed if isinstance(one, list) for pattern in one},
    ]


def _differs(rows: Sequence[Row], key: str) -> bool:
    first = repr(rows[0].written(key))
    return any(repr(row.written(key)) != first for row in rows)


def main_metrics(rows: Sequence[Row], fields: Fields) -> list[Field]:
    names: dict[str, None] = {}
    found = 0
    for row in rows:
        names.update((name, None) for name, value in row.metrics.items() if is_number(value))
        if (found := found + bool(row.metrics)) >= SAMPLE:
            break
    if not names:  # No epoch has ended, or the project logs only steps.
        names = {name: None for row in rows[:SAMPLE] for name in row.last_step}
        names = {f"{STEP}loss": None} if f"{STEP}loss" in names else names
    shown = [
        name
        for name in names
        if name.rpartition(".")[2] not in _LESSER and not name.startswith("generate.")
    ]
    repeats = [
        name
        for name in shown
        if name.startswith("evaluate.") and _repeats_valid(rows[:SAMPLE], name)
    ]
    by_worth = sorted(
        (name for name in shown if name not in repeats), key=lambda name: name.startswith("train.")
    )
    usual = [fields.metric(name) for name in shown if name in by_worth[:MAX_METRICS]]
    return usual + [fields[name] for name in _evaluations(rows)]


def _evaluations(rows: Sequence[Row]) -> list[str]:
    """Each evaluation's first metric comes before any one's second."""
    places: dict[str, int] = {}
    for row in islice((row for row in rows if row.glance.evaluated), SAMPLE):
        seen = Counter[str]()
        for name, value in row.evaluations.items():
            if is_number(value) and name.rpartition(".")[2] not in _LESSER:
                places.setdefault(name, seen[name.split(".")[1]])
                seen[name.split(".")[1]] += 1
    kept = sorted(places, key=places.__getitem__)[:MAX_METRICS]
    return [name for name in places if name in kept]


def _repeats_valid(rows: Sequence[Row], name: str) -> bool:
    """Without a dataset of its own, evaluation measures the validation data again."""
    twin = name.replace("evaluate.", "valid.", 1)
    return all(
        repr(row.metrics[name]) == repr(row.metrics.get(twin))
        for row in rows
        if name in row.metrics
    )
