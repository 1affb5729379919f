"""Which values of the environment and of `.env` are secrets, and what is written in their place."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import text
from ..errors import UsageError
from .typed import has_typed_credential
from .variables import MIN_CREDENTIAL_CHARS, MIN_OTHER_CHARS, URL_PASSWORD, may_be_secret
from .variables import is_credential as is_credential

REFERENCE = re.compile(r"\$\{oc\.env:([\w.-]+) ?\}")
_MARKED = re.compile(r"(\\*)\$\{oc\.env:([\w.-]+) \}")
"""With a space, which OmegaConf ignores: orch wrote it in place of the value, in a list or a mapping."""

_WORD = "[A-Za-z0-9_]"
_BEFORE_A_WORD = (r"\\[nrt]", "%[0-9A-F]{2}", r"[\[0-9]m", " -[A-Za-z]")
"""What ends in a letter or digit, and yet is no part of the next word: an escape, a colour, or `mysql -p`."""

_MAX_BINARY_BYTES = 1_000_000
"""A larger binary file, such as weights, is searched only for the values of variables."""


@dataclass(frozen=True)
class Secret:
    name: str
    value: str
    is_credential: bool
    """Its name or its form says so. Any other secret is a value of `.env` that merely looks random."""

    @property
    def reference(self) -> str | None:
        """None if the variable has another value: the real environment's, or a URL around this password."""
        return f"${{oc.env:{self.name}}}" if os.environ.get(self.name) == self.value else None

    def is_in(self, content: bytes) -> bool:
        is_there = os.fsencode(self.value) in content
        return is_there and bool(re.search(os.fsencode(_pattern_for(self.value)), content))

    def refusal(self, where: str) -> UsageError:
        return UsageError(
            f"{where} holds the secret in {self.name}, which would be stored. "
            f"Leave it out, and read {self.name} from the environment in the job."
        )


_secrets: dict[str, Secret] = {}
_masks: dict[str, str] = {}
_names: frozenset[str] = frozenset()


def _secrets_in(name: str, value: str, root: Path, is_of_file: bool) -> Iterator[Secret]:
    is_sure = is_credential(name, value)
    if not (is_sure or (is_of_file and may_be_secret(name, value))):
        return
    if any(
        value in str(folder) for folder in (root, os.environ.get("ORCH_DIR"))
    ):  # Records can't do without those.
        return
    if is_sure or not os.path.exists(root / value):
        yield Secret(name, value, is_sure)
    for password in re.findall(URL_PASSWORD, value):
        if (
            len(password) >= MIN_CREDENTIAL_CHARS and value.count(password) == 1
        ):  # Not postgres:postgres@.
            yield Secret(name, password, True)


def _spellings(value: str) -> set[str]:
    """As Python, JSON, a URL and a shell's trace write it, and each line that is long enough to give it away."""
    from urllib.parse import quote

    escaped = [repr(value)[1:-1], repr(os.fsencode(value))[2:-1], json.dumps(value)[1:-1]]
    lines = [line.strip() for line in value.splitlines() if len(line.strip()) >= MIN_OTHER_CHARS]
    return {
        value,
        *escaped,
        quote(os.fsencode(value), safe=""),
        value.replace("'", "'\\''"),
        *lines,
    }


def _pattern_for(text: str) -> str:
    """A weak password, such as `postgres` or `123456`, is a part of a longer word or number only by chance."""
    if not re.fullmatch(r"[a-z]{,11}|[0-9]{,11}", text):
        return re.escape(text)
    starts = "|".join(rf"(?<={before}{text})" for before in _BEFORE_A_WORD)
    # The text comes first, which makes the search several times faster.
    return rf"{text}(?:(?<!{_WORD}{text})(?<![0-9]\.{text})|{starts})(?!{_WORD}|\.[0-9])"


def _any_of(
    texts: Iterable[str], pattern_for: Callable[[str], str] = _pattern_for
) -> re.Pattern[str]:
    return re.compile("|".join(map(pattern_for, sorted(texts, key=len, reverse=True))))


