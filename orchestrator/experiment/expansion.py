"""How large a config gets once its `${...}` are resolved, worked out without resolving them.

Ten lines that each repeat the one before ten times would take all the time and memory there is. No
resolver is called here, so what one of the user's makes of its arguments is not counted.
"""

import functools
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import UsageError
from ..text import shorten

MAX_EXPANDED_VALUES = 100_000
MAX_EXPANDED_CHARACTERS = 10_000_000

Place = tuple[Any, ...]
"""The keys and indices that lead from a config's root to a value."""
_Entries = list[tuple[Place, Any]]
"""Places, each with what is written there."""

_BRACES = re.compile(r"(\$\{|\{|\})")
_INNER = "\0"
"""Stands for an interpolation inside another."""
_CALL = re.compile(r"""\s*([\w.\0-]+)\s*:\s*['"]?([^,'"]*)""")
_RESOLVERS_OF_A_KEY = ("oc.select", "oc.dict.values", "oc.dict.keys", "oc.deprecated")


class _Interpolation(NamedTuple):
    """One `${...}`, with those inside it."""

    resolver: str | None
    key: str
    """As written, or a resolver's first argument."""
    inner: tuple["_Interpolation", ...]


class _Size(NamedTuple):
    """How much a value expands to."""

    values: int = 0
    """Each interpolation counts as one, as does each mapping, list and entry."""
    characters: int = 0


def is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[_Interpolation, ...]:
    """The outermost interpolations. Escaped ones count too, since `oc.decode` resolves them."""
    # For each open brace: how it was opened, its text so far, and the interpolations in it.
    opened: list[tuple[str, list[str], list[_Interpolation]]] = [("", [], [])]
    closing = "}" * text.count("{")  # A brace in quotes may never be closed.
    for token in [*_BRACES.split(text), *closing]:
        if token == "${" or (token == "{" and len(opened) > 1):
            opened.append((token, [], []))
        elif token == "}" and len(opened) > 1:
            opening, parts, inner = opened.pop()
            if opening == "${":
                body = "".join(parts)
                call = _CALL.match(body)
                resolver, key = call.groups() if call else (None, body)
                inner = [_Interpolation(resolver, key.strip(), tuple(inner))]
            opened[-1][1].append(_INNER * len(inner))
            opened[-1][2].extend(inner)
        else:
            opened[-1][1].append(token)
    return tuple(opened[0][2])


def _children(place: Place, data: Any, key: str = _INNER) -> _Entries:
    """The entry under a key, or every entry if only a resolver can tell the key."""
    if not isinstance(data, dict | list):
        return []
    if _INNER in key:
        pairs = data.items() if isinstance(data, dict) else enumerate(data)
        return [((*place, name), value) for name, value in pairs]
    number = int(key) if re.fullmatch("-?[0-9]{1,9}", key) else None
    if isinstance(data, dict):
        # OmegaConf 2.4 follows a number to a key that is one.
        return [((*place, name), data[name]) for name in {key, number} - {None} if name in data]
    if number is not None and -len(data) <= number < len(data):
        return [((*place, number % len(data)), data[number])]
    return []


def _total(sizes: Sequence[_Size]) -> _Size:
    return _Size(sum(size.values for size in sizes), sum(size.characters for size in sizes))


def _refusal(place: Place, cause: str) -> UsageError:
    key = shorten(".".join(map(str, place)))
    return UsageError(
        f"At the key {key!r}, the config's interpolations {cause}. "
        "Have its values repeat others less."
    )


