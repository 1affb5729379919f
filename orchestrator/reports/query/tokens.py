"""The words, signs and quoted texts of a `--where` condition."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

from ...errors import UsageError
from ...experiment.history import is_number
from ...text import shorten

_TOKEN = re.compile(
    r"""\s*(?:(?P<sign>[=!<>]=|!~|&&|\|\||[<>=~()\[\],!])|(?P<quoted>'[^']*'|"[^"]*"|`[^`]*`)"""
    r"""|(?P<word>[^\s<>=~()\[\],!'"`&|]+))"""
)
_SYNONYMS = {"=": "==", "&&": "and", "||": "or", "!": "not"}
_KEYWORDS = ("and", "or", "not", "in")
_CONSTANTS = {"null": None, "none": None, "true": True, "false": False}


@dataclass
class Token:
    """One piece of a condition, or a whole list."""

    kind: str
    """"sign", "word", "text" (in quotes), "name" (in backticks), "list" or "end"."""
    text: str
    position: int
    items: list["Token"] = field(default_factory=list)

    @cached_property
    def number(self) -> float | None:
        """The value of a word that is a number."""
        if self.kind == "word":
            for number_type in (int, float):
                with suppress(ValueError):
                    return number_type(self.text)
        return None

    @property
    def is_constant(self) -> bool:
        return self.text.lower() in _CONSTANTS

    @property
    def can_be_a_name(self) -> bool:
        if self.kind == "word":
            return self.number is None and not self.text[0].isdigit()
        return self.kind == "name"

    def equals(self, value: Any) -> bool:
        """Whether the token spells a value. So `1` equals both the text "1" and the number."""
        if self.kind == "list":
            has_length = isinstance(value, list) and len(value) == len(self.items)
            return has_length and all(map(Token.equals, self.items, value))
        if isinstance(value, str):
            if self.kind == "word" and self.is_constant:  # A flag's `True` may have stayed text.
                return value.lower() == self.text.lower()
            return value == self.text
        if is_number(value):
            is_nan = isinstance(self.number, float) and math.isnan(self.number)
            return value != value if is_nan else value == self.number
        return self.kind == "word" and self.is_constant and _CONSTANTS[self.text.lower()] is value


class Tokens:
    """A condition's tokens, to be taken from the left."""

    def __init__(self, text: str) -> None:
        self._text, tokens, position = text, [], 0
        while match := _TOKEN.match(text, position):
            kind, position = match.lastgroup or "", match.end()
            word, start = match[kind], match.start(kind)
            if kind == "quoted":
                kind = "name" if word[0] == "`" else "text"
                word = word[1:-1]
            elif kind == "sign" or word.lower() in _KEYWORDS:
                kind, word = "sign", _SYNONYMS.get(word, word.lower())
            tokens.append(Token(kind, word, start))
        if rest := text[position:].lstrip():
            problem = f"write `and` or `or` for {rest[0]!r}"
            if rest[0] in "'\"`":
                problem = "this quote is never closed"
            self.fail(problem, len(text) - len(rest))
        self._remaining = [Token("end", "", len(text)), *reversed(tokens)]

    @property
    def next(self) -> Token:
        return self._remaining[-1]

    def pop(self) -> Token:
        return self._remaining.pop()

    def take(self, *signs: str) -> str | None:
        """Remove and return the next token if it is one of these signs."""
        return self.pop().text if self.next.kind == "sign" and self.next.text in signs else None

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        """Raise `UsageError` for a problem at a position, by default that of the next token."""
        rest = self._text[self.next.position if position is None else position :]
        where = f"at {shorten(rest, 30)!r}" if rest.strip() else "at its end"
        raise UsageError(
            f"The condition {shorten(self._text)!r} can't be read {where}: {problem}. "
            "Write it like this: optim.lr<1e-3 and state==completed"
        )
