"""Where a trainer's config has the planner's values. It is read both ways: to write trials, and to understand them."""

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
    fields: dict[str, str | dict[Any, Settings]]
    """Each field's key, or for each of its values, the settings."""
    always: Settings = field(default_factory=dict)
    """What makes an XP a trial."""
    measured: dict[str, str] = field(default_factory=dict)
    """The metrics to read, in place of those that orch records."""

    def choices(self, name: str) -> list[Any] | None:
        """The values that can be written. None for any."""
        if name not in self.fields:
            return [UNSPLIT[name]] if name in UNSPLIT else None
        return None if isinstance(table := self.fields[name], str) else list(table)

    def names(self, name: str) -> set[str]:
        """The config keys that make up a field."""
        key = self.fields[name]
        return {
            one.lstrip("+")
            for settings in ([[key]] if isinstance(key, str) else key.values())
            for one in settings
        }

    def write(self, values: Mapping[str, Any]) -> Settings:
        settings: Settings = {}
        for name, value in values.items():
            if isinstance(key := self.fields.get(name), str):
                settings[key] = value
            elif key is not None:
                settings |= key[value]
        return settings

    def read(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that a config gives a valid value. Of several that match, the last in the table counts."""
        found: dict[str, Any] = {}
        for name, key in self.fields.items():
            if not isinstance(key, str):
                for value, settings in key.items():
                    if all(
                        config.get(one.lstrip("+")) == wanted for one, wanted in settings.items()
                    ):
                        found[name] = value
            elif _is_valid(name, value := config.get(key.lstrip("+"))):
                found[name] = value
        return found


def _is_valid(name: str, value: Any) -> bool:
    return (
        value in _WORDS[name]
        if name in _WORDS
        else type(value) is int and value >= (name != "experts")
    )


_BATCH = {"micro_batch": "parallel.micro_batch", "recompute": "parallel.recompute"}
_BATCH |= {"global_batch": "dataset.batch_size", "steps": "optim.updates_per_epoch"}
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
"""For one that doesn't declare how its model splits."""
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


def keys_from(given: Mapping[Any, Any], where: str) -> Keys:
    keys, problems = Keys({}), list[str]()
    for name, key in given.items():
        if name == "always":
            keys.always = _settings(key, f"{where}: always", problems)
        elif name not in (known := (*FIELDS, *MEASURES)):
            hint = did_you_mean(str(name), known) or f" It takes: always, {', '.join(known)}."
            problems.append(
                f"{where} has {shorten(repr(name))}, which the planner has no value for.{hint}"
            )
        elif isinstance(key, str) and key:
            (keys.measured if name in MEASURES else keys.fields)[name] = key
        elif isinstance(key, dict) and key and name in UNSPLIT:
            keys.fields[name] = {
                one: _settings(key[one], f"{where}: {name}.{one}", problems) for one in key
            }
            wanted = (
                f"one of {', '.join(_WORDS[name])}" if name in _WORDS else "a whole number above 0"
            )
            wrong = (shorten(repr(one)) for one in key if not _is_valid(name, one))
            problems += [
                f"{where}: {name} has settings for {one}, which must be {wanted}." for one in wrong
            ]
        else:
            what = "a metric's name" if name in MEASURES else "a config key"
            what += ", or the settings for each value" * (name in UNSPLIT)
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
    if not path.is_file():
        raise UsageError(
            f"There is no file {shorten(str(path), 200)}. Give --keys a YAML file of config keys."
        )
    if not isinstance(given := from_yaml(read_checked(path)), dict):
        raise UsageError(
            f"{path} holds a {type(given).__name__}. Write a line for each field, as in `tp: train.tp`."
        )
    return keys_from(given, str(path))
