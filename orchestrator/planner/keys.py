"""Where a trainer's config has the planner's values, both to write trials and to read them back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import UsageError, did_you_mean, raise_all
from ..experiment.config import from_yaml, leaves, read_checked
from ..text import shorten
from .job import RECOMPUTATIONS, SHARDINGS

Settings = dict[str, Any]
"""Values by their dotted config keys. A key may have Hydra's `+` before it."""

UNSPLIT: dict[str, Any] = {
    "tp": 1,
    "pp": 1,
    "cp": 1,
    "ep": 1,
    "interleave": 1,
    "sharding": "none",
    "recompute": "none",
}
"""What a trainer does, if it has no key for that."""
SHAPE = ("layers", "hidden", "heads", "kv_heads", "ffn", "vocab", "experts", "active_experts")
FIELDS = (
    *UNSPLIT,
    "dp",
    "micro_batch",
    "accumulation",
    "seq_len",
    "global_batch",
    "gpus",
    "steps",
    *SHAPE,
)
MEASURES = ("step_seconds", "memory_gb")
_WORDS = {"sharding": SHARDINGS, "recompute": RECOMPUTATIONS}


@dataclass
class Keys:
    """The config keys of one trainer. A grid of trials stores these fields by name."""

    fields: dict[str, str | dict[Any, Settings]]
    """Each field's key, or for each of its values, the settings."""
    always: Settings = field(default_factory=dict)
    """What makes an XP a trial."""
    measured: dict[str, str] = field(default_factory=dict)
    """The metrics to read, in place of those that orch records."""

    def choices(self, name: str) -> list[Any] | None:
        """Return the values of a field that the config can express, or None for any."""
        if name not in self.fields:
            return [UNSPLIT[name]] if name in UNSPLIT else None
        key = self.fields[name]
        return None if isinstance(key, str) else list(key)

    def names(self, name: str) -> set[str]:
        """Return the config keys that make up a field."""
        key = self.fields[name]
        if isinstance(key, str):
            return {key.lstrip("+")}
        return {setting.lstrip("+") for settings in key.values() for setting in settings}

    def write(self, values: Mapping[str, Any]) -> Settings:
        """Return the settings that give these fields these values."""
        settings: Settings = {}
        for name, value in values.items():
            key = self.fields.get(name)
            if isinstance(key, str):
                settings[key] = value
            elif key is not None:
                settings |= key[value]
        return settings

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the fields to which a flat config gives a valid value.

        If the settings of several values match, the last in the table counts.
        """
        values: dict[str, Any] = {}
        for name, key in self.fields.items():
            if isinstance(key, str):
                value = config.get(key.lstrip("+"))
                matches = [value] if _is_valid(name, value) else []
            else:
                matches = [value for value, settings in key.items() if _has(config, settings)]
            if matches:
                values[name] = matches[-1]
        return values


def _has(config: Mapping[str, Any], settings: Settings) -> bool:
    return all(config.get(key.lstrip("+")) == value for key, value in settings.items())


def _is_valid(name: str, value: Any) -> bool:
    if name in _WORDS:
        return value in _WORDS[name]
    least = 0 if name == "experts" else 1
    return type(value) is int and value >= least


_BATCH = {
    "micro_batch": "parallel.micro_batch",
    "recompute": "parallel.recompute",
    "global_batch": "dataset.batch_size",
    "steps": "optim.updates_per_epoch",
}
_TRIAL = {
    "optim.epochs": 1,
    "checkpoint.use": False,
    "valid.every": 0,
    "evaluate.every": 0,
    "generate.every": 0,
}
_UNSHARDED = {"none": {"fsdp.use": False}}

SOLVER = Keys(
    {
        **{name: f"parallel.{name}" for name in ("tp", "pp", "cp", "ep", "interleave")},
        "sharding": _UNSHARDED
        | {f"zero{stage}": {"fsdp.use": True, "fsdp.stage": stage} for stage in (1, 2, 3)},
        **_BATCH,
    },
    _TRIAL,
)
WHOLE_SOLVER = Keys({"sharding": _UNSHARDED | {"zero3": {"fsdp.use": True}}, **_BATCH}, _TRIAL)
"""For a solver that doesn't declare how its model splits."""
FINE_TUNING = Keys(WHOLE_SOLVER.fields | {"seq_len": "solver.max_length"}, _TRIAL)
LM = Keys(
    {name: f"model.{name}" for name in SHAPE}
    | {"hidden": "model.dim", "ffn": "model.hidden", "seq_len": "model.context"}
    | SOLVER.fields,
    _TRIAL | {"solver.random_tokens": True},
)


def _settings(given: Any, where: str, problems: list[str]) -> Settings:
    if isinstance(given, dict | None):
        return dict(leaves(given or {}))
    problems.append(
        f"{where} is {shorten(repr(given))}, but must be config keys with their values."
    )
    return {}


def _settings_by_value(
    name: str, table: dict[Any, Any], where: str, problems: list[str]
) -> dict[Any, Settings]:
    """Check a field that is given as settings for each of its values."""
    checked = {
        value: _settings(settings, f"{where}: {name}.{value}", problems)
        for value, settings in table.items()
    }
    wanted = f"one of {', '.join(_WORDS[name])}" if name in _WORDS else "a whole number above 0"
    problems += [
        f"{where}: {name} has settings for {shorten(repr(value))}, which must be {wanted}."
        for value in table
        if not _is_valid(name, value)
    ]
    return checked


def keys_from(given: Mapping[Any, Any], where: str) -> Keys:
    """Check the content of a file for `--keys`. Errors call the file `where`."""
    keys = Keys({})
    problems: list[str] = []
    known = (*FIELDS, *MEASURES)
    for name, key in given.items():
        if name == "always":
            keys.always = _settings(key, f"{where}: always", problems)
        elif name not in known:
            hint = did_you_mean(str(name), known) or f" It takes: always, {', '.join(known)}."
            problems.append(
                f"{where} has {shorten(repr(name))}, which the planner has no value for.{hint}"
            )
        elif isinstance(key, str) and key:
            table = keys.measured if name in MEASURES else keys.fields
            table[name] = key
        elif isinstance(key, dict) and key and name in UNSPLIT:
            keys.fields[name] = _settings_by_value(name, key, where, problems)
        else:
            what = "a metric's name" if name in MEASURES else "a config key"
            if name in UNSPLIT:
                what += ", or the settings for each value"
            problems.append(f"{where}: {name} is {shorten(repr(key))}, but must be {what}.")
    if "steps" not in given:
        problems.append(
            f"{where} has no `steps`, so a trial would not be short. Add the key that bounds them."
        )
    if not given.keys() & {"micro_batch", "accumulation"}:
        problems.append(
            f"{where} has neither `micro_batch` nor `accumulation`. Add the key for one of them."
        )
    raise_all(problems)
    return keys


def read_keys(path: Path) -> Keys:
    """Read a file for `--keys`."""
    if not path.is_file():
        raise UsageError(
            f"There is no file {shorten(str(path), 200)}. Give --keys a YAML file of config keys."
        )
    given = from_yaml(read_checked(path))
    if not isinstance(given, dict):
        raise UsageError(
            f"{path} holds a {type(given).__name__}. Write a line for each field, as in `tp: "
            "train.tp`."
        )
    return keys_from(given, str(path))
