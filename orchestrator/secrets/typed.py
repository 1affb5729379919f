"""Finding a credential that is typed into code or a config, though no variable holds it."""

import functools
import re

from .variables import (
    MIN_CREDENTIAL_CHARS,
    TOKEN_FORMATS,
    URL_PASSWORD,
    has_other_meaning,
    is_credential,
    looks_random,
)

_WORDS = (b"key", b"token", b"secret", b"passw", b"bearer", b"wandb login")
_NAME_TO_VALUE = (
    rb"""(?:\\?["'])?\]?(?:: ?str)? {0,8}[:=] {0,8}(?:\(\s{0,40})?""",  # An assignment, in a notebook's JSON too.
    rb"""\\?["'],(?:[^()]{0,80}default=)?\s{0,40}(?=\\?["'])""",  # A default of `getenv` or `add_argument`.
    rb"[, ]",  # A default of `oc.env`, or an argument of a command.
)
_VALUE = (
    rb"""(?P<quote>\\?["']|(?![\w-]{0,500}+\.))"""  # Without quotes, `args.password` is code.
    rb"""(?P<value>[^\s"'`$<>(){}\[\],;\\]{%d,500}+)(?![^\s"',;}\\])"""
)
_NAME_BEFORE = re.compile(rb"\w*\Z")
_LONGEST_NAME = 60
_SHORTEST_TOKEN = 14
_PLACEHOLDER = re.compile(
    r"(?i)(your.?|my.?)?(pass(wd|word)?|secret|token|api.?key)|changeme|.*[${}<>*%].*|x+"
)


def _assignment(word: bytes) -> re.Pattern[bytes]:
    """It never backtracks and passes over short values, since a project may hold 100 MB of text about keys."""
    shortest = MIN_CREDENTIAL_CHARS if word == b"passw" else _SHORTEST_TOKEN
    return re.compile(
        word + rb"\w{0,20}+(?P<link>" + b"|".join(_NAME_TO_VALUE) + b")" + _VALUE % shortest
    )


@functools.cache
def _patterns() -> tuple[list[re.Pattern[bytes]], list[re.Pattern[bytes]]]:
    """One for each format and word: a pattern that starts with fixed text is many times faster than a choice."""
    formats = [re.compile(pattern.encode()) for pattern in TOKEN_FORMATS]
    return formats, [_assignment(word) for word in _WORDS]


def _is_password(match: re.Match[bytes], value: str) -> bool:
    """It can be any word. Two of these signs tell it from a variable's name, an item of a list and prose."""
    signs = (
        match["link"].strip().endswith((b":", b"=")),
        match["quote"],
        re.search(r"[\d!#@]", value),
    )
    return sum(map(bool, signs)) >= 2 and not _PLACEHOLDER.fullmatch(value)


def _is_assigned_credential(content: bytes, match: re.Match[bytes]) -> bool:
    """`match` is in the content's lower case, from a word of the name to the end of the value."""
    value = content[match.start("value") : match.end("value")].decode("latin-1")
    is_password = match[0].startswith(b"passw") and _is_password(match, value)
    if not (is_password or (len(value) >= _SHORTEST_TOKEN and looks_random(value))):
        return False
    before = _NAME_BEFORE.search(content[max(0, match.start() - _LONGEST_NAME) : match.start()])
    rest = re.match(rb"\w*", match[0])
    assert before and rest
    name = "token" if rest[0] in (b"bearer", b"wandb") else (before[0] + rest[0]).decode()
    return not has_other_meaning(name) and is_credential(name, value)


def has_typed_credential(content: bytes) -> bool:
    """Whether a text has a token of a known format, a URL with a password, or an assignment like `api_key = "..."`."""
    formats, assignments = _patterns()
    for pattern in formats:
        if any(
            not content[match.start() - 1 : match.start()].isalnum()
            for match in pattern.finditer(content)
        ):
            return True
    for password in re.findall(URL_PASSWORD.encode(), content):
        if not _PLACEHOLDER.fullmatch(password.decode("latin-1")):
            return True
    lowered = content.lower()
    matches = (match for pattern in assignments for match in pattern.finditer(lowered))
    return any(_is_assigned_credential(content, match) for match in matches)
