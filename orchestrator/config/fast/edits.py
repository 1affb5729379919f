"""Applying value overrides to plain data, as Hydra would. What an override doesn't touch is shared, never copied."""

import functools
import re
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser

from ...experiment.config import Config
from ..hydra_files import Rule
from .interpolations import Place, Unsure, compiled, primitive
from .resolution import MISSING, is_interpolation

_ABSENT = object()
_NAME = r"[A-Za-z_][\w-]*"
_KEY = re.compile(rf"(\+{{0,2}}|~)({_NAME}(?:\.(?:{_NAME}|0|[1-9][0-9]*))*)", re.ASCII)
_ITEM = r"""[A-Za-z0-9_/+.-]+|"[^"\\]*"|'[^'\\]*'"""
_SCALAR = re.compile(_ITEM)
_FLAT_LIST = re.compile(rf"\[(?:(?:{_ITEM})(?:, ?(?:{_ITEM}))*)?\]")


class Edit(NamedTuple):
    form: str
    """Empty, `+`, `++` or `~`."""
    keys: tuple[str, ...]
    value: Any


def _scalar(text: str) -> Any:
    return text[1:-1] if text[0] in "'\"" else primitive(text)


def _parsed_by_hydra(text: str) -> Any:
    if (
        "(" in text and text[0] not in "'\""
    ):  # A function, such as `shuffle(...)`, may have no one value.
        raise Unsure
    override = OverridesParser.create().parse_override(f"key={text}")
    if override.is_sweep_override():
        raise Unsure
    return override.value()


def _check(value: Any) -> None:
    if type(value) is dict and not all(type(key) is str for key in value):
        raise Unsure
    if type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            _check(item)
    elif is_interpolation(value):
        compiled(value)


@functools.lru_cache(maxsize=4096)
def parse(override: str) -> Edit:
    written, equals, text = override.partition("=")
    match = _KEY.fullmatch(written)
    if not match or (match[1] == "~") == bool(equals) or "__orch_" in written:
        raise Unsure
    keys = tuple(match[2].split("."))
    if keys[0] == "hydra":
        raise Unsure
    if not equals:
        return Edit("~", keys, None)
    if _SCALAR.fullmatch(text):
        value = _scalar(text)
    elif _FLAT_LIST.fullmatch(text):
        value = [_scalar(item) for item in _SCALAR.findall(text)]
    else:
        value = _parsed_by_hydra(text)
    if type(value) is not str and "__orch_" in text:
        raise Unsure
    _check(value)
    return Edit(match[1], keys, value)


def _is_special(value: Any) -> bool:
    return value == MISSING or is_interpolation(value)


class _Editor:
    def __init__(self, rules: dict[Place, Rule]) -> None:
        self.rules = rules
        self.places: list[Place] = []

    def untyped(self, place: Place) -> None:
        if any(other[: len(place)] == place for other in self.rules):
            raise Unsure

    def merged(self, place: Place, old: Any, value: Any, adds: bool) -> Any:
        if type(old) is not dict or type(value) is not dict:
            return value
        merged = dict(old)
        for key, item in value.items():
            had = old.get(key, _ABSENT)
            # OmegaConf's merge looks through an interpolation, and doesn't let `???` replace a value.
            if (had is _ABSENT and old and not adds) or is_interpolation(had) or item == MISSING:
                raise Unsure
            merged[key] = self.merged((*place, key), had, item, adds)
        return merged

    def replaced(self, place: Place, old: Any, edit: Edit) -> Any:
        value, is_container = edit.value, type(edit.value) in (dict, list)
        if edit.form == "+" and (
            is_interpolation(old) or not (is_container or old is None or old == MISSING)
        ):
            raise Unsure
        rule = self.rules.get(place)
        if rule and rule.locked:
            raise Unsure
        if rule and rule.convert and not is_container:
            return value if _is_special(value) else rule.convert(value)
        if rule and rule.convert_list and type(old) is list and type(value) is list:
            if any(type(item) in (dict, list) or _is_special(item) for item in value):
                raise Unsure
            return rule.convert_list(value)
        if rule or type(old) in (dict, list):
            self.untyped(place)
        return self.merged(place, old, value, bool(edit.form))

    def edited(self, data: Any, place: Place, edit: Edit) -> Any:
        """A copy of the mapping or list at `place`, with the edit made in it or below it."""
        key: Any = edit.keys[len(place)]
        rule = self.rules.get(place)
        if rule and rule.locked:
            raise Unsure
        if (
            type(data) is list
            and key.isdecimal()
            and int(key) < len(data)
            and edit.form != "~"
            and not rule
        ):
            key = int(key)
            old = data[key]
        elif type(data) is dict:
            old = data.get(key, _ABSENT)
        else:
            raise Unsure
        place, data = (*place, key), data.copy()
        if old is _ABSENT:
            if "+" not in edit.form or (rule and not rule.takes_keys):
                raise Unsure
            value = edit.value
            for inner in reversed(edit.keys[len(place) :]):
                value = {inner: value}
            data[key] = value
        elif len(place) < len(edit.keys):
            data[key] = self.edited(old, place, edit)
            return data
        elif edit.form == "~":
            self.untyped(place)
            del data[key]
        else:
            data[key] = self.replaced(place, old, edit)
        self.places.append(place)
        return data


def apply(
    data: Config, rules: dict[Place, Rule], overrides: list[str]
) -> tuple[Config, tuple[Place, ...]]:
    """The config with the overrides applied, and the places where it may now differ."""
    edits = [parse(override) for override in overrides]
    if len({edit.keys for edit in edits}) < len(edits):
        raise Unsure
    editor = _Editor(rules)
    for edit in edits:
        data = editor.edited(data, (), edit)
    return data, tuple(editor.places)
