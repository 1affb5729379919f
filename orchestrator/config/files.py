"""The file behind `--config`, read into the overrides that it stands for."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..errors import nearest
from ..experiment.config import ABSENT, Config, leaves
from ..experiment.expansion import Place
from ..text import shorten
from .equivalent_xps import fingerprint
from .explanations import is_slurm_setting
from .file_nodes import NodeReader, Pairs, is_empty, is_null, line_of
from .overrides import write_value

_NAME = re.compile(r"[^\W\d][\w-]*")


@dataclass
class FileOverride:
    """One override, and where the file has it."""

    key: str
    override: str
    where: str
    is_default: bool = False
    """Whether the key has this value anyway."""


@dataclass
class _Setting:
    """A value that the file gives, at its place in the config."""

    place: Place
    value: Any
    line: int
    form: str = ""
    """`+` if it adds the key, `~` if it removes it."""
    is_default: bool = False


class ConfigFile:
    """A `--config` file: first its choices of groups, then its values over what those compose to.

    Args:
        path: The file.
        groups: The project's config groups.
        problems: Gets what is wrong with single keys, so that one reading reports them all.
    """

    def __init__(self, path: Path, groups: Collection[str], problems: list[str]) -> None:
        self.path, self.problems = path, problems
        self.recipe: FileOverride | None = None
        """Its `override` is the recipe's name, file or module."""
        self.choices: list[FileOverride] = []
        self.unsure: list[str] = []
        """Groups whose option is mistyped. The one that was meant may have any key."""
        self._groups, self._reader = groups, NodeReader(path, problems)
        self._line_of_choice: dict[str, int] = {}
        self._values: Pairs = []
        pairs = self._reader.top_level()
        has_defaults = any(key.value == "defaults" for key, _ in pairs)
        for key, value in pairs:
            is_word = isinstance(value, yaml.ScalarNode) and not is_empty(value)
            if key.value == "defaults":
                self._read_defaults(value)
            elif is_word and not has_defaults and key.value.lstrip("+") in groups:
                self._choose(key.value, value)
            else:
                self._values.append((key, value))

    def _read_defaults(self, defaults: yaml.Node) -> None:
        """Take the recipe and the choices of groups from the list under `defaults`."""
        if is_empty(defaults):
            return
        for item in defaults.value if isinstance(defaults, yaml.SequenceNode) else [defaults]:
            name = item.value if isinstance(item, yaml.ScalarNode) else ""
            pairs = self._reader.pairs(item) if isinstance(item, yaml.MappingNode) else []
            if name == "_self_":
                continue
            if name and not name.endswith((".yaml", ".yml")):
                self._choose("solver", item)
            elif pairs and all(isinstance(option, yaml.ScalarNode) for _, option in pairs):
                for group, option in pairs:
                    self._choose(re.sub(r"^(override +)?/?", "", group.value), option)
            else:
                self._reader.refuse(
                    line_of(item),
                    "an entry of `defaults` is a recipe or `GROUP: OPTION`, "
                    "as in `- model: small`.",
                )

    def _choose(self, group: str, node: yaml.Node) -> None:
        """Note a group's option. That of `solver` is the recipe."""
        key, line = group.lstrip("+"), line_of(node)
        option, where = "null" if is_null(node) else node.value, self._reader.at(line)
        if key in self._line_of_choice:
            self._reader.refuse_repeat(key, line, self._line_of_choice[key])
        elif group == "solver" and option != "null":
            self.recipe, self._line_of_choice[key] = FileOverride(key, option, where), line
        elif key.partition("@")[0] in self._groups:
            self.choices.append(FileOverride(key, f"{group}={option}", where))
            self._line_of_choice[key] = line
        else:
            near = nearest(key, self._groups)
            hint = f" Did you mean {near!r}?" if near else " Other keys go outside `defaults`."
            self._reader.refuse(line, f"the project has no config group {shorten(key)!r}.{hint}")

    def entries(self, base: Config) -> list[FileOverride]:
        """The file's values as overrides of `base`, in the order of their keys."""
        settings = self._without_repeats(self._settings(self._values, base, (), base, False))
        entries = []
        mappings: dict[str, tuple[int, Config]] = {}
        for setting in sorted(settings, key=lambda setting: list(map(str, setting.place))):
            key, rest = _split_at_odd_key(setting.place)
            if not rest:
                value = "" if setting.form == "~" else f"={write_value(setting.value, key)}"
                where = self._reader.at(setting.line)
                # `base` lacks Hydra's own section, whose keys may exist all the same.
                form = "++" if setting.form == "+" and key.startswith("hydra.") else setting.form
                override = f"{form}{key}{value}"
                entries.append(FileOverride(key, override, where, setting.is_default))
            elif setting.is_default:
                continue
            elif not key or setting.form == "~":
                why = f"an override can't name the key {shorten(str(rest[0]))!r}. Rename it."
                self._reader.refuse(setting.line, why)
            else:  # Such a key can only stand inside a mapping.
                _, mapping = mappings.setdefault(key, (setting.line, {}))
                for part in rest[:-1]:
                    mapping = mapping.setdefault(part, {})
                mapping[rest[-1]] = setting.value
        for key, (line, mapping) in mappings.items():
            override = f"++{key}={write_value(mapping, key)}"
            entries.append(FileOverride(key, override, self._reader.at(line)))
        return entries

    def _without_repeats(self, settings: Iterator[_Setting]) -> list[_Setting]:
        """The settings less those of a key that is set already, or of one above or below that."""
        kept: dict[Place, _Setting] = {}
        at_or_below: dict[Place, _Setting] = {}
        for setting in settings:
            prefixes = [setting.place[:size] for size in range(1, len(setting.place) + 1)]
            above = (kept[prefix] for prefix in prefixes if prefix in kept)
            if earlier := at_or_below.get(setting.place) or next(above, None):
                self._reader.refuse_repeat(_dotted(setting.place), setting.line, earlier.line)
            else:
                kept[setting.place] = setting
                at_or_below |= dict.fromkeys(prefixes, setting)
        return list(kept.values())

    def _settings(
        self, pairs: Pairs, section: Config, parent: Place, base: Config, parent_may_add: bool
    ) -> Iterator[_Setting]:
        """What a mapping of the file sets. `section` is the part of `base` that it stands for."""
        for key_node, node in pairs:
            (form, key), line = self._reader.key(key_node), line_of(key_node)
            parts = key.split(".") if isinstance(key, str) and key not in section else [key]
            default, is_in_empty_mapping = _look_up(section, parts)
            place = (*parent, *parts)
            may_add = parent_may_add or is_in_empty_mapping or form == "+"
            may_add |= "slurm" in base and is_slurm_setting(_dotted(place))
            is_section = isinstance(default, dict)
            if "" in place:
                why = (
                    f"the key {shorten(_dotted(place))!r} has an empty part. Remove the extra dot."
                )
                self._reader.refuse(line, why)
            elif default is ABSENT and (form == "~" or not may_add):
                if place[0] not in self.unsure:
                    self._reader.refuse(line, _unknown_key(_dotted(place), str(key), base))
            elif form == "~":
                yield _Setting(place, None, line, "~")
            elif is_section and default and isinstance(node, yaml.MappingNode):
                yield from self._settings(self._reader.pairs(node), default, place, base, may_add)
            elif is_section and is_empty(node):
                continue  # Its keys are all commented out.
            elif setting := self._setting(place, node, default, line):
                yield setting

    def _setting(self, place: Place, node: yaml.Node, default: Any, line: int) -> _Setting | None:
        """The setting for one value. None if it would replace a whole group."""
        name = _dotted(place)
        value = self._reader.value(node, name, default)
        is_default = default is not ABSENT and fingerprint(value) == fingerprint(default)
        if name in self._groups and not is_default and not isinstance(value, dict):
            why = f"{name} is a group. Choose its option in `defaults`, as `- {name}: OPTION`."
            self._reader.refuse(line, why)
            return None
        return _Setting(place, value, line, "+" if default is ABSENT else "", is_default)


