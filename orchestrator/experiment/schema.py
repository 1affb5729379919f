"""Reading plain data into dataclasses, with every wrong value reported by its key."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

from ..errors import did_you_mean, raise_all
from ..text import shorten

T = TypeVar("T")

Positive = Annotated[int, "a whole number above 0", lambda value: value > 0]
Natural = Annotated[int, "a whole number, 0 or more", lambda value: value >= 0]
Amount = Annotated[float, "a number, 0 or more", lambda value: 0 <= value < float("inf")]
Fraction = Annotated[float, "a number from 0 up to, but not including, 1", lambda value: 0 <= value < 1]

_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "true or false",
    type(None): "null",
    list: "a list",
    dict: "a mapping",
    PurePath: "a path",
}
_UNIONS = (typing.Union, types.UnionType)


def _fits(value: Any, hint: Any) -> bool:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return True
    if origin is Annotated:
        return _fits(value, args[0]) and args[2](value)
    if origin in _UNIONS:
        return any(_fits(value, arg) for arg in args)
    if origin is Literal:
        return value in args
    if origin is list:
        return isinstance(value, list | tuple) and all(_fits(item, args[0]) for item in value)
    if origin is dict:
        return isinstance(value, Mapping) and all(_fits(k, args[0]) and _fits(v, args[1]) for k, v in value.items())
    if isinstance(value, bool):
        return hint is bool
    return isinstance(value, int | float) if hint is float else isinstance(value, hint)


def _describe(hint: Any) -> str:
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        return args[1]
    if origin in _UNIONS:
        return " or ".join(map(_describe, args))
    if origin is Literal:
        return "one of " + ", ".join(map(str, args))
    if origin in (list, dict) and args[-1] is str:
        return f"{_WORDS[origin]} of texts"
    return _WORDS[origin or hint]


@functools.cache
def _hints(kind: type) -> dict[str, Any]:
    return typing.get_type_hints(kind, include_extras=True)


def _fill(kind: type[T], data: Any, prefix: str, closed: bool, problems: list[str]) -> T:
    if data is None:
        return kind()
    if not isinstance(data, Mapping):
        problems.append(f"{prefix.rstrip('.')} is {shorten(repr(data))}, but must be a mapping of keys to values.")
        return kind()
    hints, values = _hints(kind), {}  # type: ignore[arg-type]
    for key in data:
        hint = hints.get(key)
        if hint is None:
            if closed:
                advice = did_you_mean(str(key), hints) or f" The settings are: {', '.join(hints)}."
                problems.append(f"{prefix}{key} is not a setting.{advice}")
        elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
            values[key] = _fill(hint, data[key], f"{prefix}{key}.", closed, problems)
        elif _fits(data[key], hint):
            values[key] = data[key]
        else:
            problems.append(f"{prefix}{key} is {shorten(repr(data[key]))}, but must be {_describe(hint)}.")
    return kind(**values)


def load(kind: type[T], data: Any, prefix: str = "", closed: bool = False) -> T:
    """Fill `kind` from `data`. Keys that it doesn't have are an error if `closed`, and are skipped otherwise."""
    problems: list[str] = []
    loaded = _fill(kind, data, prefix, closed, problems)
    raise_all(problems)
    return loaded
