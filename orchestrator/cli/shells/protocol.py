"""What passes between a shell's script and `orch __complete SHELL ...`.

The answer's first line is `files`, `folders`, `words`, `described` or nothing. Each further line is a candidate, in the
form that the shell takes. No shell evaluates them. Users keep copies of the scripts, so this must stay as it is.
"""

import io
import re
import shlex
import shutil
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from ...errors import UsageError, did_you_mean
from ...text import printable, shorten
from .suggestions import Suggestions, suggest

SHELLS = ("bash", "zsh", "fish")
MAX_DESCRIPTION = 100
_BASH_LISTS = "63"
"""COMP_TYPE on the second Tab, when bash shows the candidates and inserts nothing."""


def script(shell: str) -> str:
    if shell not in SHELLS:
        hint = did_you_mean(shell, SHELLS)
        raise UsageError(
            f"There is no completion for {shorten(shell)!r}.{hint} Choose from: {', '.join(SHELLS)}."
        )
    return Path(__file__).with_name(f"orch.{shell}").read_text(encoding="utf-8")


def _split(line: str) -> tuple[list[str], str]:
    """The words up to the cursor, of which the last may be empty, and the quote that is still open."""
    for quote in ("", "'", '"'):
        with suppress(ValueError):
            *words, last = shlex.split(f"{line}x{quote}")
            return [*words, last[:-1]], quote
    raise ValueError(line)


def _quoted(text: str, quote: str) -> str:
    if quote == "'":
        return text.replace("'", "'\\''")
    if quote == '"':
        return re.sub(r'([$`"\\])', r"\\\1", text).replace("!", '"\\!"')
    return re.sub(r"([^\w@%+=:,./-])", r"\\\1", text)


def _described(found: Suggestions) -> dict[str, str]:
    """Without the words that have control characters, which can't be put on a command line as text."""
    words = (word for word in found.words if printable(word) == word)
    return {word: shorten(printable(found.words[word]), MAX_DESCRIPTION) for word in words}


def _for_bash(completion_type: str, replaced: str, line: str) -> list[str]:
    """bash replaces only the end of a word that has `=`, `:` or an open quote, and inserts candidates as they are."""
    (_, *before, typed), quote = _split(line)
    found, stays = suggest(before, typed), len(typed) - len(_split(quote + replaced)[0][-1])
    words = _described(found)
    if completion_type == _BASH_LISTS and len(words) > 1 and any(words.values()):
        width, room = max(map(len, words)), shutil.get_terminal_size().columns - 1
        return [
            "described",
            *(shorten(f"{word:{width}}  {text}", room).ljust(room) for word, text in words.items()),
        ]
    return [found.kind, *(_quoted((found.lead + word)[stays:], quote) for word in words)]


def _for_zsh(*typed: str) -> list[str]:
    found = suggest(typed[:-1], typed[-1].lstrip("'\""))
    if not any((words := _described(found)).values()):
        return [found.kind, *words]
    escaped = [
        [re.sub(r"([\\:])", r"\\\1", part) for part in pair if part] for pair in words.items()
    ]
    return ["described", *map(":".join, escaped)]


def _for_fish(*typed: str) -> list[str]:
    found = suggest(typed[:-1], typed[-1])
    return [
        found.kind,
        *(f"{found.lead}{word}\t{text}" for word, text in _described(found).items()),
    ]


def answer(arguments: list[str]) -> None:
    """Whatever goes wrong, the answer is that there is nothing: a message would land in the user's prompt."""
    with suppress(Exception, KeyboardInterrupt):
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            shell, *rest = arguments
            lines = (
                _for_bash(*rest)
                if shell == "bash"
                else {"zsh": _for_zsh, "fish": _for_fish}[shell](*rest)
            )
        print("\n".join(lines), flush=True)
