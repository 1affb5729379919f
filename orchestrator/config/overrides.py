"""The text of Hydra's overrides: taking one apart, and writing one that parses back to a value."""

import enum
import functools
import math
import numbers
import os
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import UsageError
from ..experiment.config import MAX_DEPTH
from ..text import shorten

QUOTED_TEXT = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
# Interpolations and quoted values are matched too, so that nothing inside them is taken for a key.
_QUOTED_KEY = re.compile(rf"\$\{{[^}}]+\}}|({QUOTED_TEXT.pattern})([ \t]*:)?", re.DOTALL)
_STAND_IN = re.compile(r"__orch_((?:[0-9a-f]{2})*)__")


@functools.lru_cache(maxsize=1024)
def key_of(override: str) -> str:
    """The key or group that an override names, without its `+`, `++` or `~`."""
    return override.partition("=")[0].strip().lstrip("+~")


@functools.lru_cache(maxsize=1024)
def group_of(override: str) -> str:
    """The override's key without any `@package`."""
    return key_of(override).partition("@")[0]


def is_for_hydra(override: str) -> bool:
    """Whether the override changes Hydra's own settings."""
    return key_of(override).startswith(("hydra.", "hydra/"))


def excluded_by(overrides: Sequence[str], excluded: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the `excluded` values that the overrides or flags set, less the job's settings."""
    named = {key_of(override) for override in overrides}
    for flag in [key.lstrip("-").replace("-", "_") for key in named if key.startswith("-")]:
        named |= {flag, flag.removeprefix("no_")}
    prefixes = tuple(f"{key}." for key in named)
    return {
        key: value
        for key, value in excluded.items()
        if f"{key}.".startswith(prefixes) and not key.startswith(("slurm.", "dora."))
    }


def is_mapping(override: str) -> bool:
    """Whether the override's value is a mapping."""
    return override.partition("=")[2].lstrip().startswith("{")


def chooses_option(override: str, groups: Collection[str]) -> bool:
    """Whether the override chooses a group's option. A mapping is merged like any other value."""
    return group_of(override) in groups and not is_mapping(override)


def quote(text: str) -> str:
    """The text in double quotes. Hydra unescapes only backslashes that lead up to a quote."""
    escaped = re.sub(r'(\\*)("|\Z)', r"\1\1\2", text)
    return '"' + escaped.replace('"', '\\"') + '"'


def _unquote(quoted: str) -> str:
    halved = re.sub(rf"\\+(?={quoted[0]})", lambda run: "\\" * (len(run[0]) // 2), quoted[1:])
    return halved[:-1]


def as_text(written: str) -> str:
    """An override's value as text: without its quotes if it stands in any, and else as it is."""
    return _unquote(written) if QUOTED_TEXT.fullmatch(written) else written


def quoted_keys(override: str) -> list[str]:
    """The keys that stand in quotes in the override's mappings, as in `weights={"a:b": 1}`."""
    matches = _QUOTED_KEY.finditer(override.partition("=")[2])
    return [_unquote(match[1]) for match in matches if match[2]]


def with_stand_ins(override: str, groups: Collection[str]) -> str:
    """The override with a name in place of each quoted or accented key, which Hydra can't parse."""

    def stand_in(key: str) -> str:
        return f"__orch_{key.encode().hex()}__"

    def for_accented(match: re.Match[str]) -> str:
        return match[0] if match[0].isascii() else stand_in(match[0])

    def for_quoted(match: re.Match[str]) -> str:
        quoted, colon = match.groups()
        return stand_in(_unquote(quoted)) + colon if colon else match[0]

    key, equals, value = override.partition("=")
    if not key.isascii() and group_of(override) not in groups:
        key = re.sub(r"(?:[\w-]|[^\x00-\x7f])+", for_accented, key)
    return key + equals + _QUOTED_KEY.sub(for_quoted, value)


def without_stand_ins(value: Any) -> Any:
    """A key, a message or a parsed value, with the keys that `with_stand_ins` replaced."""

    def in_keys(item: Any) -> Any:
        if isinstance(item, dict):
            return {without_stand_ins(key): in_keys(inner) for key, inner in item.items()}
        return [in_keys(inner) for inner in item] if isinstance(item, list) else item

    if isinstance(value, str):
        return _STAND_IN.sub(lambda match: bytes.fromhex(match[1]).decode(errors="replace"), value)
    return in_keys(value)


def to_overrides(value: Any, groups: Collection[str]) -> list[str]:
    """The overrides for an argument of `Launcher.bind`: text, a dict, or a list of those."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        return [_override_for(key, item, groups) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [override for part in value for override in to_overrides(part, groups)]
    raise UsageError(
        f"A launcher takes overrides as text, dicts, or lists of those, not {shorten(repr(value))}."
    )


def _override_for(given_key: Any, given_value: Any, groups: Collection[str]) -> str:
    key = str(_builtin_key(given_key, "the launcher"))
    value = _builtin(given_value, key)
    if key.startswith("~") and value is None:
        return key
    if key in groups and not isinstance(value, dict):
        # The text of a group's choice enters the signature, so it is written as Dora writes it.
        return f"{key}={'null' if value is None else value}"
    return f"{key}={write_value(value, key)}"


def write_value(value: Any, name: str) -> str:
    """Plain data in the grammar of overrides. `name` is the key, for errors."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return quote(value)
    if isinstance(value, dict):
        entries = (
            f"{key if _needs_no_quotes(key) else write_value(key, name)}: {write_value(item, name)}"
            for key, item in value.items()
        )
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(write_value(item, name) for item in value) + "]"
    try:
        return repr(value)
    except ValueError:
        raise UsageError(
            f"{name} is bound to an integer of {value.bit_length():,} bits, more than Python reads "
            "back from text. Bind it as hexadecimal text."
        ) from None


def _needs_no_quotes(key: Any) -> bool:
    """Whether the key of a mapping is text that Hydra reads as the same text without quotes."""
    if not isinstance(key, str) or key.lower() in ("null", "true", "false"):
        return False
    is_number = re.fullmatch(r"[+-]?(inf|nan|[0-9_.]+(e[+-]?[0-9_]+)?)", key, re.IGNORECASE)
    is_allowed = re.fullmatch(r"[\w\-./+%*@?|]+( [\w\-./+%*@?|]+)*", key, re.ASCII)
    return bool(is_allowed) and not is_number


def literal(value: Any) -> Any:
    """The value with its text escaped, so that `${...}` and `???` are plain text to OmegaConf."""

    def escape(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: escape(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [escape(inner) for inner in item]
        if not isinstance(item, str):
            return item
        if re.fullmatch(r"\\*\?\?\?", item):
            return _literal_question_marks(item)
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", item)

    return escape(_builtin(value, "literal()"))


def _literal_question_marks(text: str) -> str:
    """How to write `???`, after any backslashes, so that it is no missing value."""
    import omegaconf

    if not omegaconf.__version__.startswith("2.3."):
        return "\\" + text
    # OmegaConf 2.3 has no escape for it, but takes no interpolation's result for a missing value.
    return "${oc.select:__orch__,'???'}" if text == "???" else text


def _builtin_key(key: Any, name: str) -> str | int | float:
    plain = _builtin(key, name)
    if not isinstance(plain, str | int | float):
        raise UsageError(
            f"The mapping bound to {name} has the key {shorten(repr(key))}, which a config can't "
            "hold. Use text, numbers or booleans as keys."
        )
    return plain


def _unwrapped(value: Any, name: str) -> Any:
    """What an enum, a path, a NumPy value or a tensor stands for. Other values stay as they are."""
    if isinstance(value, enum.Enum):
        return value.value if isinstance(value, str | int | float) else value.name
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if getattr(getattr(value, "dtype", None), "kind", None) in ("m", "M"):
        raise UsageError(  # `tolist` may give bare nanoseconds.
            f"{name} is bound to {shorten(repr(value))}, a time, which a config can't hold. "
            "Use text."
        )
    return value.tolist() if hasattr(value, "tolist") else value


def as_plain_data(value: Any) -> Any:
    """The value as a config holds it. Raises UsageError if no config can."""
    return _builtin(value, "A value")


def _builtin(value: Any, name: str, depth: int = 0) -> Any:
    """The value made of None, bool, int, float, str, list and dict, with no subclass of them."""
    if depth > MAX_DEPTH:
        raise UsageError(
            f"The value of {name} nests more than {MAX_DEPTH} levels deep. Flatten it."
        )
    value = _unwrapped(value, name)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, numbers.Real):
        with suppress(OverflowError):
            number = float(value)
            if number == value or math.isnan(number):  # A long double or a fraction may not be.
                return number
    if isinstance(value, Mapping):
        return {
            _builtin_key(key, name): _builtin(item, name, depth + 1) for key, item in value.items()
        }
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_builtin(item, name, depth + 1) for item in value]
    raise UsageError(
        f"{name} is bound to {shorten(repr(value))}, a {type(value).__name__}, which a config "
        "can't hold. Use text, numbers, booleans, None, paths, or lists and dicts of those."
    )
