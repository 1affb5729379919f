"""An XP's frozen config: a YAML file, whose last line spares a query over thousands the parsing.

That line is a comment. It has the values that the XP's overrides set, as JSON, a digest of all the
rest, and a checksum of the file. The XPs of a grid have that rest in common, so it is parsed for
the first of them, and held in memory once. A file that was edited, or has no such line, is parsed.
"""

import hashlib
import json
import marshal
import zlib
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from pathlib import Path
from typing import Any

import yaml

from ..errors import RecordError
from ..util import records
from . import files
from .config import ABSENT, Config, from_yaml, leaves, to_yaml

_INDEX = b"# Index, format 1: "
_CHECKSUM_BYTES = 10
MAX_COMMON_PARTS = 1000


def _with_value(config: Config, key: str, value: Any) -> Config:
    """Return a config with another value at a dotted key. The rest is shared, not copied."""
    name, dot, inner = key.partition(".")
    return config | {name: _with_value(config[name], inner, value) if dot else value}


def _with_values(config: Config, values: dict[str, Any]) -> Config:
    for key, value in values.items():
        config = _with_value(config, key, value)
    return config


def _own_values(config: Config, keys: Iterable[str]) -> dict[str, Any]:
    """Return the values of those of the keys that are no mappings, and that JSON doesn't alter."""
    values = {}
    for key in sorted(keys):
        with suppress(LookupError, TypeError, ValueError):
            value: Any = reduce(dict.__getitem__, key.split("."), config)
            if not isinstance(value, dict) and repr(json.loads(json.dumps(value))) == repr(value):
                values[key] = value
    return values


@dataclass
class _CommonPart:
    """A config without the values of some keys."""

    packed: bytes
    """The config, with None for those values, and the keys."""

    @classmethod
    def of(cls, config: Config, own_keys: Iterable[str]) -> "_CommonPart":
        """Raises ValueError if the config holds more than plain data, such as a path."""
        blanks = dict.fromkeys(own_keys)
        return cls(marshal.dumps((_with_values(config, blanks), blanks), 2))

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.packed).hexdigest()[:32]

    def with_values(self, values: dict[str, Any]) -> Config:
        return _with_values(marshal.loads(self.packed)[0], values)

    @cached_property
    def flat(self) -> dict[str, Any]:
        """The config by dotted key, with ABSENT for the values that it lacks."""
        config, blanks = marshal.loads(self.packed)
        return json.loads(_flat_json(config)) | dict.fromkeys(blanks, ABSENT)


_common_parts: dict[str, _CommonPart] = {}
"""Those that this process has parsed, by digest."""


def _checksum(content: bytes) -> bytes:
    return b" %08x\n" % zlib.crc32(content)


def write_config(path: Path, config: Config, own_keys: Iterable[str], replace: bool) -> None:
    """Store a config. One that is there stays, unless `replace`.

    Args:
        own_keys: The dotted keys in which it is likely to differ from other XPs' configs.
    """
    content = to_yaml(config).encode()
    with suppress(ValueError):
        own = _own_values(config, own_keys)
        index = json.dumps({"own": own, "common": _CommonPart.of(config, own).digest})
        content += _INDEX + index.encode()
        content += _checksum(content)
    write = records.write_text if replace else records.create_text
    write(path, content.decode())


def _split(content: bytes) -> tuple[bytes, bytes]:
    """Return a file's YAML and its index. The index is empty unless the checksum is right."""
    checked = content[:-_CHECKSUM_BYTES]
    if content.endswith(_checksum(checked)):
        text, found, index = checked.rpartition(b"\n" + _INDEX)
        if found:
            return text + b"\n", index
    return content, b""


def holds_config(path: Path, config: Config) -> bool:
    """Whether a file is just what `write_config` makes of a config, but for the index."""
    with suppress(OSError, ValueError):
        return _split(records.read_bytes(path))[0] == to_yaml(config).encode()
    return False


def parse_config(text: str) -> Config | None:
    """Return the config that a YAML text holds, or None if it holds none."""
    with suppress(ValueError, yaml.YAMLError):
        config = from_yaml(text)
        return config if isinstance(config, dict) else None
    return None


def _read(xp_folder: Path | str, name: str) -> tuple[_CommonPart | None, Config | None]:
    """Return a known common part and the XP's own values, or else None and the whole config."""
    path = f"{xp_folder}/{name}"
    try:
        text, index_text = _split(records.read_bytes(path))
        index = json.loads(index_text) if index_text else None
        if index and (common := _common_parts.get(index["common"])):
            return common, index["own"]
        config = from_yaml(text.decode())
    except (FileNotFoundError, NotADirectoryError):
        return None, None
    except (OSError, ValueError, yaml.YAMLError) as error:
        if name == files.DORA_CONFIG:
            return None, None  # It may hold Python objects, and Dora never needed it.
        raise RecordError(f"{path} can't be read: {' '.join(str(error).split())}") from None
    if not isinstance(config, dict):
        raise RecordError(f"{path} can't be read: it is not a mapping")
    if index:
        if len(_common_parts) >= MAX_COMMON_PARTS:
            _common_parts.clear()
        # The digest is worked out anew, so that no XP's index can give others wrong values.
        common = _CommonPart.of(config, _own_values(config, index["own"]))
        _common_parts[common.digest] = common
    return None, config


def read_config(xp_folder: Path, name: str) -> Config | None:
    """Return the config in an XP's file of this name, or None if there is no such file."""
    common, values = _read(xp_folder, name)
    return common.with_values(values or {}) if common else values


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
def _flat_section(text: str) -> dict[str, Any]:
    return json.loads(text)


class FlatConfig:
    """A read-only config by dotted key, which shares its memory with those that are like it."""

    def __init__(self, *parts: dict[str, Any]) -> None:
        self._parts = parts

    @classmethod
    def read(cls, xp_folder: Path | str, name: str) -> "FlatConfig":
        """Return the config in an XP's file of this name. It is empty if there is no such file."""
        common, values = _read(xp_folder, name)
        if common:
            return cls(common.flat, values or {})
        sections = ({key: value} for key, value in (values or {}).items())
        return cls(*(_flat_section(_flat_json(section)) for section in sections))

    def __bool__(self) -> bool:
        return any(self._parts)

    def dotted_keys(self) -> list[str]:
        return list({key: None for part in self._parts for key in part})

    def get(self, key: str) -> Any:
        """Return the value of a dotted key, or ABSENT."""
        for part in reversed(self._parts):
            if key in part:
                return part[key]
        return ABSENT

    @staticmethod
    def distinct_values(configs: Iterable["FlatConfig"]) -> dict[str, set[str]]:
        """Return the values that each key has in any of the configs.

        They are given by their `repr`, since 1, 1.0 and true are equal but give different XPs.
        """
        parts = {id(part): part for config in configs for part in config._parts}
        values: dict[str, set[str]] = defaultdict(set)
        for part in parts.values():
            for key, value in part.items():
                seen = values[key]  # Also for ABSENT, to keep the keys in their order.
                if value is not ABSENT:
                    seen.add(repr(value))
        return dict(values)
