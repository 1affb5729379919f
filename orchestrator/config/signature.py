"""Signatures: the hash of how a config differs from its defaults, equal to Dora's for the same config."""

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

_UNSET = object()
_encode = json.JSONEncoder(default=str).encode
_LIKE_A_NUMBER = re.compile(
    r"-?((0|[1-9][0-9]*)(\.[0-9]+)?(e[+-][0-9]+)?|inf)|nan|[Tt]rue|[Ff]alse"
)
_LITERALLY = "If it is meant as plain text, bind launcher.literal(text)."


@dataclass(slots=True)
class Change:
    """One entry of the difference. `value` is resolved and may hold a secret, so only `written` is ever stored."""

    key: str
    value: Any
    written: Any
    implied: bool = False
    """The key changed only because it interpolates one that did."""
    path: tuple[Any, ...] = ()
    """The keys that `key` joins."""


def is_left_for_the_worker(error: Exception) -> bool:
    return any(
        words in str(error) for words in ("Environment variable", "HydraConfig", "MissingMandatory")
    )


def holds_the_time(written: Any) -> bool:
    text = str(written)
    return "${now:" in text and bool(re.search(r"(?<!\\)(\\\\)*\$\{now:", text))


def _value(cfg: DictConfig, key: Any) -> Any:
    """The resolved value, or _UNSET if it is left for the worker to fill in."""
    try:
        return cfg[key]
    except MissingMandatoryValue:
        return _UNSET
    except InterpolationResolutionError as error:
        if is_left_for_the_worker(error):
            return _UNSET
        advice = ""
        if "Unsupported interpolation type" in str(error):
            advice = (
                ". Name the module that registers this resolver in `imports`, under [tool.orch]."
            )
        elif "Interpolation key" in str(error):
            advice = f". {_LITERALLY}"
        raise UsageError(
            f"{error.full_key} can't be resolved: {str(error).splitlines()[0]}{advice}"
        ) from None


def _plain(value: Any) -> Any:
    if OmegaConf.is_config(value):
        return OmegaConf.to_container(value, enum_to_str=True)
    return value.name if isinstance(value, Enum) else value


def share_clock(base: DictConfig, cfg: DictConfig, base_text: Config) -> None:
    """Give both configs the same `${now:...}`, so that the passing of a second is not a change."""
    clock = OmegaConf.create()
    times = OmegaConf.get_cache(clock)["now"] = OmegaConf.get_cache(base)["now"]
    for pattern in set(re.findall(r"\$\{now:[^{}]*\}", str(base_text))):
        clock.now = pattern
        OmegaConf.resolve(clock)
    # Only the clock: other resolvers are cached by the text of their arguments, which an override doesn't change.
    OmegaConf.clear_cache(cfg)
    OmegaConf.get_cache(cfg)["now"] = dict(times)


def changes(
    base: DictConfig,
    cfg: DictConfig,
    base_text: Any,
    text: Any,
    exclude: Sequence[str],
    parents: tuple[Any, ...] = (),
) -> Iterator[Change]:
    """How `cfg` differs from `base`. `base_text` and `text` are the same two configs, unresolved."""
    # A node that is itself an interpolation has text in place of a mapping; its children then have no text.
    old_text: Config = base_text if isinstance(base_text, dict) else {}
    new_text: Config = text if isinstance(text, dict) else {}
    old_keys, new_keys = set(base.keys()), set(cfg.keys())
    for key in [*cfg.keys(), *(old_keys - new_keys)]:
        path = (*parents, key)
        name = ".".join(map(str, path))
        excluded = is_excluded(name, exclude)
        if key not in new_keys:
            if not excluded:
                yield Change(f"~{name}", None, None)
            continue
        if excluded and not isinstance(old_text.get(key), dict):
            continue
        old = _value(base, key) if key in old_keys else _UNSET
        new = _value(cfg, key)
        written = new_text.get(key, text)
        same_text = key in old_keys and repr(old_text.get(key, base_text)) == repr(
            written
        )  # NaN != NaN
        if isinstance(old, DictConfig) and isinstance(new, DictConfig):
            yield from changes(old, new, old_text.get(key, base_text), written, exclude, path)
        elif new is _UNSET:
            if not same_text:
                raise UsageError(
                    f"{name}={written} has no value here, and the signature depends on it. "
                    "Set the variable or key that it needs, or list it in dora.exclude."
                    + (f" {_LITERALLY}" if written == "???" else "")
                )
        elif not excluded and (old is _UNSET or old != new):
            if isinstance(new, str) and holds_the_time(written):
                raise UsageError(
                    f"{name}={written} holds the time, so the signature would differ on every run. "
                    "List the key in dora.exclude."
                )
            yield Change(name, _plain(new), written, implied=same_text, path=path)


def digest(delta: Sequence[Change], quoted: Collection[str] = ()) -> str:
    """The whole hash. A signature is its first 8 digits, or more if another XP already has those.

    JSON writes the keys 1 and "1" alike. So such keys are marked if an override has them in quotes, which Dora can't.
    """
    marked = {key: f"\ud800{key}" for key in quoted if _LIKE_A_NUMBER.fullmatch(key)}

    def mark(value: Any) -> Any:
        if isinstance(value, dict):
            return {marked.get(key, key): mark(item) for key, item in value.items()}
        return [mark(item) for item in value] if isinstance(value, list) else value

    def name(change: Change) -> str:
        return (
            ".".join(str(marked.get(key, key)) for key in change.path)
            if change.path
            else change.key
        )

    entries = (
        [[name(c), mark(c.value)] for c in delta] if marked else [[c.key, c.value] for c in delta]
    )
    if " }" in (text := _encode(entries := sorted(entries, key=itemgetter(0)))):
        text = _encode(
            [[key, value if isinstance(value, str) else as_given(value)] for key, value in entries]
        )
    return hashlib.sha1(text.encode()).hexdigest()
