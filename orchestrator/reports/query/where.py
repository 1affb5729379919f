"""The language of `--where`. It is parsed into comparisons of stored values, and never run.

    condition  = condition "or" condition | condition "and" condition | "not" condition
               | "(" condition ")" | test
    test       = name | term (operator term)+ | name ["not"] "in" list | value ["not"] "in" name
    term       = word | quoted text | `quoted name` | list

A test that can't be told, such as whether a missing loss is below 2, gives None. That is neither
true nor false, even negated.
"""

import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from ...errors import UsageError, did_you_mean
from ...experiment.history import is_number
from ...experiment.state import XP_STATES
from ...text import shorten
from .fields import FACT, METRIC, SEVERAL, Field, Fields
from .rows import Row, Unresolved
from .tokens import Token, Tokens

MAX_LENGTH = 10_000
MAX_DEPTH = 30

Test = Callable[[Row], bool | None]
ValueTest = Callable[[Any], bool | None]

_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_NEGATED = {"!=": "==", "!~": "~"}
_OPERATORS = (*_MIRRORED, "~", "!~")
_DATE = re.compile(r"\d{4}(-\d\d(-\d\d([ T]\d\d(:\d\d)?)?)?)?", re.ASCII)


def parse(text: str, fields: Fields) -> tuple[Test, list[Field]]:
    """Return the test that a condition stands for, and the fields that it names."""
    if len(text) > MAX_LENGTH:
        raise UsageError(
            f"The condition has {len(text):,} characters, and may have {MAX_LENGTH:,}. Shorten it."
        )
    tokens = Tokens(text)
    comparisons = _Comparisons(tokens, fields)
    test = _Grammar(tokens, comparisons).disjunction(0)
    if tokens.next.kind != "end":
        tokens.fail("`and` or `or` should come here; text with blanks needs quotes")
    return test, comparisons.used


def _joined(tests: Sequence[Test], decisive: bool) -> Test:
    """Join tests so that one with the `decisive` result settles it: True is `or`, False `and`."""

    def joined(row: Row) -> bool | None:
        answer: bool | None = not decisive
        for test in tests:
            result = test(row)
            if result is decisive:
                return decisive
            if result is None:
                answer = None
        return answer

    return tests[0] if len(tests) == 1 else joined


def _not(test: Test) -> Test:
    def negated(row: Row) -> bool | None:
        result = test(row)
        return None if result is None else not result

    return negated


class _Grammar:
    """A recursive-descent parser. Each method takes the tokens of its rule."""

    def __init__(self, tokens: Tokens, comparisons: "_Comparisons") -> None:
        self.tokens, self.comparisons = tokens, comparisons

    def _check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.tokens.fail(f"it nests more than {MAX_DEPTH} levels deep")

    def disjunction(self, depth: int) -> Test:
        tests = [self.conjunction(depth)]
        while self.tokens.take("or"):
            tests.append(self.conjunction(depth))
        return _joined(tests, decisive=True)

    def conjunction(self, depth: int) -> Test:
        tests = [self.factor(depth)]
        while self.tokens.take("and"):
            tests.append(self.factor(depth))
        return _joined(tests, decisive=False)

    def factor(self, depth: int) -> Test:
        self._check_depth(depth)
        if self.tokens.take("not"):
            return _not(self.factor(depth + 1))
        if not self.tokens.take("("):
            return self.test(depth)
        test = self.disjunction(depth + 1)
        if not self.tokens.take(")"):
            self.tokens.fail("a ) is missing")
        return test

    def test(self, depth: int) -> Test:
        tokens, left = self.tokens, self.term(depth)
        if word := tokens.take("in", "not"):
            if word == "not" and not tokens.take("in"):
                tokens.fail("`in` should follow `not`")
            test = self.comparisons.membership(left, self.term(depth, openings=("[", "(")))
            return _not(test) if word == "not" else test
        chain = []
        while sign := tokens.take(*_OPERATORS):
            right = self.term(depth)
            chain.append(self.comparisons.compare(left, sign, right))
            left = right
        if chain:
            return _joined(chain, decisive=False)
        if tokens.next.kind != "end" and tokens.next.text not in ("and", "or", ")"):
            tokens.fail("an operator such as == or < should come here")
        return self.comparisons.truth(left)

    def term(self, depth: int, openings: Sequence[str] = ("[",)) -> Token:
        self._check_depth(depth)
        tokens, position = self.tokens, self.tokens.next.position
        if opening := tokens.take(*openings):
            closing = "]" if opening == "[" else ")"
            items = []
            while not tokens.take(closing):
                items.append(self.term(depth + 1))
                if not tokens.take(",") and tokens.next.text != closing:
                    tokens.fail(f"a comma or a {closing} should come here")
            return Token("list", "", position, items)
        if tokens.next.kind in ("sign", "end"):
            tokens.fail("a name or a value should come here")
        return tokens.pop()


