"""From the overrides that a user gives to those that are composed and stored."""

import functools
import re
from collections.abc import Collection, Iterable

from ..errors import UsageError
from ..experiment.config import MAX_DEPTH
from ..secrets import masks, number_reference, with_references
from ..text import masked, shorten
from .overrides import (
    QUOTED_TEXT,
    chooses_option,
    key_of,
    quote,
    with_stand_ins,
    without_stand_ins,
    write_value,
)

MAX_OVERRIDE_CHARS = 100_000
_NOT_TEXT = re.compile(
    r"[+-]?(inf|nan|(0|[1-9][0-9]*)(\.[0-9]+)?(e[+-]?[0-9]+)?)|true|false", re.IGNORECASE
)


def simplify(
    overrides: Iterable[str], groups: Collection[str] = (), names_xps: bool = True
) -> list[str]:
    """Check the overrides and keep the last for each key, as Dora does. Secrets become references.

    Args:
        overrides: As they were given.
        groups: The project's config groups.
        names_xps: Whether `continue_from` and `resume_from` hold signatures. In a Dora project
            they may be anything.
    """
    overrides = list(overrides)
    for override in overrides:
        _check(override)
    last: dict[str, str] = {}
    for override in _follow_choices(overrides, groups):
        key = override.partition("=")[0].strip()
        last.pop(key, None)
        last[key] = _with_text_quoted(override, names_xps)
        if masks() and not chooses_option(override, groups):
            last[key] = _without_secrets(last[key])
    return list(last.values())


@functools.lru_cache(maxsize=1024)
def _check(override: str) -> None:
    """Refuse what is no override, or is too long or too deep for Hydra's parser."""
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
    key = key_of(override)
    if key.count(".") >= MAX_DEPTH:
        raise UsageError(
            f"The key {shorten(key)} nests more than {MAX_DEPTH} levels deep. Flatten it."
        )
    if not key:
        raise UsageError(
            f"The override {shorten(override)!r} has no key. "
            "Write KEY=VALUE, with no space around the =."
        )
    depth = 0
    for bracket in re.findall(r"[\[\](){}]", QUOTED_TEXT.sub("", override)):
        depth += 1 if bracket in "[({" else -1
        if depth > MAX_DEPTH + 1:
            raise UsageError(
                f"The value of {key} nests more than {MAX_DEPTH} levels deep. Flatten it."
            )


def _follow_choices(overrides: Iterable[str], groups: Collection[str]) -> list[str]:
    """Make the last word on a group count. Hydra ignores the order of `+g`, `g` and `~g`."""
    kept: list[str] = []
    for override in overrides:
        if chooses_option(override, groups):
            kept = _after_choice(kept, override, groups)
        else:
            kept.append(override)
    return kept


def _after_choice(earlier: list[str], choice: str, groups: Collection[str]) -> list[str]:
    """The overrides that do what `earlier` and then `choice` ask for."""
    key, (form, _, option) = key_of(choice), choice.partition("=")
    if option == "null":
        return [*earlier, f"~{key}"]
    if _NOT_TEXT.fullmatch(option):  # A file such as 7.yaml, which Hydra would take for a number.
        option = quote(option)
        choice = f"{form}={option}"
    if form.startswith("~"):
        return [*earlier, choice]
    additions = [
        index
        for index, override in enumerate(earlier)
        if override.startswith(f"+{key}=") and chooses_option(override, groups)
    ]
    # `~group=old +group=new` is Hydra's own way to swap an option, and is left as it is.
    removals = [
        override
        for override in earlier
        if override in (f"~{key}", f"~{key}={option}") or override.startswith(f"~{form}=")
    ]
    kept = list(earlier)
    if additions and (form != f"+{key}" or removals):
        kept[additions[-1]] = f"+{key}={option}"
    else:
        kept.append(f"++{key}={option}" if removals else choice)
    return [override for override in kept if override not in removals]


@functools.lru_cache(maxsize=1024)
def _with_text_quoted(override: str, names_xps: bool) -> str:
    """Quote what a shell user means as text, but Hydra's grammar would misread or refuse."""
    key, _, value = override.partition("=")
    # One signature in about thirty reads as a number: 12345678, 1234e567.
    takes_signature = names_xps and key_of(key) in ("continue_from", "resume_from")
    is_signature = takes_signature and re.fullmatch(r"[0-9a-f]+", value)
    has_syntax = re.search(r"""[\[\]{}'",\\]""", re.sub(r"\$\{[^{}]*\}", "", value))
    is_accented_text = not value.isascii() and not has_syntax
    return f"{key}={quote(value)}" if is_signature or is_accented_text else override


def _without_secrets(override: str) -> str:
    """The override with `${oc.env:NAME}` in place of its secrets, which resolves to the same."""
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
        text = write_value(referring, key)
        is_extension = parsed.type.name == "EXTEND_LIST"  # Hydra 1.4 has it.
        return f"{key}=extend_list({text[1:-1]})" if is_extension else f"{key}={text}"
    reference = number_reference(written) if isinstance(value, int) else None
    return f'{key}="{reference}"' if reference else override
