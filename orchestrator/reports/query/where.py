"""The language of `--where`. It is parsed into comparisons of stored values, and nothing in it is ever run.

    condition  = condition "or" condition | condition "and" condition | "not" condition | "(" condition ")" | test
    test       = name | term (operator term)+ | name ["not"] "in" list | value ["not"] "in" name
    term       = word | quoted text | `quoted name` | list

A test that can't be told, such as whether a missing loss is below 2, is neither true nor false, even negated.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, NoReturn

from ...errors import UsageError, did_you_mean
from ...experiment.history import is_number
from ...experiment.state import XP_STATES
from ...text import shorten
from .fields import FACT, METRIC, SEVERAL, Field, Fields
from .rows import Row, Unresolved

MAX_LENGTH = 10_000
MAX_DEPTH = 30

Test = Callable[[Row], bool | None]

_TOKEN = re.compile(
    r"""\s*(?:(?P<sign>[=!<>]=|!~|&&|\|\||[<>=~()\[\],!])|(?P<quoted>'[^']*'|"[^"]*"|`[^`]*`)"""
    r"""|(?P<word>[^\s<>=~()\[\],!'"`&|]+))"""
)
_SYNONYMS = {"=": "==", "&&": "and", "||": "or", "!": "not"}
_KEYWORDS = ("and", "or", "not", "in")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_OPERATORS = (*_MIRRORED, "~", "!~")
_CONSTANTS = {"null": None, "none": None, "true": True, "false": False}
_DATE = re.compile(r"\d{4}(-\d\d(-\d\d([ T]\d\d(:\d\d)?)?)?)?", re.ASCII)


@dataclass
class _Token:
    kind: str
    """"sign", "word", "text", "name", "list" or "end"."""
    text: str
    place: int
    items: list["_Token"] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.number: float | None = None
        if self.kind == "word":
            for kind in (int, float):
                try:
                    self.number = kind(self.text)
                    break
                except ValueError:
                    continue

    @property
    def can_be_a_name(self) -> bool:
        return self.kind == "name" or (
            self.kind == "word" and self.number is None and not self.text[0].isdigit()
        )

    def equals(self, value: Any) -> bool:
        """A word is read as whatever the value is, so `label==1` finds the text "1" and `seed==1` the number."""
        if self.kind == "list":
            pairs = (
                isinstance(value, list)
                and len(value) == len(self.items)
                and zip(self.items, value, strict=True)
            )
            return pairs is not False and all(item.equals(part) for item, part in pairs)
        if isinstance(value, str):
            return value == self.text
        if is_number(value):
            return value == self.number or (
                self.number is not None and value != value and math.isnan(self.number)
            )
        return self.kind == "word" and _CONSTANTS.get(self.text.lower(), self) is value


def _all(tests: Sequence[Test], decisive: bool = False) -> Test:
    """With `decisive` true, this is `or`."""

    def test(row: Row) -> bool | None:
        answer: bool | None = not decisive
        for one in tests:
            if (result := one(row)) is decisive:
                return decisive
            answer = None if result is None else answer
        return answer

    return tests[0] if len(tests) == 1 else test


def _not(test: Test) -> Test:
    return lambda row: None if (result := test(row)) is None else not result


