"""The file behind `--config`, read into the overrides that it stands for."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError, nearest
from ..experiment.config import Config, Loader, leaves, read_checked
from ..text import shorten
from .equivalent_xps import fingerprint
from .fast.interpolations import primitive
from .overrides import to_overrides
from .resources import Resources

_ABSENT = object()
_NAME = re.compile(r"[^\W\d][\w-]*")
_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_TEXT_KEYS = ("label", "continue_from", "resume_from")
_TAG = "tag:yaml.org,2002:"
_SLIPS = {
    "^```": "it has the ``` of a Markdown code block. Remove those lines.",
    r"^ *\t\s*[^\s#]": "it is indented with a tab, which YAML doesn't allow. Use spaces.",
}
_ODD_SPACE = {
    "^[ -]*\xa0|:\xa0|\xa0#|\xa0$": "it has a no-break space, as text from a web page may. Type an ordinary one.",
}

Place = tuple[Any, ...]


@dataclass
class Entry:
    """One override, and where the file has it."""

    key: str
    override: str
    where: str
    is_default: bool = False


@dataclass
class _Setting:
    place: Place
    value: Any
    line: int
    form: str = ""


def _line(node: Any) -> int:
    return node.start_mark.line + 1


def _is_empty(node: yaml.Node) -> bool:
    return node.tag == f"{_TAG}null" and not node.value


def _scalar(node: yaml.ScalarNode, key: str = "", default: Any = None) -> Any:
    """As the same text would be read in an override. YAML 1.1 has 1e-3 as text, 010 as 8, and 1:30 as 90."""
    text, kind = node.value, node.tag.removeprefix(_TAG)
    is_tagged = (
        node.end_mark.index - node.start_mark.index > len(text) and kind == "str" and not node.style
    )
    if node.style or (
        is_tagged and node.tag != yaml.resolver.Resolver().resolve(type(node), text, (True, False))
    ):
        return text
    if kind == "null":
        return None
    if key in _TEXT_KEYS[1:]:  # One signature in about thirty reads as a number.
        return text
    if kind == "bool" and text.lower() in _WORDS:
        return text if isinstance(default, str) or key in _TEXT_KEYS else _WORDS[text.lower()]
    if kind == "float" and text[-1].isalpha():
        return float(text.replace(".", ""))
    return primitive(text) if kind == "bool" or re.search("[0-9]", text) else text


def _check_slips(path: Path, lines: Iterable[tuple[int, str]], slips: Mapping[str, str]) -> None:
    for number, line in lines:
        if what := next(
            (what for pattern, what in slips.items() if re.search(pattern, line)), None
        ):
            raise UsageError(f"{path}, line {number}: {what}") from None


def _documents(path: Path) -> list[yaml.Node]:
    try:
        text = read_checked(path)
        documents = [
            one for one in yaml.compose_all(text, Loader=Loader) if one.tag != f"{_TAG}null"
        ]
    except OSError as error:
        raise UsageError(
            f"{path} can't be read: {error.strerror}. Check its permissions."
        ) from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UsageError(f"{path}, line {line}: it is not valid YAML: {error.problem}.") from None
    except UsageError as error:
        if "not valid YAML" in str(error) or "plain text" in str(error):
            _check_slips(
                path, enumerate(path.read_text("utf-8-sig").split("\n"), 1), _SLIPS | _ODD_SPACE
            )
        raise
    if not text.strip():
        raise UsageError(
            f"{path} is empty. Write settings in it, or leave it out to run the defaults."
        )
    plain = (
        one
        for one in yaml.parse(text, Loader=Loader)
        if isinstance(one, yaml.ScalarEvent) and not one.style
    )
    _check_slips(path, ((_line(one), one.value) for one in plain), _ODD_SPACE)
    return documents


@dataclass
class ConfigFile:
    """Whatever is wrong with single keys goes to `problems`, so that one reading reports them all."""

    path: Path
    groups: Collection[str]
    problems: list[str]
    recipe: Entry | None = None
    """Its `override` is the recipe's name, file or module."""
    choices: list[Entry] = field(default_factory=list)
    unsure: list[str] = field(default_factory=list)
    """Groups whose option is mistyped. The one that was meant may have any key."""
    _pairs: list[tuple[yaml.Node, yaml.Node]] = field(default_factory=list)

    def __post_init__(self) -> None:
        documents = _documents(self.path)
        if len(documents) > 1:
            raise UsageError(
                f"{self._at(_line(documents[1]))}: a second document starts here. Remove the `---`."
            )
        if documents and not isinstance(documents[0], yaml.MappingNode):
            raise UsageError(
                f"{self.path} is a list, but must be a mapping. Write `key: value` on each line."
            )
        pairs = self._items(documents[0]) if documents else []
        has_defaults = any(key.value == "defaults" for key, _ in pairs)
        for key, value in pairs:
            is_word = isinstance(value, yaml.ScalarNode) and not _is_empty(value)
            if key.value == "defaults":
                for item in (
                    value.value
                    if isinstance(value, yaml.SequenceNode)
                    else [value] * (not _is_empty(value))
                ):
                    self._read_default(item)
            elif is_word and not has_defaults and key.value.lstrip("+") in self.groups:
                self._choose(key.value, value)
            else:
                self._pairs.append((key, value))

    def _at(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _refuse(self, line: int, what: str) -> None:
        self.problems.append(f"{self._at(line)}: {what}")

    def _items(self, node: yaml.Node) -> list[tuple[Any, yaml.Node]]:
        """A mapping's own pairs, and those that `<<` brings in."""
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if key.tag == f"{_TAG}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(source, yaml.MappingNode):
                        merged = {pair[0].value: pair for pair in self._items(source)} | merged
                    else:
                        self._refuse(
                            _line(key), "`<<` merges a mapping, and is given something else."
                        )
            elif not isinstance(key, yaml.ScalarNode):
                self._refuse(
                    _line(key),
                    "a key must be a name. Put text that starts with a bracket in quotes.",
                )
            elif key.value in own:
                self._twice(key.value, _line(key), _line(own[key.value][0]))
            else:
                own[key.value] = key, value
        return list((merged | own).values())

    def _twice(self, key: str, line: int, first: int) -> None:
        self._refuse(
            line, f"{shorten(key)} is already set on line {first}. Keep one, or merge the two."
        )

    def _read_default(self, item: yaml.Node) -> None:
        pairs = self._items(item) if isinstance(item, yaml.MappingNode) else []
        if (
            isinstance(item, yaml.ScalarNode)
            and item.value
            and not item.value.endswith((".yaml", ".yml"))
        ):
            if item.value != "_self_":
                self._choose("solver", item)
        elif pairs and all(isinstance(value, yaml.ScalarNode) for _, value in pairs):
            for key, value in pairs:
                self._choose(re.sub(r"^(override +)?/?", "", key.value), value)
        else:
            self._refuse(
                _line(item),
                "an entry of `defaults` is a recipe or `GROUP: OPTION`, as in `- model: small`.",
            )

    def _choose(self, group: str, node: yaml.Node) -> None:
        line, option = _line(node), "null" if node.tag == f"{_TAG}null" else node.value
        key = group.lstrip("+")
        if earlier := next(
            (one for one in (self.recipe, *self.choices) if one and one.key == key), None
        ):
            self._twice(key, line, int(earlier.where.rpartition(" ")[2]))
        elif group == "solver" and option != "null":
            self.recipe = Entry(key, option, self._at(line))
        elif key.partition("@")[0] in self.groups:
            self.choices.append(Entry(key, f"{group}={option}", self._at(line)))
        else:
            near = nearest(key, self.groups)
            hint = f" Did you mean {near!r}?" if near else " Other keys go outside `defaults`."
            self._refuse(line, f"the project has no config group {shorten(key)!r}.{hint}")

    def _value(self, node: yaml.Node, key: str = "", default: Any = None) -> Any:
        if not node.tag.startswith(_TAG) or node.tag.startswith(
            (f"{_TAG}python", f"{_TAG}binary", f"{_TAG}set")
        ):
            self._refuse(
                _line(node),
                f"the tag {shorten(node.tag)} isn't read. Write a plain value, or quote it.",
            )
        if isinstance(node, yaml.ScalarNode):
            try:
                return _scalar(node, key, default)
            except ValueError:
                return self._refuse(
                    _line(node), f"{shorten(node.value)} can't be read as a number. Quote it."
                )
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item) for item in node.value]
        pairs = []
        for name, value in self._items(node):
            form, inner = self._key(name)
            pairs.append((name.value if form == "~" or name.style else inner, self._value(value)))
        return dict(
            sorted(pairs, key=lambda pair: str(pair[0]))
        )  # The signature depends on the order.

    def _key(self, node: Any) -> tuple[str, Any]:
        """Its `+` or `~`, and the key itself."""
        if match := re.fullmatch(r"(\+\+?|~)([^\W\d].*)", node.value):
            return match[1][0], match[2]
        key = self._value(node, default="")
        return "", node.value if key is None else key

    def _settings(
        self, pairs: list[Any], base: Any, parents: Place, adds: bool, known: Config
    ) -> Iterator[_Setting]:
        for key_node, node in pairs:
            (form, key), line = self._key(key_node), _line(key_node)
            place, default, is_open = parents, base, False
            parts = key.split(".") if isinstance(key, str) and key not in base else [key]
            for part in parts:
                is_open |= default == {}
                if isinstance(default, list) and str(part).isdecimal() and int(part) < len(default):
                    default = default[int(part)]
                else:
                    default = default.get(part, _ABSENT) if isinstance(default, dict) else _ABSENT
                place = (*place, part)
            name, may_add = ".".join(map(str, place)), adds or is_open or form == "+"
            if "" in place:
                self._refuse(
                    line, f"the key {shorten(name)!r} has an empty part. Remove the extra dot."
                )
            elif default is _ABSENT and (form == "~" or not may_add):
                if place[0] not in self.unsure:
                    self._refuse(line, self._unknown(name, str(key), known))
            elif form == "~":
                yield _Setting(place, None, line, "~")
            elif isinstance(default, dict) and default and isinstance(node, yaml.MappingNode):
                yield from self._settings(self._items(node), default, place, may_add, known)
            elif not (
                isinstance(default, dict) and _is_empty(node)
            ):  # A section whose keys are all commented out.
                value = self._value(node, name, default)
                form = (
                    "+"
                    if default is _ABSENT
                    else "=" * (fingerprint(value) == fingerprint(default))
                )
                if name in self.groups and form != "=" and not isinstance(value, dict):
                    self._refuse(
                        line,
                        f"{name} is a group. Choose its option in `defaults`, as `- {name}: OPTION`.",
                    )
                else:
                    yield _Setting(place, value, line, form)

    def _unknown(self, name: str, written: str, known: Config) -> str:
        if name.startswith("slurm.") and name.removeprefix("slurm.") in Resources.__annotations__:
            return f"the config doesn't list {name}, so it needs a plus: `+{written}:`."
        keys = [key for key, _ in leaves(known)]
        sections = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
        last = name.rpartition(".")[2]
        moved = next(
            (key for key in keys if f".{key}".endswith(f".{last}")), None
        )  # As `lr` for `optim.lr`.
        near = nearest(name, [*keys, *sections], 0.9) or moved or nearest(name, [*keys, *sections])
        hint = f" Did you mean {near!r}?" if near else ""
        return f"the config has no key {shorten(name)!r}.{hint} A new key is written `+{shorten(written)}:`."

    def entries(self, base: Config) -> list[Entry]:
        """The values as overrides of `base`, in the order of their keys."""
        settings: dict[Place, _Setting] = {}
        around: dict[Place, _Setting] = {}
        for one in self._settings(self._pairs, base, (), False, base):
            outer = [one.place[:size] for size in range(1, len(one.place) + 1)]
            if clash := around.get(one.place) or next(
                (settings[p] for p in outer if p in settings), None
            ):
                self._twice(".".join(map(str, one.place)), one.line, clash.line)
            else:
                settings[one.place] = one
                around |= dict.fromkeys(outer, one)
        entries: list[Entry] = []
        odd: dict[str, tuple[int, Config]] = {}
        for one in sorted(settings.values(), key=lambda one: [str(part) for part in one.place]):
            plain = next(
                (size for size, part in enumerate(one.place) if not _is_plain(part, size)),
                len(one.place),
            )
            key = ".".join(map(str, one.place[:plain]))
            if plain == len(one.place):
                override = (
                    f"~{key}"
                    if one.form == "~"
                    else to_overrides({one.form.strip("=") + key: one.value}, ())[0]
                )
                entries.append(Entry(key, override, self._at(one.line), one.form == "="))
            elif one.form == "=":
                continue
            elif not plain or one.form == "~":
                self._refuse(
                    one.line,
                    f"an override can't name the key {shorten(str(one.place[plain]))!r}. Rename it.",
                )
            else:  # Such a key can only stand inside a mapping.
                mapping = odd.setdefault(key, (one.line, {}))[1]
                for part in one.place[plain:-1]:
                    mapping = mapping.setdefault(part, {})
                mapping[one.place[-1]] = one.value
        for key, (line, mapping) in odd.items():
            entries.append(Entry(key, to_overrides({f"++{key}": mapping}, ())[0], self._at(line)))
        return entries


def _is_plain(part: Any, depth: int) -> bool:
    return isinstance(part, str) and bool(_NAME.fullmatch(part) or (depth and part.isdecimal()))
