"""Finding a credential that is typed into code or a config, though no variable holds it."""

import functools
import re

from .variables import TOKEN_FORMATS, URL_PASSWORD, is_credential, looks_random

_WORDS = (b"key", b"token", b"secret", b"passw")
_ASSIGNED = rb"""\w{0,20}["'\]]{0,2}(?:: ?str)? {0,8}[:=] {0,8}(["']?)([^\s"'`$<>(){}\[\],;\\]{6,500})(?![^\s"',;}])"""
_NAME_BEFORE = re.compile(rb"\w*\Z")
_LONGEST_NAME = 60
_SHORTEST_TOKEN = 14
_PLACEHOLDER = re.compile(r"(?i)pass(wd|word)?|secret|.*[${}<>*%].*|x+")


@functools.cache
def _patterns() -> tuple[list[re.Pattern[bytes]], list[re.Pattern[bytes]]]:
    """One for each format and word: a pattern that starts with fixed text is many times faster than a choice."""
    formats = [re.compile(pattern.encode()) for pattern in TOKEN_FORMATS]
    return formats, [re.compile(word + _ASSIGNED) for word in _WORDS]


def _is_assigned_credential(content: bytes, match: re.Match[bytes]) -> bool:
    """`match` is in the content's lower case, from a word of the name to the end of the value."""
    before = _NAME_BEFORE.search(content[max(0, match.start() - _LONGEST_NAME) : match.start()])
    rest = re.match(rb"\w*", match[0])
    assert before and rest
    name, value = (before[0] + rest[0]).decode(), content[match.start(2) : match.end(2)].decode("latin-1")
    if not is_credential(name, value):
        return False
    is_quoted_password = match[1] and "passw" in name.lower() and not _PLACEHOLDER.fullmatch(value)
    may_be_code = not match[1] and "." in value
    return bool(is_quoted_password) or (len(value) >= _SHORTEST_TOKEN and not may_be_code and looks_random(value))


def has_typed_credential(content: bytes) -> bool:
    """Whether a text has a token of a known format, a URL with a password, or an assignment like `api_key = "..."`."""
    formats, assignments = _patterns()
    for pattern in formats:
        if any(not content[match.start() - 1 : match.start()].isalnum() for match in pattern.finditer(content)):
            return True
    for password in re.findall(URL_PASSWORD.encode(), content):
        if not _PLACEHOLDER.fullmatch(password.decode("latin-1")):
            return True
    lowered = content.lower()
    matches = (match for pattern in assignments for match in pattern.finditer(lowered))
    return any(_is_assigned_credential(content, match) for match in matches)