class _Parser:
    def __init__(self, text: str, fields: Fields) -> None:
        self.text, self.fields, self.used = text, fields, list[Field]()
        self.tokens, place = list[_Token](), 0
        while match := _TOKEN.match(text, place):
            kind, place = match.lastgroup or "", match.end()
            word, start = match[kind], match.start(kind)
            if kind == "quoted":
                kind, word = "name" if word[0] == "`" else "text", word[1:-1]
            elif kind == "sign" or word.lower() in _KEYWORDS:
                kind, word = "sign", _SYNONYMS.get(word, word.lower())
            self.tokens.append(_Token(kind, word, start))
        if rest := text[place:].lstrip():
            problem = (
                "this quote is never closed"
                if rest[0] in "'\"`"
                else f"write `and` or `or` for {rest[0]!r}"
            )
            self.fail(problem, len(text) - len(rest))
        self.tokens = [_Token("end", "", len(text)), *reversed(self.tokens)]

    def fail(self, problem: str, place: int | None = None) -> NoReturn:
        place = self.tokens[-1].place if place is None else place
        where = (
            f"at {shorten(self.text[place:], 30)!r}" if self.text[place:].strip() else "at its end"
        )
        raise UsageError(
            f"The condition {shorten(self.text)!r} can't be read {where}: {problem}. "
            "Write it like this: optim.lr<1e-3 and state==completed"
        )

    def take(self, *signs: str) -> str | None:
        return (
            self.tokens.pop().text
            if self.tokens[-1].kind == "sign" and self.tokens[-1].text in signs
            else None
        )

    def condition(self, depth: int = 0, joint: str = "or") -> Test:
        tests: list[Test] = []
        while not tests or self.take(joint):
            tests.append(self.condition(depth, "and") if joint == "or" else self.factor(depth))
        return _all(tests, decisive=joint == "or")

    def factor(self, depth: int) -> Test:
        if depth > MAX_DEPTH:
            self.fail(f"it nests more than {MAX_DEPTH} levels deep")
        if self.take("not"):
            return _not(self.factor(depth + 1))
        if self.take("("):
            test = self.condition(depth + 1)
            return test if self.take(")") else self.fail("a ) is missing")
        left, tests = self.term(depth), []
        if word := self.take("in", "not"):
            if word == "not" and not self.take("in"):
                self.fail("`in` should follow `not`")
            test = self.membership(left, self.term(depth, "("))
            return _not(test) if word == "not" else test
        while sign := self.take(*_OPERATORS):
            tests.append(self.comparison(left, sign, right := self.term(depth)))
            left = right
        if tests:
            return _all(tests)
        if self.tokens[-1].kind != "end" and self.tokens[-1].text not in ("and", "or", ")"):
            self.fail("an operator such as == or < should come here")
        return self.on_value(self.field(left), bool)

    def term(self, depth: int, *openings: str) -> _Token:
        place = self.tokens[-1].place
        if depth > MAX_DEPTH:
            self.fail(f"it nests more than {MAX_DEPTH} levels deep")
        if opening := self.take("[", *openings):
            closing, items = "]" if opening == "[" else ")", []
            while not self.take(closing):
                items.append(self.term(depth + 1))
                if not self.take(",") and self.tokens[-1].text != closing:
                    self.fail(f"a comma or a {closing} should come here")
            return _Token("list", "", place, items)
        if self.tokens[-1].kind in ("sign", "end"):
            self.fail("a name or a value should come here")
        return self.tokens.pop()

    def field(self, token: _Token) -> Field:
        if not token.can_be_a_name:
            self.fail("the name of a setting or a metric should come here", token.place)
        self.used.append(found := self.fields[token.text])
        return found

    def on_value(
        self,
        found: Field,
        holds: Callable[[Any], bool | None],
        of_numbers: Callable[[], Test] | None = None,
    ) -> Test:
        def test(row: Row) -> bool | None:
            if isinstance(value := found.of(row), Unresolved):
                note = f"XPs with {found.name}={shorten(value)} can't be compared by it: only their job resolves that."
                self.fields.notes[note] = None
                return None
            return of_numbers()(row) if of_numbers and is_number(value) else holds(value)

        return test

    def membership(self, left: _Token, right: _Token) -> Test:
        if right.kind == "list":
            return _all(
                [lambda row: False, *(self.comparison(left, "==", item) for item in right.items)],
                True,
            )
        return self.on_value(
            self.field(right),
            lambda value: (
                left.text in value
                if isinstance(value, str)
                else any(map(left.equals, _items(value)))
            ),
        )

    def comparison(self, left: _Token, sign: str, right: _Token) -> Test:
        if not left.can_be_a_name and right.can_be_a_name and sign in _MIRRORED:
            left, sign, right = right, _MIRRORED[sign], left
        found = self.field(left)
        if sign[0] == "!":
            self.used.pop()
            return _not(self.comparison(left, "==" if sign == "!=" else "~", right))
        if right.kind == "name" or (sign in _ORDERS and right.can_be_a_name):
            return self.between_fields(found, sign, self.field(right))
        if (
            found.kind == FACT
            and found.key == "created"
            and sign != "~"
            and right.text.lower() not in _CONSTANTS
        ):
            return self.on_value(found, self.dating(sign, right))
        holds = (
            self.ordering(found, sign, right)
            if sign in _ORDERS
            else self.likeness(found, sign, right)
        )
        if found.kind == FACT and found.key in SEVERAL and right.kind != "list":
            return self.on_value(found, lambda items: any(map(holds, items or [None])))
        if sign == "==" and right.can_be_a_name and right.text.lower() not in _CONSTANTS:
            return self.on_value(found, holds, cache(lambda: self.as_a_name(found, right)))
        return self.on_value(found, holds)

    def as_a_name(self, found: Field, word: _Token) -> Test:
        """A number never equals a word, so in `epoch==optim.epochs` the word can only be a name."""
        with suppress(UsageError):
            return self.between_fields(found, "==", self.fields[word.text])
        return lambda row: False

    def dating(self, sign: str, date: _Token) -> Callable[[Any], bool | None]:
        """A date stands for the whole of its day, and a month for all its days."""
        if not _DATE.fullmatch(date.text):
            self.fail(
                "a date such as 2026-03-01 or '2026-03-01 14:05' should come here", date.place
            )
        compare, bound = _ORDERS.get(sign, operator.eq), date.text.replace("T", " ")
        return lambda created: compare(created[: len(bound)], bound) if created else None

    def between_fields(self, found: Field, sign: str, other: Field) -> Test:
        compare = _ORDERS.get(sign, operator.eq)

        def test(row: Row) -> bool | None:
            values = found.of(row), other.of(row)
            if any(isinstance(value, Unresolved) for value in values) or (
                found.kind == METRIC and values[0] is None
            ):
                return None
            return (
                compare(*values)
                if sign == "==" or all(is_number(one) and one == one for one in values)
                else None
            )

        return test if sign != "~" else self.fail("~ takes a pattern, not a name")

    def ordering(self, found: Field, sign: str, bound: _Token) -> Callable[[Any], bool | None]:
        if bound.kind == "list":
            self.fail(f"{sign} takes a number, not a list", bound.place)

        def holds(value: Any) -> bool | None:
            if is_number(value):
                if bound.number is None:
                    self.fail(f"{found.name} is a number, and {bound.text!r} is not", bound.place)
                return _ORDERS[sign](value, bound.number) if value == value else None
            is_text = isinstance(value, str) and bound.number is None
            return _ORDERS[sign](value, bound.text) if is_text else None

        return holds

    def likeness(self, found: Field, sign: str, wanted: _Token) -> Callable[[Any], bool | None]:
        if sign == "~":
            part = wanted.text.lower()
            pattern = part.replace("[", "[[]") if "*" in part or "?" in part else None
            return lambda value: (
                value is not None
                and (
                    fnmatchcase(str(value).lower(), pattern)
                    if pattern
                    else part in str(value).lower()
                )
            )
        if found.kind == FACT and found.key == "sig" and wanted.text:
            return lambda sig: sig.startswith(wanted.text.lower())
        if (
            found.kind == FACT
            and found.key == "state"
            and wanted.text not in (states := list(map(str, XP_STATES)))
        ):
            raise UsageError(
                f"{shorten(wanted.text)!r} is not a state.{did_you_mean(wanted.text.lower(), states)} "
                f"The states are: {', '.join(states)}."
            )
        return wanted.equals


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def parse(text: str, fields: Fields) -> tuple[Test, list[Field]]:
    """The condition, and the fields that it names."""
    if len(text) > MAX_LENGTH:
        raise UsageError(
            f"The condition has {len(text):,} characters, and may have {MAX_LENGTH:,}. Shorten it."
        )
    parser = _Parser(text, fields)
    test = parser.condition()
    if parser.tokens[-1].kind != "end":
        parser.fail("`and` or `or` should come here; text with blanks needs quotes")
    return test, parser.used
