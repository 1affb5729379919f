"""The columns that a listing has by default: the settings that vary, and the main metrics."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import islice

from ...experiment.config import is_excluded
from ...experiment.frozen_config import FlatConfig
from ...experiment.history import is_number
from ..goals import main_step_metrics
from .fields import SAMPLE, Field, Fields
from .rows import Row

MAX_METRICS = 6
MAX_STEP_METRICS = 4
_MINOR_METRICS = ("epoch", "duration", "lr", "step")


def is_within(key: str, other: str) -> bool:
    """Whether `other` is the key itself, a mapping that holds it, or its config group."""
    package = (other.partition("@")[2] or other).replace(
        "/", "."
    )  # Unless its files say otherwise.
    return key == other or key.startswith((f"{package}.", f"{other}/"))


def varying(rows: Sequence[Row]) -> list[str]:
    """Return the config groups and keys that differ among the XPs.

    Keys that differ only through a group's option are left out. So is a key that some XPs merely
    lack, because it came into the defaults after them.
    """
    values = FlatConfig.distinct_values(row.frozen for row in rows)
    options = _distinct_options(rows)
    groups = [group for group, seen in options.items() if len(seen) > 1]
    keys = [key for key, seen in values.items() if len(seen) > 1]

    # The overrides tell what was added or deleted, and all that is known of an XP without a config.
    overridden = dict.fromkeys(row.key_of(key) for row in rows for key, _ in row.identity.delta)
    for name in overridden:
        is_mapping = name not in values and name not in options
        inner_keys = [key for key in values if key.startswith(f"{name}.")] if is_mapping else []
        for key in inner_keys or [name]:
            if key not in keys and key not in groups and _differs(rows, key):
                (groups if key in options else keys).append(key)

    independent = _varying_under_equal_options(rows, groups) if groups else set()
    keys = [
        key
        for key in keys
        if key in independent
        or any(is_within(key, name) for name in overridden if name not in options)
        or not any(is_within(key, group) for group in groups)
    ]
    unsigned = _excluded_by_dora(rows)
    return [key for key in (*groups, *keys) if not is_excluded(key, unsigned)]


def _distinct_options(rows: Sequence[Row]) -> dict[str, set[str]]:
    """Return the options that each config group has in any of the XPs, by their `repr`."""
    options = defaultdict(set)
    for choices in {repr(row.choices): row.choices for row in rows}.values():
        for group, option in choices.items():
            options[group].add(repr(option))
    return dict(options)


def _varying_under_equal_options(rows: Sequence[Row], groups: Sequence[str]) -> set[str]:
    """Return the keys that differ even among XPs with the same options of these groups."""
    by_options = defaultdict(list)
    for row in rows:
        by_options[repr([row.choices.get(group) for group in groups])].append(row.frozen)
    return {
        key
        for configs in by_options.values()
        for key, seen in FlatConfig.distinct_values(configs).items()
        if len(seen) > 1
    }


def _excluded_by_dora(rows: Sequence[Row]) -> list[str]:
    """Return the patterns of keys outside the signature, which a config stored by Dora has too."""
    doras = [row for row in rows if not row.identity.digest and row.frozen]
    patterns = {"dora.*", "slurm.*"} if doras else set()
    for row in doras[:SAMPLE]:
        listed = row.frozen.get("dora.exclude")
        if isinstance(listed, list):
            patterns.update(map(str, listed))
    return list(patterns)


def _differs(rows: Sequence[Row], key: str) -> bool:
    first = repr(rows[0].written(key))
    return any(repr(row.written(key)) != first for row in rows)


def _is_minor(name: str) -> bool:
    return name.rpartition(".")[2] in _MINOR_METRICS


def main_metrics(rows: Sequence[Row], fields: Fields) -> list[Field]:
    """Return a few metrics each of epochs, of steps, of results and of `orch eval`.

    Of epochs, validation's are taken before others. Steps are of the XPs that have no epochs.
    """
    measured = list(islice((row for row in rows if row.metrics), SAMPLE))
    of_epochs = dict.fromkeys(
        name for row in measured for name, value in row.summary.metrics.items() if is_number(value)
    )
    names = [
        name
        for name in of_epochs
        if not (_is_minor(name) or name.startswith("generate.") or _repeats_valid(rows, name))
    ]
    kept = sorted(names, key=lambda name: name.startswith("train."))[:MAX_METRICS]
    of_results = list(dict.fromkeys(name for row in measured for name in row.summary.result))
    shown = [
        *(name for name in names if name in kept),
        *_step_names(rows)[:MAX_STEP_METRICS],
        *of_results[:MAX_METRICS],
    ]
    return [*map(fields.metric, shown), *(fields[name] for name in _evaluation_names(rows))]


def _step_names(rows: Sequence[Row]) -> list[str]:
    """Return the main step metrics of the XPs that have no epochs, by the oldest and the newest."""
    ends = [*rows[:SAMPLE], *rows[SAMPLE:][-SAMPLE:]]
    names = (name for row in ends if not row.summary.epochs for name in row.last_step)
    return main_step_metrics(dict.fromkeys(names))


def _evaluation_names(rows: Sequence[Row]) -> list[str]:
    """Return a few metrics of `orch eval`. Each evaluation's first comes before any second."""
    ranks: dict[str, int] = {}
    for row in islice((row for row in rows if row.brief.evaluated), SAMPLE):
        seen = Counter[str]()
        for name, value in row.evaluations.items():
            if is_number(value) and not _is_minor(name):
                evaluation = name.split(".")[1]
                ranks.setdefault(name, seen[evaluation])
                seen[evaluation] += 1
    kept = sorted(ranks, key=ranks.__getitem__)[:MAX_METRICS]
    return [name for name in ranks if name in kept]


def _repeats_valid(rows: Sequence[Row], name: str) -> bool:
    """Whether a metric of the `evaluate` stage has only measured the validation data again."""
    if not name.startswith("evaluate."):
        return False
    of_valid = name.replace("evaluate.", "valid.", 1)
    return all(
        repr(row.metrics[name]) == repr(row.metrics.get(of_valid))
        for row in rows[:SAMPLE]
        if name in row.metrics
    )
