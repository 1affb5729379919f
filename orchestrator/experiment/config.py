"""Configs as plain data and as YAML, with orch's one loader and one dumper.

Interpolations stay unresolved, so the value of a variable is never stored.
"""

import copy
import functools
import marshal
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

import yaml

from ..errors import UsageError
from .expansion import ExpandedSize

if TYPE_CHECKING:
    from omegaconf import DictConfig

Config = dict[Any, Any]

ABSENT = object()
"""What `value_at` returns for a key that the config doesn't have."""
MAX_DEPTH = 32
"""How deep a config file or an override may nest."""
MAX_FILE_BYTES = 1 << 20
MAX_VALUES = 50_000
TAG = "tag:yaml.org,2002:"


def to_dictconfig(config: Config) -> "DictConfig":
    """The config as the user's code sees it, with Hydra's resolvers available."""
    from omegaconf import OmegaConf

    if not OmegaConf.has_resolver("now"):
        from hydra.core.utils import setup_globals

        setup_globals()
    ExpandedSize(config)
    cfg = OmegaConf.create(config)
    OmegaConf.set_struct(cfg, True)
    return cfg


def from_dictconfig(cfg: "DictConfig", enum_to_str: bool = False) -> Config:
    """The config as plain data, unresolved. `to_dictconfig` gives it back."""
    from omegaconf import OmegaConf

    def as_written(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_written(item) for key, item in value.items()}
        if isinstance(value, list | tuple):  # OmegaConf 2.4 keeps a structured config's tuples.
            return [as_written(item) for item in value]
        # OmegaConf 2.4 gives `\???` without its backslash, as a kind of text that isn't missing.
        return "\\" + value if type(value).__name__ == "_EscapedMissing" else value

    return as_written(OmegaConf.to_container(cfg, enum_to_str=enum_to_str))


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
    """The value at a dotted key, or ABSENT. Its parts may be numbers, or hold dots themselves."""
    if not isinstance(config, dict):
        return ABSENT
    for name, value in config.items():
        if key == str(name):
            return value
        if key.startswith(f"{name}."):
            inner = value_at(value, key.removeprefix(f"{name}."))
            if inner is not ABSENT:
                return inner
    return ABSENT


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    """Whether a dotted key matches a pattern of `dora.exclude`, so that signatures ignore it."""
    return any(fnmatch(key, pattern) for pattern in patterns)


class Exclusions(dict[str, bool]):
    """`is_excluded` for each dotted key that is looked up, worked out once."""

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
    """A deep copy of `base` with `top` merged into it. Lists are replaced whole."""
    merged = copy.deepcopy(base)
    for key, value in top.items():
        both_mappings = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = overlay(merged[key], value) if both_mappings else copy.deepcopy(value)
    return merged


class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """OmegaConf's dialect, without importing OmegaConf.

    Unlike in PyYAML's own, `1e-3` is a number, a date is text, and a repeated key is an error.
    """

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Config:
        names = set()
        for key, _ in node.value:
            if key.tag != f"{TAG}str":
                continue
            if key.value in names:
                raise yaml.constructor.ConstructorError(
                    "while constructing a mapping",
                    node.start_mark,
                    f"found duplicate key {key.value}",
                    key.start_mark,
                )
            names.add(key.value)
        return super().construct_mapping(node, deep)


Loader.yaml_implicit_resolvers = {
    first_character: [(tag, pattern) for tag, pattern in resolvers if tag != f"{TAG}timestamp"]
    for first_character, resolvers in Loader.yaml_implicit_resolvers.items()
}
Loader.add_implicit_resolver(
    f"{TAG}float",
    re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"),
    list("-+0123456789"),
)
for _module in ("pathlib", "pathlib._local"):
    for _name in ("Path", "PosixPath"):
        Loader.add_constructor(
            f"{TAG}python/object/apply:{_module}.{_name}",
            lambda loader, node: Path(*loader.construct_sequence(node)),
        )


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    """Writes what `Loader`, OmegaConf and plain PyYAML all read alike."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, value: str | PurePath) -> yaml.ScalarNode:
        """Quote text with Unicode's line breaks, which YAML would fold, and text like `1e3`."""
        text = str(value)
        needs_quotes = re.search(r"[\x85\u2028\u2029]|^[-+]?[0-9][0-9_.]*[eE][-+]?[0-9]+\Z", text)
        return self.represent_scalar(f"{TAG}str", text, style='"' if needs_quotes else None)


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_multi_representer(PurePath, _Dumper.represent_text)


def _dump(config: Config) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _dump_entries(config: Config) -> str:
    # Unlike `==`, marshal tells 1 from 1.0 and True. In version 2, equal data gives equal bytes.
    return "".join([_dump_entry(marshal.dumps(entry, 2)) for entry in config.items()])


