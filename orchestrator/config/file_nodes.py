"""The YAML nodes of a `--config` file, which know their lines, and the values they stand for."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from ..errors import UsageError
from ..experiment.config import TAG, Loader, read_checked
from ..text import shorten
from .fast.interpolations import primitive

Pairs = list[tuple[yaml.Node, yaml.Node]]

_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_SIGNATURE_KEYS = ("continue_from", "resume_from")
_NO_BREAK_SPACE = {
    "^[ -]*\xa0|:\xa0|\xa0#|\xa0$": (
        "it has a no-break space, as text from a web page may. Type an ordinary one."
    ),
}
_SLIPS = {
    "^```": "it has the ``` of a Markdown code block. Remove those lines.",
    r"^ *\t\s*[^\s#]": "it is indented with a tab, which YAML doesn't allow. Use spaces.",
    **_NO_BREAK_SPACE,
}
"""Usual causes of a file that YAML refuses, each by a pattern for its line."""


def line_of(node: Any) -> int:
    """The line on which a node or an event starts, counted from 1."""
    return node.start_mark.line + 1


def is_null(node: yaml.Node) -> bool:
    return node.tag == f"{TAG}null"


def is_empty(node: yaml.Node) -> bool:
    """Whether nothing at all is written, not even `null`."""
    return is_null(node) and not node.value


def _scalar(node: yaml.ScalarNode, key: str, default: Any) -> Any:
    """The value that the same text has in an override, where 010 and 1:30 are no numbers."""
    text, kind = node.value, node.tag.removeprefix(TAG)
    untagged = Loader("").resolve(yaml.ScalarNode, text, (True, False))
    if node.style or (kind == "str" and node.tag != untagged):
        return text
    if kind == "null":
        return None
    if key in _SIGNATURE_KEYS:  # One signature in about thirty reads as a number.
        return text
    if kind == "bool" and text.lower() in _SWITCHES:
        return text if isinstance(default, str) or key == "label" else _SWITCHES[text.lower()]
    if kind == "float" and text[-1].isalpha():  # .inf and .nan
        return float(text.replace(".", ""))
    return primitive(text) if kind == "bool" or re.search("[0-9]", text) else text


class NodeReader:
    """Reads one file. What is wrong with single keys goes to `problems`, to be reported at once."""

    def __init__(self, path: Path, problems: list[str]) -> None:
        self._path, self._problems = path, problems

    def at(self, line: int) -> str:
        return f"{self._path}, line {line}"

    def refuse(self, line: int, why: str) -> None:
        self._problems.append(f"{self.at(line)}: {why}")

    def refuse_repeat(self, key: str, line: int, first_line: int) -> None:
        self.refuse(
            line, f"{shorten(key)} is already set on line {first_line}. Keep one, or merge the two."
        )

    def top_level(self) -> Pairs:
        """The file's own keys and values. Raises UsageError unless it is one YAML mapping."""
        documents = self._documents()
        if len(documents) > 1:
            raise UsageError(
                f"{self.at(line_of(documents[1]))}: a second document starts here. "
                "Remove the `---`."
            )
        if documents and not isinstance(documents[0], yaml.MappingNode):
            raise UsageError(
                f"{self._path} is a list, but must be a mapping. Write `key: value` on each line."
            )
        return self.pairs(documents[0]) if documents else []

    def _documents(self) -> list[yaml.Node]:
        """The file's YAML documents that aren't empty."""
        path = self._path
        try:
            text = read_checked(path)
            documents = list(yaml.compose_all(text, Loader=Loader))
        except OSError as error:
            raise UsageError(
                f"{path} can't be read: {error.strerror}. Check its permissions."
            ) from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UsageError(f"{self.at(line)}: it is not valid YAML: {error.problem}.") from None
        except UsageError as error:
            if "not valid YAML" in str(error) or "plain text" in str(error):
                self._raise_for_slip(enumerate(path.read_text("utf-8-sig").split("\n"), 1), _SLIPS)
            raise
        if not text.strip():
            raise UsageError(
                f"{path} is empty. Write settings in it, or leave it out to run the defaults."
            )
        unquoted = [
            (line_of(event), event.value)
            for event in yaml.parse(text, Loader=Loader)
            if isinstance(event, yaml.ScalarEvent) and not event.style
        ]
        self._raise_for_slip(unquoted, _NO_BREAK_SPACE)
        return [document for document in documents if not is_null(document)]

    def _raise_for_slip(self, lines: Iterable[tuple[int, str]], slips: Mapping[str, str]) -> None:
        for number, line in lines:
            for pattern, explanation in slips.items():
                if re.search(pattern, line):
                    raise UsageError(f"{self.at(number)}: {explanation}") from None

    def pairs(self, mapping: yaml.Node) -> Pairs:
        """A mapping's keys and values, with those that `<<` brings in."""
        written: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in mapping.value:
            line = line_of(key)
            if key.tag == f"{TAG}merge":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if isinstance(source, yaml.MappingNode):
                        merged = {pair[0].value: pair for pair in self.pairs(source)} | merged
                    else:
                        self.refuse(line, "`<<` merges a mapping, and is given something else.")
            elif not isinstance(key, yaml.ScalarNode):
                self.refuse(
                    line, "a key must be a name. Put text that starts with a bracket in quotes."
                )
            elif key.value in written:
                self.refuse_repeat(key.value, line, line_of(written[key.value][0]))
            else:
                written[key.value] = key, value
        return list((merged | written).values())

    def key(self, node: yaml.Node) -> tuple[str, Any]:
        """A key's `+` or `~`, if it has one, and the key itself."""
        if match := re.fullmatch(r"(\+\+?|~)([^\W\d].*)", node.value):
            return match[1][0], match[2]
        key = self.value(node, default="")
        return "", node.value if key is None else key

    def value(self, node: yaml.Node, key: str = "", default: Any = None) -> Any:
        """A node as plain data. The dotted key and its default tell whether `no` is text."""
        is_standard = node.tag.startswith(TAG)
        if not is_standard or node.tag.removeprefix(TAG).startswith(("python", "binary", "set")):
            self.refuse(
                line_of(node),
                f"the tag {shorten(node.tag)} isn't read. Write a plain value, or quote it.",
            )
        if isinstance(node, yaml.ScalarNode):
            try:
                return _scalar(node, key, default)
            except ValueError:
                why = f"{shorten(node.value)} can't be read as a number. Quote it."
                self.refuse(line_of(node), why)
                return None
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        entries = []
        for key_node, item in self.pairs(node):
            form, name = self.key(key_node)
            is_verbatim = form == "~" or getattr(key_node, "style", None)
            entries.append((key_node.value if is_verbatim else name, self.value(item)))
        return dict(sorted(entries, key=lambda entry: str(entry[0])))  # A signature covers order.
