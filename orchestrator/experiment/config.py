"""Configs as plain data. Interpolations stay unresolved, so a value from the environment is never stored."""

import copy
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import yaml

from ..errors import UsageError

if TYPE_CHECKING:
    from omegaconf import DictConfig

Config = dict[Any, Any]

Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_multi_representer(PurePath, lambda dumper, path: dumper.represent_str(str(path)))


def to_yaml(config: Config) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def from_yaml(text: str) -> Config:
    return yaml.load(text, Loader=Loader) or {}


def to_dictconfig(config: Config) -> "DictConfig":
    """The config as the user's code sees it, with Hydra's resolvers available."""
    from omegaconf import OmegaConf

    if not OmegaConf.has_resolver("now"):
        from hydra.core.utils import setup_globals

        setup_globals()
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
        raise UsageError(f"{error.full_key or key} can't be resolved: {str(error).splitlines()[0]}") from None


def leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted key with its value. Lists and empty mappings count as values."""
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatch(key, pattern) for pattern in patterns)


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
