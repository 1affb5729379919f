"""Writing Python values as Hydra overrides that parse back to the same value."""

import enum
import functools
import math
import numbers
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..errors import UsageError
from ..experiment.config import MAX_DEPTH
from ..secrets import masks, number_reference, with_references
from ..text import masked, shorten

MAX_OVERRIDE_CHARS = 100_000

_BACKSLASHES_AT_A_QUOTE = re.compile(r'(\\*)("|\Z)')
_QUOTED = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.DOTALL)
# Interpolations and quoted values are matched too, so that nothing inside them is taken for a key.
_QUOTED_KEY = re.compile(rf"\$\{{[^}}]+\}}|({_QUOTED.pattern})([ \t]*:)?", re.DOTALL)
_STAND_IN = re.compile(r"__orch_((?:[0-9a-f]{2})*)__")
_NOT_TEXT = re.compile(
    r"[+-]?(inf|nan|(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?)|true|false", re.IGNORECASE
)
# OmegaConf has no escape for `???`, but it doesn't take the result of an interpolation for a missing value.
_QUESTION_MARKS = "${oc.select:__orch__,'???'}"


def _quote(text: str) -> str:
    # Hydra unescapes backslashes only where they lead up to a quote, the closing one included.
    return (
        '"' + _BACKSLASHES_AT_A_QUOTE.sub(lambda m: m[1] * 2 + ('\\"' if m[2] else ""), text) + '"'
    )


