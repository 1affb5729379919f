"""What passes between a shell's script and `orch __complete SHELL ...`.

The answer's first line is `files`, `folders`, `words`, `described` or nothing. Each further line is
a candidate, in the form that the shell takes. No shell evaluates them. Users keep copies of the
scripts, so this must stay as it is.
"""

import io
import re
import shlex
import shutil
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from typer import Typer

from ...errors import UsageError, did_you_mean
from ...text import printable, shorten
from .known import Words
from .suggestions import Suggestions, suggest

MAX_DESCRIPTION = 100
_BASH_LISTS = "63"
"""COMP_TYPE on the second Tab, when bash shows the candidates and inserts nothing."""


def _split(line: str) -> tuple[list[str], str]:
    """Return the words up to the cursor, of which the last may be empty, and the open quote."""
    for quote in ("", "'", '"'):
        with suppress(ValueError):
            *words, last = shlex.split(f"{line}x{quote}")
            return [*words, last[:-1]], quote
    raise ValueError(line)


def _quoted(text: str, quote: str) -> str:
    """Escape text for bash, inside the quote that is open."""
    if quote == "'":
        return text.replace("'", "'\\''")
    if quote == '"':
        return re.sub(r'([$`"\\])', r"\\\1", text).replace("!", '"\\!"')
    return re.sub(r"([^\w@%+=:,./-])", r"\\\1", text)


def _printable_words(suggestions: Suggestions) -> Words:
    """Leave out the words with control characters, which can't be put on a line as text."""
    return {
        word: shorten(printable(description), MAX_DESCRIPTION)
        for word, description in suggestions.words.items()
        if printable(word) == word
    }


def _for_bash(app: Typer, completion_type: str, replaced: str, line: str) -> list[str]:
    """bash replaces only the end of a word with `=`, `:` or an open quote, and quotes nothing."""
    (_, *before, typed), quote = _split(line)
    suggestions = suggest(app, before, typed)
    words = _printable_words(suggestions)
    if completion_type == _BASH_LISTS and len(words) > 1 and any(words.values()):
        from ...util.tables import align, crop

        # Lines as wide as the terminal make bash list one candidate on each.
        width = shutil.get_terminal_size().columns - 1
        return ["described", *(crop(row, width).ljust(width) for row in align([*words.items()]))]
    replaced_words, _ = _split(quote + replaced)
    kept = len(typed) - len(replaced_words[-1])
    candidates = [(suggestions.prefix + word)[kept:] for word in words]
    return [suggestions.kind, *(_quoted(candidate, quote) for candidate in candidates)]


def _for_zsh(app: Typer, *line: str) -> list[str]:
    def escaped(text: str) -> str:
        return re.sub(r"([\\:])", r"\\\1", text)

    suggestions = suggest(app, line[:-1], line[-1].lstrip("'\""))
    words = _printable_words(suggestions)
    if not any(words.values()):
        return [suggestions.kind, *words]
    return ["described", *(":".join(map(escaped, filter(None, pair))) for pair in words.items())]


def _for_fish(app: Typer, *line: str) -> list[str]:
    suggestions = suggest(app, line[:-1], line[-1])
    words = _printable_words(suggestions).items()
    return [suggestions.kind, *(f"{suggestions.prefix}{word}\t{text}" for word, text in words)]


_SHELLS: dict[str, Callable[..., list[str]]] = {
    "bash": _for_bash,
    "zsh": _for_zsh,
    "fish": _for_fish,
}


def script(shell: str) -> str:
    """Return the script that makes a shell ask orch when Tab is pressed."""
    if shell not in _SHELLS:
        raise UsageError(
            f"There is no completion for {shorten(shell)!r}.{did_you_mean(shell, _SHELLS)} "
            f"Choose from: {', '.join(_SHELLS)}."
        )
    return Path(__file__).with_name(f"orch.{shell}").read_text(encoding="utf-8")


def answer(app: Typer, arguments: list[str]) -> None:
    """Print the answer to a shell's question, or nothing: an error would land in the prompt."""
    with suppress(Exception, KeyboardInterrupt):
        shell, *question = arguments
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            lines = _SHELLS[shell](app, *question)
        print("\n".join(lines), flush=True)
