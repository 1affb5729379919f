"""Reading plain data into dataclasses, with every wrong value reported by its key."""

import dataclasses
import functools
import marshal
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Annotated, Any, Literal, TypeVar

from ..errors import did_you_mean, raise_all
from ..text import shorten

T = TypeVar("T")

# A type can be annotated with its description and a test of its values.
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


def load(
    kind: type[T], data: Any, prefix: str = "", closed: bool = False, shared: bool = False
) -> T:
    """Fill a dataclass from a mapping.

    Args:
        kind: The dataclass. All its fields have defaults, and some may be dataclasses too.
        data: The mapping, or None for the defaults.
        prefix: What errors put before a key, such as "optim.".
        closed: Whether a key that `kind` doesn't have is an error. Otherwise it is skipped.
        shared: Whether equal inner dataclasses may be one object, which nobody may then change.

    Raises:
        UsageError: With all the values that don't fit their types.
    """
    problems: list[str] = []
    loaded = _fill(kind, data, prefix, closed, problems, shared)
    raise_all(problems)
    return loaded


def load_leniently(kind: type[T], data: Any, prefix: str = "") -> tuple[T, list[str]]:
    """`kind` with its defaults in place of the wrong values, and what is wrong with those."""
    problems: list[str] = []
    return _fill(kind, data, prefix, False, problems), problems


def _fill(
    kind: Any, data: Any, prefix: str, closed: bool, problems: list[str], shared: bool = False
) -> Any:
    """Do what `load` does, but add each fault to `problems` and keep the default."""
    if data is None:
        return kind()
    if not isinstance(data, Mapping):
        problems.append(
            f"{prefix.rstrip('.')} is {shorten(repr(data))}, "
            "but must be a mapping of keys to values."
        )
        return kind()
    fields, values = _fields(kind), {}
    for key, value in data.items():
        if key not in fields:
            if closed:
                listing = f" The settings are: {', '.join(fields)}."
                advice = did_you_mean(str(key), fields) or listing
                problems.append(f"{prefix}{key} is not a setting.{advice}")
            continue
        hint, fits = fields[key]
        if fits is None:
            fill = _shared_section if shared else _fill
            values[key] = fill(hint, value, f"{prefix}{key}.", closed, problems)
        elif fits(value):
            values[key] = value
        else:
            problems.append(
                f"{prefix}{key} is {shorten(repr(value))}, but must be {_describe(hint)}."
            )
    return kind(**values)


def _shared_section(kind: Any, data: Any, prefix: str, closed: bool, problems: list[str]) -> Any:
    """`_fill`, done once for data that is written alike, as it is in most XPs of a grid."""
    with suppress(ValueError):  # It holds something that marshal doesn't know, such as a path.
        # Unlike `==`, marshal tells 1 from 1.0 and True.
        section, wrong = _cached_section(kind, marshal.dumps(data, 2), prefix, closed)
        problems += wrong
        return section
    return _fill(kind, data, prefix, closed, problems)


@functools.lru_cache(maxsize=4096)
def _cached_section(kind: Any, data: bytes, prefix: str, closed: bool) -> tuple[Any, list[str]]:
    problems: list[str] = []
    return _fill(kind, marshal.loads(data), prefix, closed, problems, shared=True), problems


@functools.cache
def _fields(kind: Any) -> dict[str, tuple[Any, Callable[[Any], bool] | None]]:
    """Each field's hint and test. A field that is a dataclass has no test."""
    return {
        name: (hint, None if dataclasses.is_dataclass(hint) else _test_for(hint))
        for name, hint in typing.get_type_hints(kind, include_extras=True).items()
    }


def _test_for(hint: Any) -> Callable[[Any], bool]:
    """The function that tells whether a value fits the hint."""
    origin, args = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return lambda value: True
    if origin is Literal:
        return lambda value: value in args
    if origin is Annotated:
        has_type, is_in_range = _test_for(args[0]), args[2]
        return lambda value: has_type(value) and is_in_range(value)
    if origin in _UNIONS:
        tests = [_test_for(arg) for arg in args]
        return lambda value: any(fits(value) for fits in tests)
    if origin is list:
        item_fits = _test_for(args[0])
        return lambda value: isinstance(value, list | tuple) and all(map(item_fits, value))
    if origin is dict:
        key_fits, item_fits = map(_test_for, args)
        return lambda value: (
            isinstance(value, Mapping)
            and all(key_fits(key) and item_fits(item) for key, item in value.items())
        )
    kinds = (int, float) if hint is float else hint
    return lambda value: hint is bool if isinstance(value, bool) else isinstance(value, kinds)


def _describe(hint: Any) -> str:
    """The hint in words, to follow "must be"."""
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