def _dotted(place: Place) -> str:
    return ".".join(map(str, place))


def _look_up(section: Config, parts: list[Any]) -> tuple[Any, bool]:
    """The default at some keys, or ABSENT, and whether they lead through an empty mapping."""
    default: Any = section
    is_in_empty_mapping = False
    for part in parts:
        is_in_empty_mapping |= default == {}
        if isinstance(default, list) and str(part).isdecimal() and int(part) < len(default):
            default = default[int(part)]
        else:
            default = default.get(part, ABSENT) if isinstance(default, dict) else ABSENT
    return default, is_in_empty_mapping


def _split_at_odd_key(place: Place) -> tuple[str, Place]:
    """As much of a place as an override's dotted key can name, and the rest."""
    for depth, part in enumerate(place):
        is_index = depth > 0 and isinstance(part, str) and part.isdecimal()
        if not is_index and not (isinstance(part, str) and _NAME.fullmatch(part)):
            return _dotted(place[:depth]), place[depth:]
    return _dotted(place), ()


def _unknown_key(name: str, written: str, base: Config) -> str:
    """The message for a key that `base` lacks, with the nearest that it has."""
    if is_slurm_setting(name):
        return f"the config has no `slurm` section. Add one, or give {name}=... as an override."
    keys = [key for key, _ in leaves(base)]
    sections = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    known, last = [*keys, *sections], name.rpartition(".")[2]
    elsewhere = next((key for key in keys if key.rpartition(".")[2] == last), None)
    near = nearest(name, known, 0.9) or elsewhere or nearest(name, known)
    hint = f" Did you mean {near!r}?" if near else ""
    return (
        f"the config has no key {shorten(name)!r}.{hint} "
        f"A new key is written `+{shorten(written)}:`."
    )