class _Comparisons:
    """Builds the test for each comparison, by the kinds of its two sides."""

    def __init__(self, tokens: Tokens, fields: Fields) -> None:
        self.tokens, self.fields = tokens, fields
        self.used: list[Field] = []

    def _field(self, token: Token) -> Field:
        if not token.can_be_a_name:
            self.tokens.fail("the name of a setting or a metric should come here", token.position)
        self.used.append(self.fields[token.text])
        return self.used[-1]

    def _on_value(
        self, field: Field, holds: ValueTest, for_numbers: Callable[[], Test] | None = None
    ) -> Test:
        """Return a test of a field's value. If that is a number, `for_numbers` gives the test."""

        def test(row: Row) -> bool | None:
            value = field.of(row)
            if isinstance(value, Unresolved):
                self.fields.note(
                    f"XPs with {field.name}={shorten(value)} can't be compared by it: "
                    "only their job resolves that."
                )
                return None
            return for_numbers()(row) if for_numbers and is_number(value) else holds(value)

        return test

    def truth(self, name: Token) -> Test:
        return self._on_value(self._field(name), bool)

    def membership(self, left: Token, right: Token) -> Test:
        if right.kind == "list":
            return _joined([self.compare(left, "==", item) for item in right.items], decisive=True)

        def contains(value: Any) -> bool:
            if isinstance(value, str):
                return left.text in value
            return isinstance(value, list) and any(map(left.equals, value))

        return self._on_value(self._field(right), contains)

    def compare(self, left: Token, sign: str, right: Token) -> Test:
        if not left.can_be_a_name and right.can_be_a_name and sign in _MIRRORED:
            left, sign, right = right, _MIRRORED[sign], left
        if sign in _NEGATED:
            return _not(self.compare(left, _NEGATED[sign], right))
        field = self._field(left)
        fact = field.key if field.kind == FACT else None
        if right.kind == "name" or (sign in _ORDERS and right.can_be_a_name):
            return self._between_fields(field, sign, self._field(right))
        if fact == "created" and sign != "~" and not right.is_constant:
            return self._on_value(field, self._date_test(sign, right))
        if sign in _ORDERS:
            holds = self._order_test(field, sign, right)
        else:
            holds = _pattern_test(right.text) if sign == "~" else _equality_test(fact, right)
        if fact in SEVERAL and right.kind != "list":
            return self._on_value(field, lambda items: any(map(holds, items or [None])))
        if sign == "==" and right.can_be_a_name and not right.is_constant:
            return self._on_value(field, holds, cache(lambda: self._equals_field(field, right)))
        return self._on_value(field, holds)

    def _equals_field(self, field: Field, word: Token) -> Test:
        """A number never equals a word, so in `epoch==optim.epochs` the word must be a name."""
        with suppress(UsageError):
            return self._between_fields(field, "==", self.fields[word.text])
        return lambda row: False

    def _between_fields(self, field: Field, sign: str, other: Field) -> Test:
        if sign == "~":
            self.tokens.fail("~ takes a pattern, not a name")

        def test(row: Row) -> bool | None:
            left, right = field.of(row), other.of(row)
            is_unresolved = isinstance(left, Unresolved) or isinstance(right, Unresolved)
            if is_unresolved or (field.kind == METRIC and left is None):
                return None
            if sign == "==":
                return left == right
            return _ORDERS[sign](left, right) if _has_order(left) and _has_order(right) else None

        return test

    def _date_test(self, sign: str, date: Token) -> ValueTest:
        """A date stands for the whole of its day, and a month for all its days."""
        if not _DATE.fullmatch(date.text):
            self.tokens.fail(
                "a date such as 2026-03-01 or '2026-03-01 14:05' should come here", date.position
            )
        compare, bound = _ORDERS.get(sign, operator.eq), date.text.replace("T", " ")
        return lambda created: compare(created[: len(bound)], bound) if created else None

    def _order_test(self, field: Field, sign: str, bound: Token) -> ValueTest:
        if bound.kind == "list":
            self.tokens.fail(f"{sign} takes a number, not a list", bound.position)

        def holds(value: Any) -> bool | None:
            if bound.number is not None:
                return _ORDERS[sign](value, bound.number) if _has_order(value) else None
            if is_number(value):
                problem = f"{field.name} is a number, and {bound.text!r} is not"
                self.tokens.fail(problem, bound.position)
            return _ORDERS[sign](value, bound.text) if isinstance(value, str) else None

        return holds


def _has_order(value: Any) -> bool:
    """Whether a value is a number other than NaN."""
    return is_number(value) and value == value


def _pattern_test(pattern: str) -> ValueTest:
    """Match a pattern with `*` or `?` against all of a value, and any other against a part."""
    glob = pattern.lower().replace("[", "[[]")
    if "*" not in glob and "?" not in glob:
        glob = f"*{glob}*"
    return lambda value: value is not None and fnmatchcase(str(value).lower(), glob)


def _equality_test(fact: str | None, wanted: Token) -> ValueTest:
    if fact == "sig" and wanted.text:
        return lambda sig: sig.startswith(wanted.text.lower())
    states = list(map(str, XP_STATES))
    if fact == "state" and wanted.text not in states:
        hint = did_you_mean(wanted.text.lower(), states)
        raise UsageError(
            f"{shorten(wanted.text)!r} is not a state.{hint} The states are: {', '.join(states)}."
        )
    return wanted.equals