@functools.lru_cache(maxsize=8192)
def _dump_entry(marshalled: bytes) -> str:
    """One key with its value. The XPs of a grid share most entries, and PyYAML is slow."""
    key, value = marshal.loads(marshalled)
    if isinstance(value, dict) and value:
        heading = _dump_entry(marshal.dumps((key, {}), 2)).removesuffix(" {}\n")
        if "\n" not in heading:
            lines = _dump_entries(value).split("\n")
            return heading + "".join([f"\n  {line}" if line else "\n" for line in lines])
    return _dump({key: value})


def to_yaml(config: Config) -> str:
    """The config as YAML, with its keys in their order."""
    try:
        return _dump_entries(config) or _dump(config)
    except ValueError:  # It holds something that marshal doesn't know, such as a path.
        return _dump(config)


class _UnloadableYaml(yaml.YAMLError):
    """Valid YAML that orch won't load."""


def _check_shape(text: str, max_values: int, max_depth: int) -> None:
    """Refuse nesting and alias expansion past the limits, before anything is built."""
    values = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # The values and levels that each stands for.
    opened: list[tuple[str | None, int]] = []  # Each open collection's anchor and first value.
    deepest = [0]  # The level reached within each open collection.
    for event in yaml.parse(text, Loader=Loader):
        size, levels = 1, 0
        if isinstance(event, yaml.ScalarEvent):
            if not opened and event.value not in ("", "null", "~"):
                raise _UnloadableYaml(
                    "holds plain text in place of keys. "
                    "Write `key: value`, with a space after the colon."
                )
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            deepest.append(0)
            anchors[event.anchor] = (max_values, 0)  # An alias inside its own anchor never ends.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before = opened.pop()
            size, levels = 0, deepest.pop() - len(opened)
            anchors[anchor] = (values - values_before, levels)
        elif isinstance(event, yaml.AliasEvent):
            size, levels = anchors.get(event.anchor, (1, 0))
        values += size
        deepest[-1] = max(deepest[-1], len(opened) + levels)
        if deepest[-1] > max_depth:
            raise _UnloadableYaml(f"nests more than {max_depth} levels deep. Flatten it.")
        if values > max_values:
            raise _UnloadableYaml(
                f"expands to more than {max_values:,} values. Keep data outside the config."
            )


def _check_times(text: str) -> None:
    """Refuse an unquoted `time: 12:00:00`, which YAML reads in base 60, as 43,200 minutes."""
    events = yaml.parse(text, Loader=Loader)
    scalars = [event for event in events if isinstance(event, yaml.ScalarEvent)]
    for key, value in pairwise(scalars):
        is_plain_time = key.value == "time" and not value.style
        if is_plain_time and re.fullmatch(r"[1-9][0-9]*(:[0-5]?[0-9])+", value.value):
            number = yaml.load(value.value, Loader=Loader)
            raise _UnloadableYaml(
                f"has time: {value.value}, which YAML reads as the number {number}. "
                f'Put it in quotes: "{value.value}".'
            )


def _invalid(path: Path, error: yaml.YAMLError) -> UsageError:
    detail = " ".join(str(error).replace('in "<unicode string>",', "at").split())
    return UsageError(f"{path} is not valid YAML: {detail}")


def read_checked(path: Path) -> str:
    """The text of a user's config file. Raises UsageError unless it is YAML within the limits."""
    size = path.stat().st_size
    if size > MAX_FILE_BYTES:
        raise UsageError(
            f"{path} has {size:,} bytes; a config file may have {MAX_FILE_BYTES:,}. "
            "Keep data elsewhere."
        )
    try:
        text = path.read_text(encoding="utf-8-sig")
        _check_shape(text, MAX_VALUES, MAX_DEPTH)
        if re.match(r"\s*---\s+#\s*@package\b", text):
            raise _UnloadableYaml(
                "has `# @package` after `---`, where Hydra ignores it. Make it the first line."
            )
        if "slurm" in text or "slurm" in (path.parent.name, path.stem):
            _check_times(text)
    except UnicodeDecodeError as error:
        raise UsageError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    except _UnloadableYaml as error:
        raise UsageError(f"{path} {error}") from None
    except yaml.YAMLError as error:
        raise _invalid(path, error) from None
    return text


def read_config_file(path: Path) -> tuple[str, Any]:
    """The text of a user's config file, checked as by `read_checked`, and what it holds."""
    text = read_checked(path)
    try:
        data = yaml.load(text, Loader=Loader)
    except yaml.YAMLError as error:
        raise _invalid(path, error) from None
    return text, {} if data is None else data


def from_yaml(text: str) -> Config:
    """Parse a stored config. Raises `yaml.YAMLError` if it is damaged.

    It merges many files and overrides, so it may be larger and deeper than any one of them.
    """
    _check_shape(text, MAX_VALUES + len(text), 4 * MAX_DEPTH)
    return yaml.load(text, Loader=Loader) or {}
