"""Finding a credential that is typed into code or a config, though no variable holds it."""

import functools
import re

from .rule import (
    MIN_CREDENTIAL_CHARS,
    TOKEN,
    TOKEN_FORMATS,
    URL_PASSWORD,
    has_other_meaning,
    is_credential,
    looks_random,
)

_NAME_WORDS = (b"key", b"token", b"secret", b"passw", b"bearer", b"wandb login")
_NAME_TO_VALUE = (
    # An assignment, in a notebook's JSON too.
    rb"""(?:\\?["'])?\]?(?:: ?str)? {0,8}[:=] {0,8}(?:\(\s{0,40})?""",
    # A default of `getenv` or `add_argument`.
    rb"""\\?["'],(?:[^()]{0,80}default=)?\s{0,40}(?=\\?["'])""",
    # A default of `oc.env`, or an argument of a command.
    rb"[, ]",
)
_VALUE = (
    rb"""(?P<quote>\\?["']|(?![\w-]{0,500}+\.))"""  # Without quotes, `args.password` is code.
    rb"""(?P<value>[^\s"'`$<>(){}\[\],;\\]{%d,500}+)(?![^\s"',;}\\])"""
)
_LONGEST_NAME = 60
_SHORTEST_TOKEN = 14
_PLACEHOLDER = r"(?i)(your.?|my.?)?(pass(wd|word)?|secret|token|api.?key)|changeme|.*[${}<>*%].*|x+"
_AFTER_ITS_NAME = (
    r"(://[^/\s:@]*:)[^/\s]*(?=@)"
    r"""|((?:KEY|TOKEN|SECRET|PASSWORD)=)(?!["']?\$)("[^"]*"|'[^']*'|\S+)"""
)
"""The password in a URL, or what a line of `slurm.setup` gives a variable such as WANDB_API_KEY."""


def has_typed_credential(content: bytes) -> bool:
    """Whether a text has a known kind of token, a URL's password, or `api_key = "..."`."""
    for token_format in TOKEN_FORMATS:
        for match in re.finditer(token_format.encode(), content):
            if not content[match.start() - 1 : match.start()].isalnum():
                return True
    for password in re.findall(URL_PASSWORD.encode(), content):
        if not re.fullmatch(_PLACEHOLDER, password.decode("latin-1")):
            return True
    lowered = content.lower()
    matches = (match for word in _NAME_WORDS for match in _assignment(word).finditer(lowered))
    return any(_is_assigned_credential(content, match) for match in matches)


def without_typed_credentials(key: str, text: str) -> str:
    """The text under a config's key, with `hidden` for each credential that is typed into it.

    If only the key gives the credential away, the whole text is hidden.
    """
    cleaned = re.sub(_AFTER_ITS_NAME, r"\1\2hidden", text)
    cleaned = re.sub(rf"(?s:-----BEGIN [A-Z ]*PRIVATE KEY.*)|{TOKEN}", "hidden", cleaned)
    entry = f'{key}: "{text}"'.encode(errors="backslashreplace")
    return "hidden" if cleaned == text and has_typed_credential(entry) else cleaned


@functools.cache
def _assignment(word: bytes) -> re.Pattern[bytes]:
    """The pattern for a name with this word, and then a value.

    A project may hold 100 MB of text about keys. So each pattern starts with fixed text, which is
    many times faster than a choice, never backtracks, and passes over short values.
    """
    shortest = MIN_CREDENTIAL_CHARS if word == b"passw" else _SHORTEST_TOKEN
    link = b"|".join(_NAME_TO_VALUE)
    return re.compile(word + rb"\w{0,20}+(?P<link>" + link + b")" + _VALUE % shortest)


def _is_password(match: re.Match[bytes], value: str) -> bool:
    """Whether two of three signs tell the word from a variable's name, a list's item and prose."""
    is_assigned = match["link"].strip().endswith((b":", b"="))
    signs = (is_assigned, match["quote"], re.search(r"[\d!#@]", value))
    return sum(map(bool, signs)) >= 2 and not re.fullmatch(_PLACEHOLDER, value)


def _is_assigned_credential(content: bytes, match: re.Match[bytes]) -> bool:
    """Whether a match of `_assignment`, in the content's lower case, is a credential."""
    value = content[match.start("value") : match.end("value")].decode("latin-1")
    is_password = match[0].startswith(b"passw") and _is_password(match, value)
    is_token = len(value) >= _SHORTEST_TOKEN and looks_random(value)
    if not is_password and not is_token:
        return False
    before = content[max(0, match.start() - _LONGEST_NAME) : match.start()]
    name_start, name_end = re.split(rb"\W", before)[-1], re.split(rb"\W", match[0])[0]
    name = "token" if name_end in (b"bearer", b"wandb") else (name_start + name_end).decode()
    return not has_other_meaning(name) and is_credential(name, value)
