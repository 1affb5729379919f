"""Reading plain data into dataclasses, with every wrong value reported by its key."""

import dataclasses
import functools
import marshal
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

from ..errors import did_you_mean, raise_all
from ..text import shorten

T = TypeVar("T")

Positive = Annotated[int, "a whole number above 0", lambda value: value > 0]
Natural = Annotated[int, "a whole number, 0 or more", lambda value: value >= 0]
Amount = Annotated[float, "a number, 0 or more", lambda value: 0 <= value < float("inf")]
Fraction = Annotated[
    float, "a number from 0 up to, but not including, 1", lambda value: 0 <= value < 1
]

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
_MAX_SECTIONS = 4096
_sections: dict[tuple[type, bool, bytes], Any] = {}


def _test_for(hint: Any) -> Callable[[Any], bool]:
    """The function that tells whether a value fits the hint."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: True
    if origin is Literal:
        return lambda value: value in args
    if origin is Annotated:
        fits = _test_for(args[0])
        return lambda value: fits(value) and args[2](value)
    tests = [_test_for(arg) for arg in args] if origin in (*_UNIONS, list, dict) else []
    if origin in _UNIONS:
        return lambda value: any(test(value) for test in tests)
    if origin is list:
        return lambda value: isinstance(value, list | tuple) and all(map(tests[0], value))
    if origin is dict:
        return lambda value: (
            isinstance(value, Mapping)
            and all(tests[0](k) and tests[1](v) for k, v in value.items())
        )
    kinds = (int, float) if hint is float else hint
    return lambda value: hint is bool if isinstance(value, bool) else isinstance(value, kinds)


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
    if origin is dict and typing.get_origin(args[1]) is Annotated:
        return f"a mapping from each name to {_describe(args[1])}"
    return _WORDS[origin or hint]


@functools.cache
def _fields(kind: type) -> dict[str, tuple[Any, Callable[[Any], bool] | None]]:
    """Each field's hint and test. A field that is a dataclass has no test."""
    return {
        name: (
            hint,
            None if isinstance(hint, type) and dataclasses.is_dataclass(hint) else _test_for(hint),
        )
        for name, hint in typing.get_type_hints(kind, include_extras=True).items()
    }


def _section(kind: type, data: Any, prefix: str, closed: bool, problems: list[str]) -> Any:
    """`_fill`, done once for data that is written alike."""
    try:
        key = (kind, closed, marshal.dumps(data, 2))  # Unlike `==`, it tells 1 from 1.0 and True.
    except ValueError:
        return _fill(kind, data, prefix, closed, problems)
    if (section := _sections.get(key)) is None:
        section = _fill(kind, data, prefix, closed, problems, shared=True)
        if len(_sections) >= _MAX_SECTIONS:
            _sections.clear()
        if not problems:
            _sections[key] = section
    return section


def _fill(
    kind: type[T], data: Any, prefix: str, closed: bool, problems: list[str], shared: bool = False
) -> T:
    if data is None:
        return kind()
    if not isinstance(data, Mapping):
        problems.append(
            f"{prefix.rstrip('.')} is {shorten(repr(data))}, but must be a mapping of keys to values."
        )
        return kind()
    fields, values = _fields(kind), {}  # type: ignore[arg-type]
    for key in data:
        if key not in fields:
            if closed:
                advice = (
                    did_you_mean(str(key), fields) or f" The settings are: {', '.join(fields)}."
                )
                problems.append(f"{prefix}{key} is not a setting.{advice}")
            continue
        hint, fits = fields[key]
        if fits is None:
            values[key] = (_section if shared else _fill)(
                hint, data[key], f"{prefix}{key}.", closed, problems
            )
        elif fits(data[key]):
            values[key] = data[key]
        else:
            problems.append(
                f"{prefix}{key} is {shorten(repr(data[key]))}, but must be {_describe(hint)}."
            )
    if shared:
        for key, (_, fits) in fields.items():
            if fits is None and key not in values:
                values[key] = _default(kind, key)  # type: ignore[arg-type]
    return kind(**values)


@functools.cache
def _default(kind: type, key: str) -> Any:
    return getattr(kind(), key)


def load_leniently(kind: type[T], data: Any, prefix: str = "") -> tuple[T, list[str]]:
    """`kind` with its defaults in place of the wrong values, and what is wrong with those."""
    problems: list[str] = []
    return _fill(kind, data, prefix, False, problems), problems


def load(
    kind: type[T], data: Any, prefix: str = "", closed: bool = False, shared: bool = False
) -> T:
    """Fill `kind` from `data`. Keys that it doesn't have are an error if `closed`, and are skipped otherwise.

    If `shared`, the dataclasses inside the result may be inside other results too, so nobody may change them.
    """
    problems: list[str] = []
    loaded = _fill(kind, data, prefix, closed, problems, shared)
    raise_all(problems)
    return loaded
