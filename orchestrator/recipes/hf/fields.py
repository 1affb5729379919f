"""A record's fields, under the recipe's names for them, and the same whatever the type of the file."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ...text import shorten, some
from ...util.datafiles import CsvRow, Struct, parse_json

MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
REASONING = ("reasoning_content", "thinking", "reasoning")
"""What files, and templates, call the thoughts before an answer."""

_SYNONYMS = {
    "completion": ("response", "answer"),
    "output": ("response",),
    "input": ("context",),
    "messages": ("conversations",),
    "system": ("system_prompt", "system_message"),
    "tools": ("functions",),
    "reasoning": REASONING[:2],
    "weight": ("sample_weight",),
    "label": ("kto_tag",),
}
_TYPES = {list: "a list", bool: "true or false", type(None): "null", str: "text"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class BadRecord(Exception):
    """What is wrong with one record. Whoever reads the file adds where it is."""


def shown(value: Any) -> str:
    """A value from a file, short enough for a message."""
    return shorten(repr(value), 60)


def how_to_ignore(name: str) -> str:
    """The way out of a refusal that is about one field."""
    return f"To train without it, add '+solver.ignore=[{name}]'."


def is_blank(value: Any) -> bool:
    """Whether a field says nothing. Tables have such values where a record lacks the field."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value == {}


def decoded(value: Any, what: str) -> Any:
    """A list or a mapping, which a file may hold as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise BadRecord(
            f"{what} is the text {shown(value)}, and {error} Write it as JSON."
        ) from None


def as_written(value: Any, what: str) -> Any:
    """A JSON value, without the nulls that Parquet has put in for the keys of other rows."""
    if isinstance(value, Struct):
        return Struct(
            (key, as_written(part, what)) for key, part in value.items() if part is not None
        )
    if isinstance(value, dict):
        return {key: as_written(part, what) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [as_written(part, what) for part in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise BadRecord(
        f"there is a {type(value).__name__} in {what}, {shorten(str(value), 60)}, and the file doesn't say how it "
        "was written. Store it as text, or the whole field as JSON text."
    )


class Fields:
    """A record's values, under the recipe's names for them, in any case."""

    def __init__(
        self, record: Any, renamed: Mapping[str, str | None], ignored: Collection[str] = ()
    ) -> None:
        if not isinstance(record, dict):
            raise BadRecord(
                f"it is {_TYPES.get(type(record), 'a number')}, but must be an object with fields."
            )
        self.ignored = {name.strip().lower() for name in ignored}
        self._renamed, self._is_csv = renamed, isinstance(record, CsvRow)
        self._record = {
            key: value
            for key, value in record.items()
            if value is not None and key.strip().lower() not in self.ignored
        }
        self._keys = {key.strip().lower(): key for key in self._record}
        self._taken = {key.lower() for key in renamed.values() if key}

    def keys_of(self, name: str) -> list[str]:
        """The record's keys that stand for `name`, the most direct first."""
        given = self._renamed.get(name)
        spellings = [given] if given else [name, *_SYNONYMS.get(name, ())]
        keys = []
        for spelling in spellings:
            key = spelling if spelling in self._record else self._keys.get(spelling.lower())
            if key is not None and (given or spelling not in self._taken):
                keys.append(key)
        return keys

    def get(self, name: str) -> Any:
        keys = self.keys_of(name)
        return self._record[keys[0]] if keys else None

    def filled(self, name: str) -> dict[str, Any]:
        """The fields that stand for `name` and say something, under the record's keys."""
        return {
            key: self._record[key] for key in self.keys_of(name) if not is_blank(self._record[key])
        }

    def texts(self) -> list[str]:
        return [value for value in self._record.values() if isinstance(value, str)]

    def is_renamed(self, name: str) -> bool:
        return bool(self._renamed.get(name))

    def listed(self) -> str:
        return shorten(some(self._record), 200) or "nothing"

    def missing(self, name: str) -> BadRecord:
        wanted = self._renamed.get(name) or name
        return BadRecord(
            f"it has no {wanted!r}, only: {self.listed()}. Add it, or set solver.fields.{name} to its name here."
        )

    def require(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise self.missing(name)
        return value

    def text(self, name: str) -> str:
        value = self.require(name)
        key = self.keys_of(name)[0]
        if is_blank(value) and isinstance(value, str):
            raise BadRecord(f"its {key!r} is empty. Fill it in, or remove the record.")
        return _as_text(key, value)

    def optional_text(self, name: str) -> str:
        return next((_as_text(key, value) for key, value in self.filled(name).items()), "")

    def structured(self, name: str) -> Any:
        """A field that is a list or a mapping, or None if it says nothing."""
        for key, value in self.filled(name).items():
            try:
                return decoded(value, f"its {key!r}")
            except BadRecord as error:
                raise BadRecord(f"{error} {how_to_ignore(key)}") from None
        return None

    def mappings(self, name: str) -> list[dict[str, Any]] | None:
        """A field that lists mappings. The list, or each of its members, may be JSON text."""
        given = self.structured(name)
        if not given:
            return None
        key = next(iter(self.filled(name)))
        listed = given if isinstance(given, list) else [given]
        members = [
            decoded(member, f"its {key!r}") if _is_object_text(member) else member
            for member in listed
        ]
        if not all(isinstance(member, dict) for member in members):
            raise BadRecord(
                f"its {key!r} is {shown(given)}, but must be a list of objects. {how_to_ignore(key)}"
            )
        return as_written(members, f"its {key!r}")

    def messages(self, name: str) -> list[Any] | None:
        """A field that may be text or messages, if it is messages. In CSV those can only be JSON text."""
        value = self.get(name)
        if self._is_csv and isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
            return decoded(value, f"its {name!r}")
        if isinstance(value, dict) and ("role" in value or "from" in value):
            return [value]
        return value if isinstance(value, list) else None

    def refuse_media(self) -> None:
        for name in MEDIA:
            key = self._keys.get(name)
            if key and not is_blank(self._record[key]) and self._record[key] != "[]":
                raise BadRecord(
                    f"it has {key!r}, and only text can be learned. {how_to_ignore(key)}"
                )


def _is_object_text(value: Any) -> bool:
    return isinstance(value, str) and value.lstrip().startswith("{")


def _as_text(key: str, value: Any) -> str:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and value == value
    if not (is_number or isinstance(value, str)):
        raise BadRecord(f"its {key!r} is {shown(value)}, but must be text.")
    return str(value)