def protect(of_file: Sequence[tuple[str, str]], root: Path) -> None:
    """Make this process keep to itself the secrets among the variables of `.env`, and the environment's credentials."""
    global _secrets, _masks, _names
    _names = frozenset(name for name, _ in of_file)
    secrets = [secret for name, value in of_file for secret in _secrets_in(name, value, root, True)]
    exported = sorted(
        (name, value) for name, value in os.environ.items() if is_credential(name, value)
    )
    secrets += [
        secret for name, value in exported for secret in _secrets_in(name, value, root, False)
    ]
    found: dict[str, Secret] = {}
    for secret in secrets:
        if secret.value not in found or secret.is_credential > found[secret.value].is_credential:
            found[secret.value] = secret
    if found != _secrets:
        spelled = {
            form: f"${{{one.name}}}" for one in found.values() for form in _spellings(one.value)
        }
        _secrets, _masks, pattern = found, spelled, _any_of(spelled)
        text.mask_with(
            (lambda words: pattern.sub(lambda match: spelled[match[0]], words)) if found else str
        )


def masks() -> dict[str, str]:
    """Each spelling of each secret, with what a log shows for it."""
    return _masks


def mask_pattern() -> str:
    """The regular expression that finds the keys of `masks` where they are secrets."""
    return _any_of(_masks).pattern


def names() -> frozenset[str]:
    """The variables that the file names."""
    return _names


def credential_in(content: str) -> Secret | None:
    return next(
        (one for one in _secrets.values() if one.is_credential and one.is_in(os.fsencode(content))),
        None,
    )


def holds_credential(content: bytes) -> bool:
    """Whether a file's content has the value of a credential, or something that looks like one."""
    if any(secret.is_credential and secret.is_in(content) for secret in _secrets.values()):
        return True
    if b"\0" not in content:
        return has_typed_credential(content)
    if len(content) > _MAX_BINARY_BYTES:
        return False
    return has_typed_credential(content) or has_typed_credential(
        content.replace(b"\0", b"")
    )  # As in UTF-16.


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def with_references(value: Any, where: str, escaped: bool = False) -> Any:
    """The value with `${oc.env:NAME}` in place of each secret in its text. `escaped`: the text is OmegaConf's."""
    wanted = {one.value: one for one in _secrets.values() if one.is_credential or one.reference}
    if not wanted:
        return value
    if escaped:
        wanted |= {_escaped(plain): one for plain, one in wanted.items()}
    pattern = re.compile(rf"{REFERENCE.pattern}|(\\*?)({_any_of(wanted).pattern})")

    def refer(match: re.Match[str]) -> str:
        if match[1]:
            return match[0]
        if (reference := wanted[match[3]].reference) is None:
            raise wanted[match[3]].refusal(where)
        if escaped and not isinstance(value, str):
            reference = f"{reference[:-1]} }}"
        return match[2] * (2 if escaped else 1) + reference

    return _in_text(value, lambda words: pattern.sub(refer, words))


def as_given(value: Any) -> Any:
    """For signatures, which cover the text of a list or a mapping: that text, as it was before `with_references`."""

    def restore(match: re.Match[str]) -> str:
        given = os.environ.get(match[2])
        return match[0] if given is None or len(match[1]) % 2 else match[1][::2] + _escaped(given)

    return _in_text(value, lambda words: _MARKED.sub(restore, words) if " }" in words else words)


def unresolved(value: Any, written: Any, config: Any) -> Any:
    """A resolved value with the references back in it, for any variable of `.env`, be it a secret or not."""
    if not _names or "${" not in (text := str(written)):
        return value
    is_indirect = re.search(r"\$\{(?!oc\.env:)", text)
    used = _names.intersection(
        re.findall(r"oc\.env:\s*([\w.-]+)", str(config) if is_indirect else text)
    )
    references = {
        os.environ[name]: f"${{oc.env:{name}}}" for name in sorted(used) if os.environ.get(name)
    }
    if not references:
        return value
    pattern = re.compile(f"{REFERENCE.pattern}|{_any_of(references, re.escape).pattern}")

    def refer(words: str) -> str:
        return (
            words
            if repr(words) in text
            else pattern.sub(lambda match: references.get(match[0], match[0]), words)
        )

    return _in_text(value, refer)


def masked_values(value: Any) -> Any:
    """The value with each secret in its text masked."""
    return _in_text(value, text.masked)


def revealed(value: Any) -> Any:
    """The reverse of `with_references`."""
    return _in_text(
        value, lambda words: REFERENCE.sub(lambda match: os.environ.get(match[1], match[0]), words)
    )


def _in_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _in_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_in_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
