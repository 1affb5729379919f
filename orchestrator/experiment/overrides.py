"""Writing Python values as Hydra overrides that parse back to the same value."""

import enum
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ..errors import UsageError
from ..text import shorten

MAX_DEPTH = 32
MAX_OVERRIDE_CHARS = 100_000

_BACKSLASHES_AT_A_QUOTE = re.compile(r'(\\*)("|\Z)')
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)


def _quote(text: str) -> str:
    # Hydra unescapes backslashes only where they lead up to a quote, the closing one included.
    return '"' + _BACKSLASHES_AT_A_QUOTE.sub(lambda m: m[1] * 2 + ('\\"' if m[2] else ""), text) + '"'


def _is_plain_text(key: str) -> bool:
    """Whether Hydra reads the key of a mapping, which can't be quoted, as this same text."""
    is_number = re.fullmatch(r"[+-]?(inf|nan|[0-9_.]+(e[+-]?[0-9_]+)?)", key, re.IGNORECASE)
    is_allowed = re.fullmatch(r"[\w\-./+%*@?|]+( [\w\-./+%*@?|]+)*", key, re.ASCII)
    return bool(is_allowed) and not is_number and key.lower() not in ("null", "true", "false")


def _write_key(key: Any, name: str) -> str:
    if isinstance(key, int | float):
        return _write(key, name, 0)
    if isinstance(key, str) and _is_plain_text(key):
        return key
    raise UsageError(
        f"The mapping bound to {name} has the key {shorten(repr(key))}, which Hydra's overrides can't express. "
        "Use numbers or ASCII names, or put the mapping in a config group."
    )


def _write(value: Any, name: str, depth: int) -> str:
    if depth > MAX_DEPTH:
        raise UsageError(f"The value of {name} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value, str | int | float) else value.name
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):  # NumPy scalars and arrays, and tensors
        value = value.tolist()
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str):
        return _quote(value)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_write_key(k, name)}: {_write(v, name, depth + 1)}" for k, v in value.items()) + "}"
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return "[" + ", ".join(_write(item, name, depth + 1) for item in value) + "]"
    raise UsageError(
        f"{name} is bound to {shorten(repr(value))}, a {type(value).__name__}, which a config can't hold. "
        "Use text, numbers, booleans, None, paths, or lists and dicts of those."
    )


def key_of(override: str) -> str:
    """The key or group that an override names, without its `+`, `++` or `~`."""
    return override.partition("=")[0].strip().lstrip("+~")


def without_modes(overrides: Iterable[str]) -> list[str]:
    """Less those that say what one attempt does, which an XP doesn't keep."""
    return [one for one in overrides if key_of(one) not in ("show", "execute_only", "execute_inplace")]


def to_overrides(value: Any, groups: Collection[str]) -> list[str]:
    """The overrides for an argument of `Launcher.bind`: a raw override, a dict of values, or a list of those."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        written = []
        for key, item in value.items():
            if str(key).startswith("~") and item is None:
                written.append(key)
            elif key in groups and not isinstance(item, Mapping):
                # The text of a group's choice enters the signature, so it is written as Dora writes it.
                written.append(f"{key}={'null' if item is None else item}")
            else:
                written.append(f"{key}={_write(item, key, 0)}")
        return written
    if isinstance(value, list | tuple):
        return [override for part in value for override in to_overrides(part, groups)]
    raise UsageError(f"A launcher takes overrides as text, dicts, or lists of those, not {shorten(repr(value))}.")


def _check(override: str) -> None:
    if len(override) > MAX_OVERRIDE_CHARS:
        raise UsageError(
            f"The override {shorten(override, 40)} has {len(override):,} characters; the limit is "
            f"{MAX_OVERRIDE_CHARS:,}. Put the data in a file and pass its path."
        )
    if "=" not in override and not override.startswith("~"):
        raise UsageError(f"{shorten(override)!r} is not an override. Write KEY=VALUE, such as seed=1.")
    if re.search("[\ud800-\udfff]", override):
        raise UsageError(f"The override {shorten(override)!r} is not valid UTF-8. Check the terminal's encoding.")
    if key_of(override).count(".") >= MAX_DEPTH:
        raise UsageError(f"The key {shorten(key_of(override))} nests more than {MAX_DEPTH} levels deep. Flatten it.")
    if not key_of(override):
        raise UsageError(f"The override {shorten(override)!r} has no key. Write KEY=VALUE, with no space around the =.")
    depth = 0
    for bracket in re.findall(r"[\[\](){}]", _QUOTED.sub("", override)):
        depth += 1 if bracket in "[({" else -1
        if depth > MAX_DEPTH + 1:
            raise UsageError(f"The value of {key_of(override)} nests more than {MAX_DEPTH} levels deep. Flatten it.")


def _as_hydra_reads(override: str) -> str:
    """Quote what a shell user means as text but Hydra's grammar would misread or refuse."""
    key, _, value = override.partition("=")
    # One signature in about thirty reads as a number: 12345678, 1234e567.
    is_reference = key_of(key) in ("continue_from", "resume_from") and re.fullmatch(r"[0-9a-f]+", value)
    is_accented = not value.isascii() and not re.search(r"""[\[\]{}'",\\]""", re.sub(r"\$\{[^{}]*\}", "", value))
    return f"{key}={_quote(value)}" if is_reference or is_accented else override


def simplify(overrides: Iterable[str]) -> list[str]:
    """Check the overrides and keep the last one for each key, as Dora does."""
    last: dict[str, str] = {}
    for override in overrides:
        _check(override)
        key = override.partition("=")[0].strip()
        last.pop(key, None)
        last[key] = _as_hydra_reads(override)
    return list(last.values())