def _unquote(quoted: str) -> str:
    return re.sub(rf"(\\+)(?={quoted[0]})", lambda m: m[1][: len(m[1]) // 2], quoted[1:])[:-1]


def _is_plain_text(key: str) -> bool:
    """Whether Hydra reads the key of a mapping, without quotes, as this same text."""
    is_number = re.fullmatch(r"[+-]?(inf|nan|[0-9_.]+(e[+-]?[0-9_]+)?)", key, re.IGNORECASE)
    is_allowed = re.fullmatch(r"[\w\-./+%*@?|]+( [\w\-./+%*@?|]+)*", key, re.ASCII)
    return bool(is_allowed) and not is_number and key.lower() not in ("null", "true", "false")


def _builtin_key(key: Any, name: str) -> str | int | float:
    if isinstance(plain := _builtin(key, name), str | int | float):
        return plain
    raise UsageError(
        f"The mapping bound to {name} has the key {shorten(repr(key))}, which a config can't hold. "
        "Use text, numbers or booleans as keys."
    )


def _builtin(value: Any, name: str, depth: int = 0) -> Any:
    """The value made of None, bool, int, float, str, list and dict alone, with no subclass of them."""
    if depth > MAX_DEPTH:
        raise UsageError(
            f"The value of {name} nests more than {MAX_DEPTH} levels deep. Flatten it."
        )
    if isinstance(value, enum.Enum):
        value = value.value if isinstance(value, str | int | float) else value.name
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif getattr(getattr(value, "dtype", None), "kind", None) in (
        "m",
        "M",
    ):  # `tolist` may give bare nanoseconds.
        raise UsageError(
            f"{name} is bound to {shorten(repr(value))}, a time, which a config can't hold. Use text."
        )
    elif hasattr(value, "tolist"):  # NumPy scalars and arrays, and tensors
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(
        value, numbers.Real
    ):  # A long double or a fraction passes only if a float equals it.
        with suppress(OverflowError):
            if (number := float(value)) == value or math.isnan(number):
                return number
    if isinstance(value, Mapping):
        return {
            _builtin_key(key, name): _builtin(item, name, depth + 1) for key, item in value.items()
        }
    if isinstance(value, Sequence) and not isinstance(value, bytes):
        return [_builtin(item, name, depth + 1) for item in value]
    raise UsageError(
        f"{name} is bound to {shorten(repr(value))}, a {type(value).__name__}, which a config can't hold. "
        "Use text, numbers, booleans, None, paths, or lists and dicts of those."
    )


def _write(value: Any, name: str) -> str:
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        return _quote(value)
    if isinstance(value, dict):
        keys = [
            key if isinstance(key, str) and _is_plain_text(key) else _write(key, name)
            for key in value
        ]
        return (
            "{"
            + ", ".join(
                f"{k}: {_write(v, name)}" for k, v in zip(keys, value.values(), strict=True)
            )
            + "}"
        )
    if isinstance(value, list):
        return "[" + ", ".join(_write(item, name) for item in value) + "]"
    try:
        return repr(value)
    except ValueError:
        raise UsageError(
            f"{name} is bound to an integer of {value.bit_length():,} bits, more than Python reads back from text. "
            "Bind it as hexadecimal text."
        ) from None


def literal(value: Any) -> Any:
    """The value with its text escaped, so that `${...}` is no interpolation and `???` no missing value."""

    def escape(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: escape(inner) for key, inner in item.items()}
        if isinstance(item, list):
            return [escape(inner) for inner in item]
        if not isinstance(item, str):
            return item
        return _QUESTION_MARKS if item == "???" else re.sub(r"(\\*)\$\{", r"\1\1\\${", item)

    return escape(_builtin(value, "literal()"))


def quoted_keys(override: str) -> list[str]:
    """The keys that stand in quotes in the override's mappings, as in `weights={"a:b": 1}`."""
    return [
        _unquote(match[1]) for match in _QUOTED_KEY.finditer(override.partition("=")[2]) if match[2]
    ]


def with_stand_ins(override: str, groups: Collection[str]) -> str:
    """The override with a name in place of each key that Hydra's grammar lacks: quoted ones, and accented ones."""

    def stand_in(key: str) -> str:
        return f"__orch_{key.encode().hex()}__"

    key, equals, value = override.partition("=")
    if not key.isascii() and group_of(override) not in groups:
        key = re.sub(
            r"(?:[\w-]|[^\x00-\x7f])+", lambda m: m[0] if m[0].isascii() else stand_in(m[0]), key
        )
    return (
        key
        + equals
        + _QUOTED_KEY.sub(lambda m: stand_in(_unquote(m[1])) + m[2] if m[2] else m[0], value)
    )


def without_stand_ins(value: Any) -> Any:
    """A key, a message or a parsed value, with the keys that `with_stand_ins` replaced."""

    def restore(item: Any) -> Any:
        if isinstance(item, dict):
            return {without_stand_ins(key): restore(inner) for key, inner in item.items()}
        return [restore(inner) for inner in item] if isinstance(item, list) else item

    if isinstance(value, str):
        return _STAND_IN.sub(lambda m: bytes.fromhex(m[1]).decode(errors="replace"), value)
    return restore(value)


@functools.lru_cache(maxsize=1024)
def key_of(override: str) -> str:
    """The key or group that an override names, without its `+`, `++` or `~`."""
    return override.partition("=")[0].strip().lstrip("+~")


@functools.lru_cache(maxsize=1024)
def group_of(override: str) -> str:
    """Its key without any `@package`."""
    return key_of(override).partition("@")[0]


def to_overrides(value: Any, groups: Collection[str]) -> list[str]:
    """The overrides for an argument of `Launcher.bind`: a raw override, a dict of values, or a list of those."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping):
        written = []
        for given_key, given in value.items():
            key = str(_builtin_key(given_key, "the launcher"))
            item = _builtin(given, key)
            if key.startswith("~") and item is None:
                written.append(key)
            elif key in groups and not isinstance(item, dict):
                # The text of a group's choice enters the signature, so it is written as Dora writes it.
                written.append(f"{key}={'null' if item is None else item}")
            else:
                written.append(f"{key}={_write(item, key)}")
        return written
    if isinstance(value, list | tuple):
        return [override for part in value for override in to_overrides(part, groups)]
    raise UsageError(
        f"A launcher takes overrides as text, dicts, or lists of those, not {shorten(repr(value))}."
    )


@functools.lru_cache(maxsize=1024)
def _check(override: str) -> None:
    if len(override) > MAX_OVERRIDE_CHARS:
        raise UsageError(
            f"The override {shorten(override, 40)} has {len(override):,} characters; the limit is "
            f"{MAX_OVERRIDE_CHARS:,}. Put the data in a file and pass its path."
        )
    if "=" not in override and not override.startswith("~"):
        raise UsageError(
            f"{shorten(override)!r} is not an override. Write KEY=VALUE, such as seed=1."
        )
    if re.search("[\ud800-\udfff]", override):
        raise UsageError(
            f"The override {shorten(override)!r} is not valid UTF-8. Check the terminal's encoding."
        )
    if key_of(override).count(".") >= MAX_DEPTH:
        raise UsageError(
            f"The key {shorten(key_of(override))} nests more than {MAX_DEPTH} levels deep. Flatten it."
        )
    if not key_of(override):
        raise UsageError(
            f"The override {shorten(override)!r} has no key. Write KEY=VALUE, with no space around the =."
        )
    depth = 0
    for bracket in re.findall(r"[\[\](){}]", _QUOTED.sub("", override)):
        depth += 1 if bracket in "[({" else -1
        if depth > MAX_DEPTH + 1:
            raise UsageError(
                f"The value of {key_of(override)} nests more than {MAX_DEPTH} levels deep. Flatten it."
            )


@functools.lru_cache(maxsize=1024)
def _as_hydra_reads(override: str, names_xps: bool) -> str:
    """Quote what a shell user means as text but Hydra's grammar would misread or refuse."""
    key, _, value = override.partition("=")
    # One signature in about thirty reads as a number: 12345678, 1234e567.
    is_reference = (
        names_xps
        and key_of(key) in ("continue_from", "resume_from")
        and re.fullmatch(r"[0-9a-f]+", value)
    )
    is_accented = not value.isascii() and not re.search(
        r"""[\[\]{}'",\\]""", re.sub(r"\$\{[^{}]*\}", "", value)
    )
    return f"{key}={_quote(value)}" if is_reference or is_accented else override


def _without_secrets(override: str) -> str:
    """The override with `${oc.env:NAME}` in place of the secrets in its value, which resolves to the same."""
    key, _, written = override.partition("=")
    if masked(written) == written and "\\" not in written:
        return override
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        parsed = OverridesParser.create().parse_override(with_stand_ins(f"key={written}", ()))
    except HydraException:
        return override  # Composing it fails too, and says why.
    if parsed.is_sweep_override():
        return override
    value = without_stand_ins(parsed.value())
    referring = with_references(value, key_of(override), escaped=True)
    if referring != value:
        override = f"{key}={_write(referring, key)}"
    elif isinstance(value, int) and (reference := number_reference(written)):
        override = f'{key}="{reference}"'
    return override


def chooses_option(override: str, groups: Collection[str]) -> bool:
    """Whether it changes the defaults list. A mapping under a group's name is merged like any other value."""
    return group_of(override) in groups and not override.partition("=")[2].lstrip().startswith("{")


def _follow_choices(overrides: Iterable[str], groups: Collection[str]) -> list[str]:
    """Make the last word on a group count. Hydra takes no notice of the order of `+group`, `group` and `~group`."""
    kept: list[str] = []
    for override in overrides:
        if not chooses_option(override, groups):
            kept.append(override)
            continue
        key, (form, _, option) = key_of(override), override.partition("=")
        if option == "null":
            override = form = f"~{key}"
        elif _NOT_TEXT.fullmatch(
            option
        ):  # The name of a file, such as 7.yaml, that Hydra would refuse as a number.
            option = _quote(option)
            override = f"{form}={option}"
        if form.startswith("~"):
            kept.append(override)
            continue
        added = [
            i
            for i, one in enumerate(kept)
            if one.startswith(f"+{key}=") and chooses_option(one, groups)
        ]
        # `~group=old +group=new` is Hydra's own way to swap an option, and is left as it is.
        undone = [
            one
            for one in kept
            if one in (f"~{key}", f"~{key}={option}") or one.startswith(f"~{form}=")
        ]
        if added and (form != f"+{key}" or undone):
            kept[added[-1]] = f"+{key}={option}"
        else:
            kept.append(f"++{key}={option}" if undone else override)
        kept = [one for one in kept if one not in undone]
    return kept


def simplify(
    overrides: Iterable[str], groups: Collection[str] = (), names_xps: bool = True
) -> list[str]:
    """Check the overrides and keep the last one for each key, as Dora does. Secrets become references.

    `names_xps` says that `continue_from` and `resume_from` hold signatures. In a Dora project they may be anything.
    """
    overrides = list(overrides)
    for override in overrides:
        _check(override)
    last: dict[str, str] = {}
    for override in _follow_choices(overrides, groups):
        key = override.partition("=")[0].strip()
        last.pop(key, None)
        last[key] = _as_hydra_reads(override, names_xps)
        if masks() and not chooses_option(override, groups):
            last[key] = _without_secrets(last[key])
    return list(last.values())
