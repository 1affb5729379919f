"""The secrets that this process knows from its environment and `.env`, and their masks."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from .. import text
from ..errors import UsageError
from . import rule
from .typed import has_typed_credential

_MAX_BINARY_BYTES = 1_000_000
"""A larger binary file, such as weights, is searched only for the values of variables."""
_BEFORE_A_WORD = (r"\\[nrt]", "%[0-9A-F]{2}", r"[\[0-9]m", " -[A-Za-z]")
"""What ends in a letter or digit and is no part of the next word: escapes, colours, `mysql -p`."""


@dataclass(frozen=True)
class Secret:
    """A secret value, and the variable that has it."""

    name: str
    value: str
    is_credential: bool
    """False for a value of `.env` that merely looks random."""

    @property
    def reference(self) -> str | None:
        """Its interpolation. None if the variable has another value, such as a URL around it."""
        return f"${{oc.env:{self.name}}}" if os.environ.get(self.name) == self.value else None

    def is_in(self, content: bytes) -> bool:
        if os.fsencode(self.value) not in content:
            return False
        return bool(re.search(os.fsencode(_pattern_for(self.value)), content))

    def refusal(self, where: str) -> UsageError:
        return UsageError(
            f"{where} holds the secret in {self.name}, which would be stored. "
            f"Leave it out, and read {self.name} from the environment in the job."
        )


_secrets: dict[str, Secret] = {}
_of_variables: dict[str, Secret] = {}
_declared: dict[str, Secret] = {}
_masks: dict[str, str] = {}
_names_in_file: frozenset[str] = frozenset()


def protect(of_file: Sequence[tuple[str, str]], root: Path) -> None:
    """From here on, hide the secrets among these variables of `.env` and in the environment."""
    global _of_variables, _names_in_file
    _names_in_file = frozenset(name for name, _ in of_file)
    exported = sorted(pair for pair in os.environ.items() if rule.is_credential(*pair))
    by_value: dict[str, Secret] = {}
    for name, value in (*of_file, *exported):
        for secret in _secrets_in(name, value, root):
            earlier = by_value.get(secret.value)
            if earlier is None or (secret.is_credential and not earlier.is_credential):
                by_value[secret.value] = secret
    _of_variables = by_value
    _update_masks()


def declare_secrets(name: str, values: Iterable[str]) -> None:
    """Hide these credentials too, in place of those declared before. Logs show `${name}`."""
    global _declared
    _declared = {value: Secret(name, value, True) for value in values}
    _update_masks()


def _update_masks() -> None:
    global _secrets, _masks
    credentials = {value: secret for value, secret in _of_variables.items() if secret.is_credential}
    by_value = _of_variables | _declared | credentials
    if by_value == _secrets:
        return
    mask_of = {
        spelling: f"${{{secret.name}}}"
        for secret in by_value.values()
        for spelling in _spellings(secret.value)
    }
    pattern = re.compile(pattern_for_any(mask_of))

    def mask(words: str) -> str:
        return pattern.sub(lambda match: mask_of[match[0]], words)

    _secrets, _masks = by_value, mask_of
    text.mask_with(mask if by_value else str)


def _secrets_in(name: str, value: str, root: Path) -> Iterator[Secret]:
    """The variable's value if it is a secret, and the password of any URL in it."""
    is_credential = rule.is_credential(name, value)
    if not is_credential and not rule.is_random_secret(name, value):
        return
    if value in str(root) or value in os.environ.get("ORCH_DIR", ""):
        return  # Records can't do without these paths.
    if is_credential or not os.path.exists(root / value):
        yield Secret(name, value, is_credential)
    for password in re.findall(rule.URL_PASSWORD, value):
        is_repeated = value.count(password) > 1  # As in postgres:postgres@.
        if len(password) >= rule.MIN_CREDENTIAL_CHARS and not is_repeated:
            yield Secret(name, password, True)


def _spellings(value: str) -> set[str]:
    """The value as Python, JSON, a URL and a shell's trace write it, and its longer lines."""
    lines = (line.strip() for line in value.splitlines())
    return {
        value,
        repr(value)[1:-1],
        repr(os.fsencode(value))[2:-1],
        json.dumps(value)[1:-1],
        quote(os.fsencode(value), safe=""),
        value.replace("'", "'\\''"),
        *(line for line in lines if len(line) >= rule.MIN_RANDOM_CHARS),
    }


def _pattern_for(secret: str) -> str:
    """The pattern for a secret. A weak one, such as `postgres`, counts only as a whole word."""
    if not re.fullmatch(r"[a-z]{,11}|[0-9]{,11}", secret):
        return re.escape(secret)
    starts_word = rf"(?<![A-Za-z0-9_]{secret})(?<![0-9]\.{secret})"
    follows_escape = "|".join(rf"(?<={before}{secret})" for before in _BEFORE_A_WORD)
    # The secret comes first, which makes the search several times faster.
    return rf"{secret}(?:{starts_word}|{follows_escape})(?![A-Za-z0-9_]|\.[0-9])"


def pattern_for_any(secrets: Iterable[str]) -> str:
    """The regular expression that finds any of these secrets, the longest first."""
    return "|".join(map(_pattern_for, sorted(secrets, key=len, reverse=True)))


def all_secrets() -> list[Secret]:
    return list(_secrets.values())


def names_in_file() -> frozenset[str]:
    """The variables that `.env` names, be they secrets or not."""
    return _names_in_file


def masks() -> dict[str, str]:
    """Each spelling of each secret, with what a log shows for it."""
    return _masks


def mask_pattern() -> str:
    """The regular expression that finds the keys of `masks` where they are secrets."""
    return pattern_for_any(_masks)


def credential_in(content: bytes) -> Secret | None:
    """The first credential of the environment that the content holds."""
    credentials = (secret for secret in _secrets.values() if secret.is_credential)
    return next((secret for secret in credentials if secret.is_in(content)), None)


def refuse_credentials(words: str, where: str) -> None:
    """Raise UsageError if text that would be stored as it is holds a variable's credential."""
    if secret := credential_in(os.fsencode(words)):
        raise secret.refusal(where)


def holds_credential(content: bytes) -> bool:
    """Whether a file's content has the value of a credential, or something that looks like one."""
    if credential_in(content):
        return True
    if b"\0" not in content:
        return has_typed_credential(content)
    if len(content) > _MAX_BINARY_BYTES:
        return False
    as_if_utf_16 = content.replace(b"\0", b"")
    return has_typed_credential(content) or has_typed_credential(as_if_utf_16)