class ExpandedSize:
    """What all the interpolations of a config expand to. Raises UsageError past the limits.

    A reference that leads nowhere, or round in a circle, counts as nothing: OmegaConf reports it.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        self._sizes: dict[Place, _Size] = {}
        self._ends: dict[Place, _Entries] = {}
        self._selectors: set[str] = set()
        """The top-level keys whose values are part of a key, as `name` is in `${dirs.${name}}`."""
        self._size = _Size()
        self._add_all((), config)
        del self._sizes, self._ends

    def is_rerouted_by(self, override: str) -> bool:
        """Whether an override may change what refers to what, and not only the values."""
        return "${" in override or any(key in override for key in self._selectors)

    def has_room_for(self, overrides: Sequence[str]) -> bool:
        """Whether the config surely stays within the limits with these overrides."""
        text = ",".join(overrides)
        if self.is_rerouted_by(text):
            return False
        # At worst, each value that is referred to becomes all that the overrides hold.
        values = self._size.values * (1 + sum(map(text.count, ",.[{")))
        characters = self._size.characters + self._size.values * len(text)
        return values <= MAX_EXPANDED_VALUES and characters <= MAX_EXPANDED_CHARACTERS

    def _add_all(self, place: Place, data: Any) -> None:
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            if isinstance(value, dict | list):
                self._add_all((*place, key), value)
            elif is_interpolation(value):
                self._add((*place, key), value)

    def _add(self, place: Place, text: str) -> None:
        try:
            self._size = _total([self._size, self._measure(place, text)])
        except RecursionError:
            raise _refusal(place, "lead through more keys than can be followed") from None
        if self._size.values > MAX_EXPANDED_VALUES:
            raise _refusal(place, f"expand to more than {MAX_EXPANDED_VALUES:,} values")
        if self._size.characters > MAX_EXPANDED_CHARACTERS:
            raise _refusal(place, f"expand to more than {MAX_EXPANDED_CHARACTERS:,} characters")

    def _measure(self, place: Place, written: Any) -> _Size:
        """The size of what is written at a place, once it is resolved."""
        if not isinstance(written, dict | list) and not is_interpolation(written):
            return _Size(1, len(str(written)))
        if place not in self._sizes:
            self._sizes[place] = _Size()
            if isinstance(written, str):
                parts = [self._expanded(place, interpolation) for interpolation in _parse(written)]
                self._sizes[place] = _total([_Size(characters=len(written)), *parts])
            else:
                parts = [self._measure(*child) for child in _children(place, written)]
                self._sizes[place] = _total([_Size(values=1), *parts])
        return self._sizes[place]

    def _expanded(self, place: Place, interpolation: _Interpolation) -> _Size:
        variable = ""
        if interpolation.resolver == "oc.env":
            variable = os.environ.get(interpolation.key.replace(_INNER, ""), "")
        targets = [self._measure(*target) for target in self._targets(place, interpolation)]
        nested = [self._expanded(place, inner) for inner in interpolation.inner]
        return _total([_Size(1, len(variable)), max(targets, default=_Size()), *nested])

    def _targets(self, place: Place, interpolation: _Interpolation) -> _Entries:
        """What an interpolation at this place may refer to."""
        if interpolation.resolver not in (None, *_RESOLVERS_OF_A_KEY):
            return []
        key, *texts = interpolation.key.split(_INNER)
        for inner, text in zip(interpolation.inner, texts, strict=False):
            key += self._key_part(place, inner) + text
        dots = len(key) - len(key.lstrip("."))
        start, data = place[:-dots] if dots else (), self._config
        for name in start:
            data = data[name]
        entries: _Entries = [(start, data)]
        for name in re.findall(r"[^.\[\]\s]+", key):
            parents = self._followed(entries)
            entries = [child for parent in parents for child in _children(*parent, name)]
        return entries

    def _followed(self, entries: _Entries) -> _Entries:
        """The entries, with each interpolation replaced by what it leads to in the end."""
        ends: dict[Place, Any] = {}
        for place, written in entries:
            if not is_interpolation(written):
                ends[place] = written
                continue
            if place not in self._ends:
                self._ends[place] = []
                targets = []
                for outer in _parse(written):
                    arguments = outer.inner if outer.resolver else ()  # It may hand one on.
                    for interpolation in (outer, *arguments):
                        targets += self._targets(place, interpolation)
                self._ends[place] = self._followed(targets)
            ends.update(self._ends[place])
        return list(ends.items())

    def _key_part(self, place: Place, interpolation: _Interpolation) -> str:
        """The value of an interpolation inside a key if that is written out, or else _INNER."""
        targets = self._targets(place, interpolation)
        self._selectors.update(str(target[0]) for target, _ in targets if target)
        if interpolation.resolver or len(targets) != 1:
            return _INNER
        [(_, value)] = targets
        is_written_out = isinstance(value, str | int) and not is_interpolation(value)
        return str(value) if is_written_out else _INNER
