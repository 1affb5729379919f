"""Applying overrides of values to plain data, as Hydra would. What they don't touch is shared."""

import functools
import re
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser

from ...experiment.config import ABSENT, Config
from ...experiment.expansion import Place, is_interpolation
from ..nodes import Constraint
from .interpolations import Unsure, compiled, primitive
from .resolution import ESCAPED_MISSING, MISSING

_NAME = r"[A-Za-z_][\w-]*"
_KEY = re.compile(rf"(\+{{0,2}}|~)({_NAME}(?:\.(?:{_NAME}|0|[1-9][0-9]*))*)", re.ASCII)
_ITEM = r"""[A-Za-z0-9_/+.-]+|"[^"\\]*"|'[^'\\]*'"""
_SCALAR = re.compile(_ITEM)
_FLAT_LIST = re.compile(rf"\[(?:(?:{_ITEM})(?:, ?(?:{_ITEM}))*)?\]")
_NO_CONSTRAINT = Constraint(takes_keys=True)


class Edit(NamedTuple):
    """A parsed override."""

    form: str
    """Empty, `+`, `++` or `~`."""
    keys: tuple[str, ...]
    value: Any


@functools.lru_cache(maxsize=4096)
def parse(override: str) -> Edit:
    """Read an override. Hydra's own parser is slow, so it gets only the less usual values."""
    target, equals, text = override.partition("=")
    match = _KEY.fullmatch(target)
    if not match or "__orch_" in target or ESCAPED_MISSING in text:
        raise Unsure
    form, keys = match[1], tuple(match[2].split("."))
    if keys[0] == "hydra" or (form == "~") == bool(equals):
        raise Unsure
    if form == "~":
        return Edit(form, keys, None)
    value = _parse_value(text)
    if type(value) is not str and "__orch_" in text:
        raise Unsure
    _check(value)
    return Edit(form, keys, value)


def _scalar(text: str) -> Any:
    return text[1:-1] if text[0] in "'\"" else primitive(text)


def _parse_value(text: str) -> Any:
    if _SCALAR.fullmatch(text):
        return _scalar(text)
    if _FLAT_LIST.fullmatch(text):
        return [_scalar(item) for item in _SCALAR.findall(text)]
    if "(" in text and text[0] not in "'\"":
        raise Unsure  # A function, such as `shuffle(...)`, may have no one value.
    override = OverridesParser.create().parse_override(f"key={text}")
    if override.is_sweep_override():
        raise Unsure
    return override.value()


def _check(value: Any) -> None:
    """Be unsure of keys that aren't text, and of interpolations that OmegaConf might refuse."""
    if type(value) is dict and not all(type(key) is str for key in value):
        raise Unsure
    if type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            _check(item)
    elif is_interpolation(value):
        compiled(value)


def _is_special(value: Any) -> bool:
    return value == MISSING or is_interpolation(value)


def _merged(old: Any, new: Any, adds_keys: bool) -> Any:
    """`new` merged into `old`, as OmegaConf does with two mappings."""
    if type(old) is not dict or type(new) is not dict:
        return new
    merged = dict(old)
    for key, item in new.items():
        if old and key not in old and not adds_keys:
            raise Unsure
        # OmegaConf's merge looks through an interpolation, and doesn't let `???` replace a value.
        if is_interpolation(old.get(key)) or item == MISSING:
            raise Unsure
        merged[key] = _merged(old.get(key), item, adds_keys)
    return merged


class _Editor:
    """Makes edits, and notes the places that they touch."""

    def __init__(self, constraints: dict[Place, Constraint]) -> None:
        self._constraints = constraints
        self.places: list[Place] = []

    def _constraint(self, place: Place) -> Constraint:
        constraint = self._constraints.get(place, _NO_CONSTRAINT)
        if constraint.locked:
            raise Unsure
        return constraint

    def _require_untyped(self, place: Place) -> None:
        if any(other[: len(place)] == place for other in self._constraints):
            raise Unsure

    def _replaced(self, place: Place, old: Any, edit: Edit) -> Any:
        """The value that an edit leaves in the place of `old`."""
        value, is_container = edit.value, type(edit.value) in (dict, list)
        if edit.form == "+":
            can_be_added = is_container or old is None or old == MISSING
            if is_interpolation(old) or not can_be_added:
                raise Unsure
        constraint = self._constraint(place)
        if constraint.convert and not is_container:
            return value if _is_special(value) else constraint.convert(value)
        if constraint.convert_list and type(old) is list and type(value) is list:
            if any(type(item) in (dict, list) or _is_special(item) for item in value):
                raise Unsure
            return constraint.convert_list(value)
        if constraint is not _NO_CONSTRAINT or type(old) in (dict, list):
            self._require_untyped(place)
        return _merged(old, value, adds_keys=bool(edit.form))

    def edited(self, data: Any, parent: Place, edit: Edit) -> Any:
        """A copy of the mapping or list at `parent`, with the edit made in it or below it."""
        key: Any = edit.keys[len(parent)]
        constraint = self._constraint(parent)
        if type(data) is dict:
            old = data.get(key, ABSENT)
        elif type(data) is list and constraint is _NO_CONSTRAINT and edit.form != "~":
            if not key.isdecimal() or int(key) >= len(data):
                raise Unsure
            key = int(key)
            old = data[key]
        else:
            raise Unsure
        place, data = (*parent, key), data.copy()
        if old is ABSENT:
            if "+" not in edit.form or not constraint.takes_keys:
                raise Unsure
            value = edit.value
            for inner in reversed(edit.keys[len(place) :]):
                value = {inner: value}
            data[key] = value
        elif len(place) < len(edit.keys):
            data[key] = self.edited(old, place, edit)
            return data
        elif edit.form == "~":
            self._require_untyped(place)
            del data[key]
        else:
            data[key] = self._replaced(place, old, edit)
        self.places.append(place)
        return data


def apply(
    data: Config, constraints: dict[Place, Constraint], overrides: list[str]
) -> tuple[Config, tuple[Place, ...]]:
    """The config with the overrides applied, and the places where it may differ from before."""
    edits = [parse(override) for override in overrides]
    if len({edit.keys for edit in edits}) < len(edits):
        raise Unsure
    editor = _Editor(constraints)
    for edit in edits:
        data = editor.edited(data, (), edit)
    return data, tuple(editor.places)
