"""Signatures: the hash of how a config differs from its defaults, equal to Dora's."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from operator import itemgetter
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import InterpolationResolutionError, MissingMandatoryValue

from ..errors import UsageError
from ..experiment.config import Config, is_excluded
from ..secrets import as_given

_UNSET, _IN_THE_JOB = object(), object()
_encode = json.JSONEncoder(default=str).encode
_LIKE_A_NUMBER = re.compile(
    r"-?((0|[1-9][0-9]*)(\.[0-9]+)?(e[+-][0-9]+)?|inf)|nan|[Tt]rue|[Ff]alse"
)
_LITERALLY = "If it is meant as plain text, bind launcher.literal(text)."


@dataclass(slots=True)
class ChangedKey:
    """A key whose value differs from its default."""

    key: str
    value: Any
    """Resolved, so it may hold a secret, and is never stored."""
    written: Any
    """The value before it was resolved."""
    implied: bool = False
    """Whether it changed only because it interpolates a key that did."""
    path: tuple[Any, ...] = ()
    """The keys that `key` joins."""


def is_left_for_the_worker(error: Exception) -> bool:
    """Whether a value can't be resolved for lack of something that the job may well have."""
    causes = ("Environment variable", "HydraConfig", "MissingMandatory")
    return any(cause in str(error) for cause in causes)


def needs_running_hydra(error: Exception) -> bool:
    """Whether a value can't be resolved since it has a `${hydra:...}`."""
    return "HydraConfig" in str(error)


def _value(cfg: DictConfig, key: Any) -> Any:
    """The resolved value. _IN_THE_JOB if it needs Hydra, and _UNSET if it lacks something else."""
    try:
        return cfg[key]
    except MissingMandatoryValue:
        return _UNSET
    except InterpolationResolutionError as error:
        if is_left_for_the_worker(error):
            return _IN_THE_JOB if needs_running_hydra(error) else _UNSET
        message = f"{error.full_key} can't be resolved: {str(error).splitlines()[0]}"
        if "Unsupported interpolation type" in str(error):
            message += (
                ". Name the module that registers this resolver in `imports`, under [tool.orch]."
            )
        elif "Interpolation key" in str(error):
            message += f". {_LITERALLY}"
        raise UsageError(message) from None


def _plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, enum_to_str=True)
    return value.name if isinstance(value, Enum) else value


def share_clock(base: DictConfig, cfg: DictConfig, base_written: Config) -> None:
    """Give both configs the same `${now:...}`, so that the passing of a second is not a change."""
    clock = OmegaConf.create()
    times = OmegaConf.get_cache(clock)["now"] = OmegaConf.get_cache(base)["now"]
    for call in set(re.findall(r"\$\{now:[^{}]*\}", str(base_written))):
        clock.now = call
        OmegaConf.resolve(clock)
    # Other resolvers are cached by the text of their arguments, which an override doesn't change.
    OmegaConf.clear_cache(cfg)
    OmegaConf.get_cache(cfg)["now"] = dict(times)


def written_at(written: Any, key: Any) -> Any:
    """A child's unresolved value. The children of an interpolation are all written as that."""
    return written.get(key, written) if isinstance(written, dict) else written


def has_mapping_at(written: Any, key: Any) -> bool:
    return isinstance(written, dict) and isinstance(written.get(key), dict)


def changes(
    base: DictConfig,
    cfg: DictConfig,
    base_written: Any,
    cfg_written: Any,
    exclude: Sequence[str],
    parents: tuple[Any, ...] = (),
) -> Iterator[ChangedKey]:
    """How `cfg` differs from `base`. The `_written` arguments are the same two, unresolved."""
    old_keys, new_keys = set(base.keys()), set(cfg.keys())
    for key in [*cfg.keys(), *(old_keys - new_keys)]:
        path = (*parents, key)
        name = ".".join(map(str, path))
        excluded = is_excluded(name, exclude)
        if key not in new_keys:
            if not excluded:
                yield ChangedKey(f"~{name}", None, None)
            continue
        if excluded and not has_mapping_at(base_written, key):
            continue
        was_written, written = written_at(base_written, key), written_at(cfg_written, key)
        old = _value(base, key) if key in old_keys else _UNSET
        new = _value(cfg, key)
        same_text = key in old_keys and repr(was_written) == repr(written)  # NaN != NaN
        if isinstance(old, DictConfig) and isinstance(new, DictConfig):
            yield from changes(old, new, was_written, written, exclude, path)
        elif new is _UNSET:
            if not same_text:
                raise _has_no_value(name, written)
        elif new is _IN_THE_JOB:
            if not (same_text or excluded):
                yield ChangedKey(name, written, written, path=path)
        elif not excluded and (old is _UNSET or old is _IN_THE_JOB or old != new):
            yield ChangedKey(name, _plain(new), written, implied=same_text, path=path)


def _has_no_value(name: str, written: Any) -> UsageError:
    advice = f" {_LITERALLY}" if written == "???" else ""
    return UsageError(
        f"{name}={written} has no value here, and the signature depends on it. "
        f"Set the variable or key that it needs, or list it in dora.exclude.{advice}"
    )


def digest(delta: Sequence[ChangedKey], quoted: Collection[str] = ()) -> str:
    """The whole hash. A signature is its first 8 digits, or more if another XP already has those.

    JSON writes the keys 1 and "1" alike. So such a key is marked if it is among those that an
    override has `quoted`, which Dora can't do.
    """
    marked = {key: f"\ud800{key}" for key in quoted if _LIKE_A_NUMBER.fullmatch(key)}

    def mark(value: Any) -> Any:
        if isinstance(value, dict):
            return {marked.get(key, key): mark(item) for key, item in value.items()}
        return [mark(item) for item in value] if isinstance(value, list) else value

    def entry(change: ChangedKey) -> list[Any]:
        if not marked or not change.path:
            return [change.key, change.value]
        return [".".join(str(marked.get(key, key)) for key in change.path), mark(change.value)]

    entries = sorted(map(entry, delta), key=itemgetter(0))
    text = _encode(entries)
    if " }" in text:  # A list or a mapping may hold a reference that stands for a secret.
        text = _encode(
            [[key, value if isinstance(value, str) else as_given(value)] for key, value in entries]
        )
    return hashlib.sha1(text.encode()).hexdigest()
