"""Writing `${oc.env:NAME}` in place of a secret in a config's values, and the way back."""

import os
import re
from collections.abc import Callable
from typing import Any

from ..text import masked
from . import known

REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+) ?\}")
_MARKED_REFERENCE = re.compile(r"(\\*)\$\{oc\.env:([\w.-]+) \}")
"""The space, which OmegaConf ignores, says that orch wrote it into a list or a mapping."""


def _map_texts(value: Any, change: Callable[[str], str]) -> Any:
    """The value with `change` applied to each text in it, but not to keys."""
    if isinstance(value, dict):
        return {key: _map_texts(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _escaped(text: str) -> str:
    """The text as OmegaConf needs it written, so that `${` starts no interpolation."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def masked_values(value: Any) -> Any:
    """The value with each secret in its text masked."""
    return _map_texts(value, masked)


def with_references(value: Any, where: str, escaped: bool = False) -> Any:
    """The value with `${oc.env:NAME}` in place of each secret in its text.

    Args:
        value: Text, or lists and mappings that hold text.
        where: What to call the value in an error.
        escaped: Whether OmegaConf will read the text, so that backslashes and `${` are special.

    Raises:
        UsageError: It holds a credential that no variable gives whole, such as a URL's password.
    """
    secrets = {
        secret.value: secret
        for secret in known.all_secrets()
        if secret.is_credential or secret.reference
    }
    if not secrets:
        return value
    if escaped:
        secrets |= {_escaped(plain): secret for plain, secret in secrets.items()}
    pattern = re.compile(rf"{REFERENCE.pattern}|(\\*?)({known.pattern_for_any(secrets)})")

    def refer(match: re.Match[str]) -> str:
        is_reference, backslashes, spelling = match.groups()
        if is_reference:
            return match[0]
        reference = secrets[spelling].reference
        if reference is None:
            raise secrets[spelling].refusal(where)
        if not escaped:
            return backslashes + reference
        if not isinstance(value, str):
            reference = reference.removesuffix("}") + " }"
        return backslashes * 2 + reference

    return _map_texts(value, lambda text: pattern.sub(refer, text))


def number_reference(digits: str) -> str | None:
    """The interpolation that gives this number, if it is a variable's credential."""
    secret = known.credential_in(os.fsencode(digits))
    if secret and secret.value == digits and secret.reference:
        return f"${{oc.decode:{secret.reference}}}"
    return None


def revealed(value: Any) -> Any:
    """The value with each reference replaced by its variable's value, where that is set."""

    def reveal(match: re.Match[str]) -> str:
        return os.environ.get(match[1], match[0])

    return _map_texts(value, lambda text: REFERENCE.sub(reveal, text))


def as_given(value: Any) -> Any:
    """A list or mapping as it was before `with_references`, since a signature covers its text."""

    def restore(match: re.Match[str]) -> str:
        backslashes, name = match.groups()
        if name not in os.environ or len(backslashes) % 2:
            return match[0]
        return backslashes[::2] + _escaped(os.environ[name])

    return _map_texts(value, lambda text: _MARKED_REFERENCE.sub(restore, text))


def unresolved(value: Any, written: Any, config: Any) -> Any:
    """A resolved value with references back in it for the variables of `.env`, secret or not.

    Args:
        value: The resolved value.
        written: The same value as the config has it.
        config: The whole config, unresolved, for what `written` takes from other keys.
    """
    if not known.names_in_file() or "${" not in str(written):
        return value
    source = str(written)
    is_indirect = re.search(r"\$\{(?!oc\.env:)", source)
    mentioned = re.findall(r"oc\.env:\s*([\w.-]+)", str(config) if is_indirect else source)
    references = {
        os.environ[name]: f"${{oc.env:{name}}}"
        for name in sorted(known.names_in_file().intersection(mentioned))
        if os.environ.get(name)
    }
    if not references:
        return value
    longest_first = sorted(references, key=len, reverse=True)
    pattern = re.compile("|".join([REFERENCE.pattern, *map(re.escape, longest_first)]))

    def refer(text: str) -> str:
        if repr(text) in source:  # It is written out, so no variable gave it.
            return text
        return pattern.sub(lambda match: references.get(match[0], match[0]), text)

    return _map_texts(value, refer)
