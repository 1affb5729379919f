"""Writing and reading stored configs line by line. The XPs of a grid have most lines in common.

PyYAML decides how each key and value is spelled, once. The text is the same as it would write for the whole config.
"""

import re
from collections.abc import Callable
from typing import Any

_MAX_KNOWN = 20_000
_MAX_DEPTH = 60
_MAX_KEY = 100  # PyYAML writes `? key` for long ones.
_LINE = re.compile(r"( *)((?:- )*)(?:([A-Za-z0-9_][\w./-]*):(?: |$))?(.*)", re.ASCII)
_WORD = re.compile(
    r"(?!(?:y|n|yes|no|on|off|true|false|null)$)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE
)
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_DECIMAL = re.compile(r"-?[0-9]+\.[0-9]+")
_CONSTANTS = {"null": None, "true": True, "false": False}
_OPENS = object()

Line = tuple[int, int, Any, Any]
"""Its indentation, its dashes, its key or None, and its value."""


class _Unusual(Exception):
    """PyYAML has to handle the whole config."""


class YamlLines:
    def __init__(self, dump: Callable[[Any], str], load: Callable[[str], Any]) -> None:
        self._dump, self._load = dump, load
        self._keys: dict[str, str] = {}
        self._texts: dict[str, str] = {}
        self._lines: dict[str, Line] = {}

    def write(self, config: dict[Any, Any]) -> str | None:
        """None if it has keys that aren't text, or values that take several lines."""
        if len(self._keys) + len(self._texts) > _MAX_KNOWN:
            self._keys, self._texts = {}, {}
        lines: list[str] = []
        try:
            if type(config) is dict:
                self._mapping(config, "", "", lines)
        except _Unusual:
            return None
        return "".join(lines) or None

    def _by_pyyaml(self, value: Any) -> str:
        text = self._dump({"k": value})
        if text.count("\n") != 1:
            raise _Unusual
        return text[3:-1]

    def _key(self, key: Any) -> str:
        if type(key) is not str or len(key.encode(errors="replace")) > _MAX_KEY:
            raise _Unusual
        text = f"{key}: 0\n" if _WORD.fullmatch(key) else self._dump({key: 0})
        if text.count("\n") != 1:
            raise _Unusual
        self._keys[key] = text[:-3]
        return text[:-3]

    def _scalar(self, value: Any) -> str:
        kind = type(value)
        if kind is str:
            if (text := self._texts.get(value)) is None:
                text = self._texts[value] = (
                    value if _WORD.fullmatch(value) else self._by_pyyaml(value)
                )
            return text
        if kind is int:
            return str(value)
        if kind is float:
            text = repr(value)
            if "e" in text and "." not in text:
                return text.replace("e", ".0e")
            return text if "." in text else text.replace("inf", ".inf").replace("nan", ".nan")
        if value is None or kind is bool:
            return "null" if value is None else "true" if value else "false"
        if kind is dict or kind is list:
            return "{}" if kind is dict else "[]"
        raise _Unusual

    def _mapping(self, mapping: dict[Any, Any], start: str, indent: str, lines: list[str]) -> None:
        keys, scalar = self._keys, self._scalar
        for key, value in mapping.items():
            name, kind = keys.get(key) or self._key(key), type(value)
            if kind is dict and value:
                lines.append(f"{start}{name}\n")
                self._mapping(value, indent + "  ", indent + "  ", lines)
            elif kind is list and value:
                lines.append(f"{start}{name}\n")
                self._list(value, indent, indent, lines)
            else:
                lines.append(f"{start}{name} {scalar(value)}\n")
            start = indent

    def _list(self, items: list[Any], start: str, indent: str, lines: list[str]) -> None:
        for item in items:
            if type(item) is dict and item:
                self._mapping(item, start + "- ", indent + "  ", lines)
            elif type(item) is list and item:
                self._list(item, start + "- ", indent + "  ", lines)
            else:
                lines.append(f"{start}- {self._scalar(item)}\n")
            start = indent

    def read(self, text: str) -> dict[Any, Any] | None:
        """None unless `write` gives this very text for the result, which proves the reading right."""
        if len(self._lines) > _MAX_KNOWN:
            self._lines = {}
        known = self._lines
        try:
            config = _assembled(
                [known.get(line) or self._line(line) for line in text.split("\n")[:-1]]
            )
            return config if self.write(config) == text else None
        except Exception:
            return None

    def _line(self, line: str) -> Line:
        match = _LINE.fullmatch(line)
        assert match
        indent, dashes, key, text = match.groups()
        if text in ("", "[]", "{}"):
            value: Any = _OPENS if not text else list if text == "[]" else dict
        elif text in _CONSTANTS or _WORD.fullmatch(text):
            value = _CONSTANTS.get(text, text)
        elif _WHOLE_NUMBER.fullmatch(text) or _DECIMAL.fullmatch(text):
            value = float(text) if "." in text else int(text)
        elif (
            text[0] in "[{&*!?"
            or text.startswith("- ")
            or type(value := self._load(f"k: {text}")["k"]) in (dict, list)
        ):
            raise _Unusual
        self._lines[line] = parsed = (len(indent), len(dashes) // 2, key, value)
        return parsed


def _assembled(lines: list[Line]) -> dict[Any, Any]:
    """The mappings and lists that the lines describe. Each is known by the column where its entries start."""
    root: dict[Any, Any] = {}
    mappings: dict[int, Any] = {0: root}
    lists: dict[int, Any] = {}
    opened: Any = None
    for column, dashes, key, value in lines:
        if opened:
            if column > 2 * _MAX_DEPTH:
                raise _Unusual
            (lists if dashes else mappings)[column] = opened[0][opened[1]] = [] if dashes else {}
            opened = None
        if value is list or value is dict:
            value = value()
        if dashes:
            if column + 2 * dashes > 2 * _MAX_DEPTH:
                raise _Unusual
            for _ in range(dashes - 1):
                lists[column + 2] = []
                lists[column].append(lists[column + 2])
                column += 2
            if key is None:
                lists[column].append(value)
                continue
            mappings[column + 2] = {}
            lists[column].append(mappings[column + 2])
            column += 2
        mappings[column][key] = value
        if value is _OPENS:
            opened = (mappings[column], key)
    return root
