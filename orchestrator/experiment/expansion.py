"""How large a config gets once its `${...}` are resolved, worked out without resolving them.

Ten lines that each repeat the one before ten times would take all the time and memory there is. No resolver is
called here, so what one of the user's makes of its arguments is not counted.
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
Found = list[tuple[Place, Any]]
"""Places, each with what is written there."""

_BRACES = re.compile(r"(\$\{|\{|\})")
_INNER = "\0"
"""Stands for an interpolation inside another."""
_CALL = re.compile(r"""\s*([\w.\0-]+)\s*:\s*['"]?([^,'"]*)""")
_TAKE_A_KEY = ("oc.select", "oc.dict.values", "oc.dict.keys", "oc.deprecated")


class _Interpolation(NamedTuple):
    resolver: str | None
    key: str
    """As written, or a resolver's first argument."""
    inner: tuple["_Interpolation", ...]


class _Size(NamedTuple):
    values: int
    """Each interpolation counts as one, as does each mapping, list and entry."""
    characters: int


def _is_interpolation(value: Any) -> bool:
    return isinstance(value, str) and "${" in value


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> tuple[_Interpolation, ...]:
    """The outermost interpolations. Escaped ones count too, since `oc.decode` resolves them."""
    opened: list[tuple[str, list[str], list[_Interpolation]]] = [("", [], [])]
    for token in [
        *_BRACES.split(text),
        *"}" * text.count("{"),
    ]:  # A brace in quotes may never be closed.
        if token == "${" or (token == "{" and len(opened) > 1):
            opened.append((token, [], []))
        elif token == "}" and len(opened) > 1:
            opening, parts, inner = opened.pop()
            if opening == "${":
                call = _CALL.match(body := "".join(parts))
                resolver, key = call.groups() if call else (None, body)
                inner = [_Interpolation(resolver, key.strip(), tuple(inner))]
            opened[-1][1].append(_INNER * len(inner))
            opened[-1][2].extend(inner)
        else:
            opened[-1][1].append(token)
    return tuple(opened[0][2])


def _children(place: Place, data: Any, key: str = _INNER) -> Found:
    """The entry under a key, or every entry if only a resolver can tell the key."""
    if _INNER in key:
        pairs = (
            data.items()
            if isinstance(data, dict)
            else enumerate(data)
            if isinstance(data, list)
            else ()
        )
        return [((*place, name), value) for name, value in pairs]
    if isinstance(data, dict) and key in data:
        return [((*place, key), data[key])]
    if (
        isinstance(data, list)
        and re.fullmatch("-?[0-9]{1,9}", key)
        and -len(data) <= int(key) < len(data)
    ):
        return [((*place, int(key) % len(data)), data[int(key)])]
    return []


def _total(sizes: Sequence[_Size]) -> _Size:
    return _Size(sum(size.values for size in sizes), sum(size.characters for size in sizes))


def _is_too_large(size: _Size) -> bool:
    return size.values > MAX_EXPANDED_VALUES or size.characters > MAX_EXPANDED_CHARACTERS


def _refusal(place: Place, cause: str) -> UsageError:
    key = shorten(".".join(map(str, place)))
    return UsageError(
        f"At the key {key!r}, the config's interpolations {cause}. Have its values repeat others less."
    )


class Expansion:
    """What all the interpolations of a config expand to. Raises UsageError if that is past the limits.

    A reference that leads nowhere, or round in a circle, counts as nothing: OmegaConf reports those.
    """

    def __init__(self, config: Any) -> None:
        self._config = config
        self._sizes: dict[Place, _Size] = {}
        self._ends: dict[Place, Found] = {}
        self._selectors: set[str] = set()
        """The top-level keys whose values are part of another key, as `name` is in `${paths.${name}}`."""
        self._size = _Size(0, 0)
        self._add_up((), config)
        del self._sizes, self._ends

    def is_rerouted_by(self, override: str) -> bool:
        """Whether an override may change what refers to what, and not only the values that are referred to."""
        return "${" in override or any(key in override for key in self._selectors)

    def has_room_for(self, overrides: Sequence[str]) -> bool:
        """Whether the config surely stays within the limits with these overrides. Much quicker than measuring anew."""
        text = ",".join(overrides)
        if self.is_rerouted_by(text):
            return False
        # At worst, each value that is referred to becomes all that the overrides hold.
        values = 1 + sum(map(text.count, ",.[{"))
        return not _is_too_large(
            _Size(self._size.values * values, self._size.characters + self._size.values * len(text))
        )

    def _add_up(self, place: Place, data: Any) -> None:
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            if isinstance(value, dict | list):
                self._add_up((*place, key), value)
            elif _is_interpolation(value):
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
        is_container = isinstance(written, dict | list)
        if not is_container and not _is_interpolation(written):
            return _Size(1, len(str(written)))
        if place not in self._sizes:
            self._sizes[place] = _Size(0, 0)
            if is_container:
                parts = [
                    _Size(1, 0),
                    *(self._measure(*child) for child in _children(place, written)),
                ]
            else:
                parts = [
                    _Size(0, len(written)),
                    *(self._expanded(place, found) for found in _parse(written)),
                ]
            self._sizes[place] = _total(parts)
        return self._sizes[place]

    def _expanded(self, place: Place, interpolation: _Interpolation) -> _Size:
        variable = (
            os.environ.get(interpolation.key.replace(_INNER, ""), "")
            if interpolation.resolver == "oc.env"
            else ""
        )
        targets = [self._measure(*target) for target in self._targets(place, interpolation)]
        inner = [self._expanded(place, found) for found in interpolation.inner]
        return _total([_Size(1, len(variable)), max(targets, default=_Size(0, 0)), *inner])

    def _targets(self, place: Place, interpolation: _Interpolation) -> Found:
        """What an interpolation at this place may refer to."""
        if interpolation.resolver not in (None, *_TAKE_A_KEY):
            return []
        first, *rest = interpolation.key.split(_INNER)
        key = first + "".join(
            self._text(place, inner) + text
            for inner, text in zip(interpolation.inner, rest, strict=False)
        )
        dots = len(key) - len(key.lstrip("."))
        start, data = place[:-dots] if dots else (), self._config
        for name in start:
            data = data[name]
        found: Found = [(start, data)]
        for name in re.findall(r"[^.\[\]\s]+", key):
            found = [
                child for parent in self._followed(found) for child in _children(*parent, name)
            ]
        return found

    def _followed(self, found: Found) -> Found:
        """With each interpolation replaced by what it leads to in the end."""
        ends: dict[Place, Any] = {}
        for place, written in found:
            if not _is_interpolation(written):
                ends[place] = written
                continue
            if place not in self._ends:
                self._ends[place] = []
                outermost = _parse(written)
                # A resolver may hand on one of its arguments.
                named = [
                    *outermost,
                    *(inner for call in outermost if call.resolver for inner in call.inner),
                ]
                self._ends[place] = self._followed(
                    [end for each in named for end in self._targets(place, each)]
                )
            ends.update(self._ends[place])
        return list(ends.items())

    def _text(self, place: Place, interpolation: _Interpolation) -> str:
        """The value of an interpolation that is part of a key, where that is written out."""
        found = self._targets(place, interpolation)
        self._selectors.update(str(key) for target, _ in found for key in target[:1])
        if interpolation.resolver or len(found) != 1 or not isinstance(found[0][1], str | int):
            return _INNER
        return _INNER if _is_interpolation(found[0][1]) else str(found[0][1])
