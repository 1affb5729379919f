"""The usual part of OmegaConf's grammar for `${...}`, compiled to functions.

OmegaConf itself parses an interpolation anew on every access.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, Protocol

from ...experiment.expansion import Place


class Unsure(Exception):
    """The fast path can't prove what Hydra or OmegaConf would do, so they have to be asked."""


class Scope(Protocol):
    """What an interpolation is evaluated in. `Resolution` implements and documents it."""

    def follow(self, parent: Place, dots: int, keys: tuple[str, ...]) -> Any: ...
    def call(
        self, parent: Place, name: str, args: list[Any], constant: tuple[str, ...] | None
    ) -> Any: ...
    def text(self, value: Any) -> str: ...
    def argument(self, value: Any) -> Any: ...


Expression = Callable[[Scope, Place], Any]
"""Gives an interpolation's value, from its scope and the place of its mapping or list."""

_DIGITS = r"[0-9](?:_?[0-9])*"
_UNSIGNED = r"(?:0|[1-9](?:_?[0-9])*)"
_POINT = rf"(?:{_UNSIGNED}?\.{_DIGITS}|{_UNSIGNED}\.)"
_INT = re.compile(rf"[+-]?{_UNSIGNED}")
_FLOAT = re.compile(
    rf"[+-]?(?:(?:{_POINT}|{_UNSIGNED})e[+-]?{_DIGITS}|{_POINT}|inf|nan)", re.IGNORECASE
)
_WORDS = {"null": None, "true": True, "false": False}

_OPENING = re.compile(r"(\\*)\$\{")
_RESOLVER = re.compile(r" *([A-Za-z_][\w-]*(?:\.[A-Za-z_][\w-]*)*): *", re.ASCII)
_DOTS = re.compile(r" *(\.*)")
_KEY = re.compile(r"[\w-]+", re.ASCII)
_BARE = re.compile(r"(?:[\w/+.%*@?|:-]|(?<!:) +(?![ ,:\]}]))+", re.ASCII)
_QUOTED = {quote: re.compile(rf"(?:[^{quote}\\$]|\$(?!\{{))+") for quote in "'\""}
_COMMA = re.compile(r" *, *")
_CLOSING = {"}": re.compile(r" *\}"), "]": re.compile(r" *\]")}
_SPACES = re.compile(r" *")


def primitive(text: str) -> Any:
    """The value of unquoted ASCII text, in an override and in a resolver's argument alike."""
    if _INT.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else _WORDS.get(text.lower(), text)


def _constant(value: Any) -> Expression:
    return lambda scope, parent: value


def _joined(parts: list[str | Expression]) -> Expression:
    def join(scope: Scope, parent: Place) -> str:
        texts = [
            part if isinstance(part, str) else scope.text(part(scope, parent)) for part in parts
        ]
        return "".join(texts)

    return join


def _key(value: Any) -> str:
    if type(value) is not str or not _KEY.fullmatch(value):
        raise Unsure
    return value


class _InterpolationParser:
    """A recursive descent through one text, which raises `Unsure` at any rare syntax."""

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def need(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if match := self.take(pattern):
            return match
        raise Unsure

    def skip(self, text: str) -> bool:
        if not self.text.startswith(text, self.at):
            return False
        self.at += len(text)
        return True

    def whole(self) -> Expression:
        """Text with interpolations in it. Half of the backslashes before a `${` are escapes."""
        parts: list[str | Expression] = []
        while match := _OPENING.search(self.text, self.at):
            parts.append(self.text[self.at : match.start()] + "\\" * (len(match[1]) // 2))
            self.at = match.end()
            parts.append("${" if len(match[1]) % 2 else self.interpolation())
        parts = [part for part in (*parts, self.text[self.at :]) if part != ""]
        return parts[0] if len(parts) == 1 and not isinstance(parts[0], str) else _joined(parts)

    def interpolation(self) -> Expression:
        """What follows a `${`."""
        resolver = self.take(_RESOLVER)
        return self.call(resolver[1]) if resolver else self.reference()

    def call(self, name: str) -> Expression:
        args, texts = self.sequence("}")
        constant = None if any("${" in text for text in texts) else tuple(texts)
        return lambda scope, parent: scope.call(
            parent, name, [arg(scope, parent) for arg in args], constant
        )

    def reference(self) -> Expression:
        """A path to another key, such as `.a.b[0]`, whose parts may be interpolations."""
        dots = len(self.need(_DOTS)[1])
        keys = [self.key()]
        while not self.take(_CLOSING["}"]):
            bracket = self.skip("[")
            if not bracket and not self.skip("."):
                raise Unsure
            keys.append(self.key())
            if bracket and not self.skip("]"):
                raise Unsure
        fixed = tuple(key for key in keys if isinstance(key, str))
        if len(fixed) == len(keys):
            return lambda scope, parent: scope.follow(parent, dots, fixed)
        return lambda scope, parent: scope.follow(
            parent,
            dots,
            tuple(key if isinstance(key, str) else _key(key(scope, parent)) for key in keys),
        )

    def key(self) -> str | Expression:
        return self.interpolation() if self.skip("${") else self.need(_KEY)[0]

    def sequence(self, closing: str) -> tuple[list[Expression], list[str]]:
        """The elements up to a closing bracket, and the text of each."""
        items: list[Expression] = []
        texts: list[str] = []
        self.take(_SPACES)
        while not self.take(_CLOSING[closing]):
            if items:
                self.need(_COMMA)
            start = self.at
            items.append(self.element())
            texts.append(self.text[start : self.at])
        return items, texts

    def pieces(self, pattern: re.Pattern[str]) -> list[str | Expression]:
        """A run of interpolations and of text that matches the pattern."""
        parts: list[str | Expression] = []
        while True:
            if self.skip("${"):
                parts.append(self.interpolation())
            elif match := self.take(pattern):
                parts.append(match[0])
            else:
                return parts

    def element(self) -> Expression:
        """A resolver's argument: a list, quoted text, or a bare value."""
        if self.skip("["):
            items, _ = self.sequence("]")
            return lambda scope, parent: [scope.argument(item(scope, parent)) for item in items]
        for quote, pattern in _QUOTED.items():
            if self.skip(quote):
                parts = self.pieces(pattern)
                if not self.skip(quote):
                    raise Unsure
                return _joined(parts)
        parts = self.pieces(_BARE)
        if not parts or self.text.startswith(": ", self.at - 1):
            raise Unsure
        if len(parts) > 1:
            return _joined(parts)
        return _constant(primitive(parts[0])) if isinstance(parts[0], str) else parts[0]


@functools.lru_cache(maxsize=4096)
def compiled(text: str) -> Expression:
    """The function for a value with `${`. OmegaConf gives the same meaning to all it accepts."""
    return _InterpolationParser(text).whole()


def decoded(text: str) -> Expression:
    """The function for what `oc.decode` is given."""
    parser = _InterpolationParser(text)
    expression = parser.element()
    if parser.at != len(text) or text != text.strip():
        raise Unsure
    return expression
