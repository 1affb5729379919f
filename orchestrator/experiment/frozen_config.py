"""An XP's frozen config: a YAML file for people, with a JSON sidecar that parses 40 times faster.

The sidecar has a line for each top-level key. The XPs of a grid have most of those in common, so
a query over thousands parses each distinct line once, and holds it in memory once.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from ..errors import RecordError
from ..util import records
from . import files, sidecars
from .config import ABSENT, Config, from_yaml, leaves, to_yaml


def write_config(xp_folder: Path, name: str, config: Config, replace: bool) -> None:
    """Store a config in an XP's file of this name. One that is there stays, unless `replace`."""
    text = to_yaml(config)
    if replace:
        records.write_text(xp_folder / name, text)
    elif not records.create_text(xp_folder / name, text):
        return
    # A config that JSON would alter, such as one with numbers for keys, gets no sidecar.
    with suppress(TypeError, ValueError):
        sections = [{key: value} for key, value in config.items()]
        lines = [json.dumps(section) for section in sections]
        if [json.loads(line) for line in lines] == sections:
            sidecars.write(f"{xp_folder}/{files.CONFIG_SIDECAR}", text.encode(), lines)


def parse_config(text: str) -> Config | None:
    """Return the config that a YAML text holds, or None if it holds none."""
    with suppress(ValueError, yaml.YAMLError):
        config = from_yaml(text)
        return config if isinstance(config, dict) else None
    return None


def _read_yaml(xp_folder: Path, name: str) -> Config | None:
    path = xp_folder / name
    try:
        config = from_yaml(path.read_text(encoding="utf-8"))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, yaml.YAMLError) as error:
        if name == files.DORA_CONFIG:
            return None  # It may hold Python objects, and Dora never needed it.
        raise RecordError(f"{path} can't be read: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise RecordError(f"{path} can't be read: it is not a mapping")
    return config


def _sidecar_lines(xp_folder: Path, name: str) -> list[bytes] | None:
    return sidecars.read(f"{xp_folder}/{files.CONFIG_SIDECAR}", f"{xp_folder}/{name}")


def read_config(xp_folder: Path, name: str) -> Config | None:
    """Return the config in an XP's file of this name, or None if there is no such file."""
    lines = _sidecar_lines(xp_folder, name)
    if lines is None:
        return _read_yaml(xp_folder, name)
    return {key: value for line in lines for key, value in json.loads(line).items()}


def _flat_json(config: Config) -> str:
    """Return a config as a JSON object by dotted key. Values that JSON lacks become text."""
    return json.dumps(dict(leaves(config)), default=str, skipkeys=True)


def excluded_values(config: Config, frozen: Config) -> dict[str, Any]:
    """Return the keys of a config that its frozen part lacks, for `AttemptSpec.excluded`."""
    differing = {key: value for key, value in config.items() if frozen.get(key, ABSENT) != value}
    signed = dict(leaves({key: frozen[key] for key in differing if key in frozen}))
    values = json.loads(_flat_json(differing))
    return {key: value for key, value in values.items() if key not in signed}


@lru_cache(maxsize=50_000)
def _flat_section(line: bytes | str) -> dict[str, Any]:
    return dict(leaves(json.loads(line)))


class FlatConfig:
    """A read-only config by dotted key, which shares its memory with those that are like it."""

    def __init__(self, lines: Iterable[bytes | str] = ()) -> None:
        self._sections = tuple(map(_flat_section, lines))

    @classmethod
    def read(cls, xp_folder: Path, name: str) -> "FlatConfig":
        """Return the config in an XP's file of this name. It is empty if there is no such file."""
        lines = _sidecar_lines(xp_folder, name)
        if lines is not None:
            return cls(lines)
        config = _read_yaml(xp_folder, name) or {}
        return cls(_flat_json({key: value}) for key, value in config.items())

    def __bool__(self) -> bool:
        return bool(self._sections)

    def dotted_keys(self) -> list[str]:
        return [key for section in self._sections for key in section]

    def get(self, key: str) -> Any:
        """Return the value of a dotted key, or ABSENT."""
        for section in self._sections:
            if key in section:
                return section[key]
        return ABSENT

    @staticmethod
    def distinct_values(configs: Iterable["FlatConfig"]) -> dict[str, set[str]]:
        """Return the values that each key has in any of the configs.

        They are given by their `repr`, since 1, 1.0 and true are equal but give different XPs.
        """
        sections = {id(section): section for config in configs for section in config._sections}
        values: dict[str, set[str]] = {}
        for section in sections.values():
            for key, value in section.items():
                values.setdefault(key, set()).add(repr(value))
        return values
