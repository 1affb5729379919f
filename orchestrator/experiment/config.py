"""Configs as plain data. Interpolations stay unresolved, so a value from the environment is never stored."""

import copy
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import yaml

from ..errors import UsageError
from .expansion import Expansion
from .yaml_lines import YamlLines

if TYPE_CHECKING:
    from omegaconf import DictConfig

Config = dict[Any, Any]

ABSENT = object()
MAX_FILE_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000

Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Refused(yaml.YAMLError):
    """Valid YAML that orch won't load."""


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: Any, value: str | PurePath) -> yaml.ScalarNode:
    """Double quotes keep Unicode's line breaks, which YAML folds, and `1e3`, which OmegaConf.load reads as a number."""
    text = str(value)
    needs_quotes = re.search("[\x85\u2028\u2029]", text) or re.fullmatch(
        r"[-+]?[0-9][0-9_.]*[eE][-+]?[0-9]+", text
    )
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, style='"' if needs_quotes else None
    )


_Dumper.add_representer(str, _represent_text)
_Dumper.add_multi_representer(PurePath, _represent_text)


def _dump(config: Config) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


_lines = YamlLines(_dump, lambda text: yaml.load(text, Loader=Loader))


def to_yaml(config: Config) -> str:
    return _lines.write(config) or _dump(config)


def _check_shape(text: str, max_values: int, max_depth: int) -> None:
    """Refuse nesting and alias expansion past the limits, from the parser's events, before anything is built."""
    values = 0
    anchors: dict[
        str | None, tuple[int, int]
    ] = {}  # The values and the levels that each stands for.
    opened: list[tuple[str | None, int]] = []
    deepest = [0]  # The level reached within each open collection.
    for event in yaml.parse(text, Loader=Loader):
        size, levels = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            deepest.append(0)
            anchors[event.anchor] = (max_values, 0)  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            size, levels = 0, deepest.pop() - len(opened)
            anchors[anchor] = (values - before, levels)
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchors.get(event.anchor, (1, 0))
        elif (
            isinstance(event, yaml.ScalarEvent)
            and not opened
            and event.value not in ("", "null", "~")
        ):
            raise _Refused(
                "holds plain text in place of keys. Write `key: value`, with a space after the colon."
            )
        values += size
        deepest[-1] = max(deepest[-1], len(opened) + levels)
        if deepest[-1] > max_depth:
            raise _Refused(f"nests more than {max_depth} levels deep. Flatten it.")
        if values > max_values:
            raise _Refused(
                f"expands to more than {max_values:,} values. Keep data outside the config."
            )


def _check_times(text: str) -> None:
    """YAML reads an unquoted 12:00:00 in base 60, which would ask Slurm for 43,200 minutes."""
    scalars = [
        event for event in yaml.parse(text, Loader=Loader) if isinstance(event, yaml.ScalarEvent)
    ]
    for key, value in pairwise(scalars):
        if (
            key.value == "time"
            and not value.style
            and re.fullmatch(r"[1-9][0-9]*(:[0-5]?[0-9])+", value.value)
        ):
            raise _Refused(
                f"has time: {value.value}, which YAML reads as the number {yaml.safe_load(value.value)}. "
                f'Put it in quotes: "{value.value}".'
            )


def read_checked(path: Path) -> str:
    """The text of a user's config file that is valid YAML and within the limits."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(
            f"{path} has {size:,} bytes; a config file may have {MAX_FILE_BYTES:,}. Keep data elsewhere."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        _check_shape(text, MAX_VALUES, MAX_DEPTH)
        if re.match(r"\s*---\s+#\s*@package\b", text):
            raise _Refused(
                "has `# @package` after `---`, where Hydra ignores it. Make it the first line."
            )
        if "slurm" in text or "slurm" in (path.parent.name, path.stem):
            _check_times(text)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    except _Refused as error:
        raise UsageError(f"{path} {error}") from None
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"{path} is not valid YAML: {detail}") from None
    return text


def from_yaml(text: str) -> Config:
    """A stored config. It merges many files and overrides, so it may be larger and deeper than any one of them."""
    if config := _lines.read(text):
        return config
    _check_shape(text, MAX_VALUES + len(text), 4 * MAX_DEPTH)
    return yaml.load(text, Loader=Loader) or {}


def to_dictconfig(config: Config) -> "DictConfig":
    """The config as the user's code sees it, with Hydra's resolvers available."""
    from omegaconf import OmegaConf

    if not OmegaConf.has_resolver("now"):
        from hydra.core.utils import setup_globals

        setup_globals()
    Expansion(config)
    cfg = OmegaConf.create(config)
    OmegaConf.set_struct(cfg, True)
    return cfg


def resolved(cfg: "DictConfig", key: str) -> Any:
    """The plain, resolved value of a top-level key, or None if the config has no such key."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    try:
        value = cfg.get(key)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except OmegaConfBaseException as error:
        raise UsageError(
            f"{error.full_key or key} can't be resolved: {str(error).splitlines()[0]}"
        ) from None


def leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value. Lists and empty mappings count as values."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def value_at(config: Any, key: str) -> Any:
    """The value at a dotted key, whose parts may be numbers or hold dots themselves. ABSENT if there is none."""
    for name, value in config.items() if isinstance(config, dict) else ():
        if key == str(name):
            return value
        if (
            key.startswith(f"{name}.")
            and (found := value_at(value, key[len(str(name)) + 1 :])) is not ABSENT
        ):
            return found
    return ABSENT


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


class Exclusions(dict[str, bool]):
    """Whether each dotted key is excluded, worked out once."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns

    def __missing__(self, key: str) -> bool:
        self[key] = is_excluded(key, self.patterns)
        return self[key]


def in_scope(config: Config, patterns: Sequence[str], prefix: str = "") -> Config:
    """The part of the config that the signature covers."""
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict) and value:
            if inner := in_scope(value, patterns, f"{prefix}{key}."):
                kept[key] = inner
        elif not is_excluded(f"{prefix}{key}", patterns):
            kept[key] = value
    return kept


def overlay(base: Config, top: Config) -> Config:
    merged = copy.deepcopy(base)
    for key, value in top.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = overlay(merged[key], value) if both_mappings else copy.deepcopy(value)
    return merged
