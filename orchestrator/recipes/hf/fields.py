"""Reading a record's fields by the recipe's names for them, whatever the type of the file."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from ...text import shorten, some
from ...util.datafiles import CsvRow, Struct, parse_json

MEDIA = ("image", "images", "image_url", "audio", "audios", "video", "videos")
REASONING = ("reasoning_content", "thinking", "reasoning")
"""The keys under which files and templates have the reasoning before an answer."""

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
_TYPE_NAMES = {list: "a list", bool: "true or false", type(None): "null", str: "text"}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


class BadRecord(Exception):
    """Something is wrong with one record. The caller that reads the file adds where it is."""


def shown(value: Any) -> str:
    """Return a value from a file as text that is short enough for a message."""
    return shorten(repr(value), 60)


def how_to_ignore(name: str) -> str:
    """Return the advice that ends a refusal of one field."""
    return f"To train without it, add '+solver.ignore=[{name}]'."


def is_blank(value: Any) -> bool:
    """Whether a field is empty. Tables have such values where a record lacks the field."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value == {}


def decoded(value: Any, what: str) -> Any:
    """Return the value, parsed if it is JSON text. An error calls it `what`."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except ValueError as error:
        raise BadRecord(
            f"{what} is the text {shown(value)}, and {error} Write it as JSON."
        ) from None


def as_written(value: Any, what: str) -> Any:
    """Return a JSON value without the nulls that Parquet adds for the keys of other rows."""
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
        f"there is a {type(value).__name__} in {what}, {shorten(str(value), 60)}, and the file "
        "doesn't say how it was written. Store it as text, or the whole field as JSON text."
    )


class RecordFields:
    """A record's values, looked up by the recipe's names and their synonyms, in any case.

    Args:
        record: One value from a data file.
        renamed: `solver.fields`, the file's own key for some of the names.
        ignored: `solver.ignore`, the keys to read as if they weren't there.
    """

    def __init__(
        self, record: Any, renamed: Mapping[str, str | None], ignored: Collection[str] = ()
    ) -> None:
        if not isinstance(record, dict):
            raise BadRecord(
                f"it is {_TYPE_NAMES.get(type(record), 'a number')}, but must be an object with "
                "fields."
            )
        self.ignored = {name.strip().lower() for name in ignored}
        self._renamed = renamed
        self._is_csv = isinstance(record, CsvRow)
        self._record = {
            key: value
            for key, value in record.items()
            if value is not None and key.strip().lower() not in self.ignored
        }
        self._keys = {key.strip().lower(): key for key in self._record}
        self._renamed_keys = {key.lower() for key in renamed.values() if key}

    def keys_of(self, name: str) -> list[str]:
        """Return the record's keys that stand for `name`, the most direct first."""
        renamed = self._renamed.get(name)
        spellings = [renamed] if renamed else [name, *_SYNONYMS.get(name, ())]
        keys = []
        for spelling in spellings:
            key = spelling if spelling in self._record else self._keys.get(spelling.lower())
            if key is not None and (renamed or spelling not in self._renamed_keys):
                keys.append(key)
        return keys

    def get(self, name: str) -> Any:
        """Return the field's value, or None if the record lacks it."""
        keys = self.keys_of(name)
        return self._record[keys[0]] if keys else None

    def filled(self, name: str) -> dict[str, Any]:
        """Return the values that stand for `name` and aren't blank, by the record's keys."""
        return {
            key: self._record[key] for key in self.keys_of(name) if not is_blank(self._record[key])
        }

    def texts(self) -> list[str]:
        """Return all the record's values that are text."""
        return [value for value in self._record.values() if isinstance(value, str)]

    def is_renamed(self, name: str) -> bool:
        """Whether `solver.fields` names this field."""
        return bool(self._renamed.get(name))

    def listed(self) -> str:
        """Return the record's keys, for a message."""
        return shorten(some(self._record), 200) or "nothing"

    def missing(self, name: str) -> BadRecord:
        """Return the error for a record that lacks this field."""
        wanted = self._renamed.get(name) or name
        return BadRecord(
            f"it has no {wanted!r}, only: {self.listed()}. "
            f"Add it, or set solver.fields.{name} to its name here."
        )

    def require(self, name: str) -> Any:
        """Return the field's value, or refuse the record."""
        value = self.get(name)
        if value is None:
            raise self.missing(name)
        return value

    def text(self, name: str) -> str:
        """Return a field that must be there, as text that isn't blank."""
        value = self.require(name)
        key = self.keys_of(name)[0]
        if is_blank(value) and isinstance(value, str):
            raise BadRecord(f"its {key!r} is empty. Fill it in, or remove the record.")
        return _as_text(key, value)

    def optional_text(self, name: str) -> str:
        """Return the field as text, or "" if it is missing or blank."""
        return next((_as_text(key, value) for key, value in self.filled(name).items()), "")

    def structured(self, name: str) -> Any:
        """Return a field that is a list or a mapping, or JSON text of one. None if blank."""
        for key, value in self.filled(name).items():
            try:
                return decoded(value, f"its {key!r}")
            except BadRecord as error:
                raise BadRecord(f"{error} {how_to_ignore(key)}") from None
        return None

    def mappings(self, name: str) -> list[dict[str, Any]] | None:
        """Return a field that lists mappings. The list, or each member, may be JSON text."""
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
                f"its {key!r} is {shown(given)}, but must be a list of objects. "
                f"{how_to_ignore(key)}"
            )
        return as_written(members, f"its {key!r}")

    def messages(self, name: str) -> list[Any] | None:
        """Return the field's messages, or None if it is plain text. CSV has them as JSON text."""
        value = self.get(name)
        if self._is_csv and isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
            return decoded(value, f"its {name!r}")
        if isinstance(value, dict) and ("role" in value or "from" in value):
            return [value]
        return value if isinstance(value, list) else None

    def refuse_media(self) -> None:
        """Refuse a record with an image, audio or video."""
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
