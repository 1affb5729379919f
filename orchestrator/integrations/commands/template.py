"""A command's template, and the bash script that it stands for.

No value is ever written into the script. Each placeholder becomes a reference to a variable, quoted
as its place needs, so the shell never reads a value as code.
"""

import os
import re
import shlex
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import dropwhile, takewhile

from ...errors import UsageError
from ...experiment.edges import XP_PATH
from ...text import shorten

OF_THE_XP = ("folder", "sig")
"""The placeholders that orch fills in."""
NAME = r"[^\W\d][\w-]*(?:\.[\w-]+)*"
MAX_BYTES = 100_000
"""Linux takes no argument and no variable of more than 128 kB."""

SHELL = re.compile(r"(ba|da|z|k)?sh")
INTERPRETER = re.compile(rf"{SHELL.pattern}|python[\d.]*|torchrun|Rscript|julia|perl|ruby|node")
"""The programs whose first argument is a script."""

_ASSIGNMENT = re.compile(r"(?!PATH=)[A-Za-z_]\w*=")
_REFERENCE = re.compile(r"\$\{(ORCH_WORD_\d+)\}")
_TOKEN = re.compile(
    rf"(?P<escaped>\{{\{{{NAME}\}}\}})"
    rf"|\{{(?P<name>{NAME})\}}"
    rf"|(?P<xp>{XP_PATH.pattern})"
    r"|(?P<path>(?<![^\s\"'=(;|&<])[\w./][\w./+-]*)"
    r"|\$\{|\$\(|\$'|<<<|<<|\{\{|.",
    re.DOTALL,
)
_QUOTING = {"'": "'\"{}\"'", "$'": "'\"{}\"$'", '"': "{}"}
"""How a variable is put in as part of one word, by the quotes that are open there."""


def search_path() -> str:
    """The PATH of a command. What is installed beside orch is found even if that isn't active."""
    return os.pathsep.join([os.environ.get("PATH", os.defpath), os.path.dirname(sys.executable)])


@dataclass
class _Quotes:
    """Follows which quotes are open, as the script is written piece by piece."""

    opened: list[str] = field(default_factory=list)
    has_here_document: bool = False
    _previous: str = " "

    @property
    def innermost(self) -> str:
        return self.opened[-1] if self.opened else ""

    def feed(self, piece: str) -> None:
        inside, previous, self._previous = self.innermost, self._previous, piece
        if previous == "\\" and inside not in ("'", "#"):
            self._previous = "escaped"
        elif piece[-1] == {"$'": "'", "$(": ")", "(": ")", "#": "\n"}.get(inside, inside):
            self.opened.pop()
        elif inside == '"':
            self.opened += [piece] if piece in ("$(", "`") else []
        elif inside not in ("'", "$'", "#"):
            is_comment = piece == "#" and previous.isspace()
            if is_comment or piece in ("'", "$'", '"', "$(", "(", "`"):
                self.opened.append(piece)
            self.has_here_document |= piece == "<<" and "(" not in self.opened

    @property
    def is_escaping(self) -> bool:
        return self._previous == "\\" and self.innermost != "'"


class Template:
    """A parsed template.

    Args:
        text: The template.
        paths: Words that are to be filled in like placeholders, wherever the template has them.

    Raises:
        UsageError: If a value couldn't be filled in.
    """

    def __init__(self, text: str, paths: Collection[str] = ()) -> None:
        self.text = text
        self.names: list[str] = []
        """The names of its placeholders, in order."""
        self._variables: dict[str, str] = {}
        self._pieces: list[str] = []
        self._quotes = _Quotes()
        self._braces: list[str] = []
        self._check_text()
        position = 0
        while match := _TOKEN.match(text, position):
            position = self._read(match, paths)
        self.script = "".join(self._pieces)

    @property
    def keys(self) -> list[str]:
        """The names that each XP must give a value."""
        return [name for name in self.names if name not in OF_THE_XP]

    def variables(self, words: Mapping[str, str], paths: Mapping[str, str]) -> dict[str, str]:
        """The variables that the script reads, given the text for each name and for each path."""
        texts = {**paths, **{f"{{{name}}}": word for name, word in words.items()}}
        return {variable: texts[written] for written, variable in self._variables.items()}

    def filled(self, word: str, words: Mapping[str, str]) -> str:
        """A word of the script, with the values that are known in place of their variables."""
        known = {
            variable: words[written[1:-1]]
            for written, variable in self._variables.items()
            if written[1:-1] in words
        }
        return _REFERENCE.sub(lambda match: known.get(match[1], match[0]), word)

    def first_command(self) -> list[str]:
        """The words of the script's first command. Empty unless that is a plain one."""
        line = self.script.partition("\n")[0].removesuffix("\\")
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        try:
            words = list(dropwhile(_ASSIGNMENT.match, lexer))
        except ValueError:  # A quote goes on in the next line.
            return []
        defines_function = words[1:2] in (["("], ["()"])
        if defines_function or re.match(r"\w+=[^`]*`", line):
            return []
        return list(takewhile(lambda word: not re.fullmatch(r"[();<>|&]+", word), words))

    def _check_text(self) -> None:
        if not self.text.strip():
            raise UsageError('The command is empty. Give one such as "python run.py --lr {lr}".')
        check_word(self.text, "The command")

    def _read(self, match: re.Match[str], paths: Collection[str]) -> int:
        """Add a token to the script, and return where the next one begins."""
        token, end = match[0], match.end()
        if self._quotes.innermost == "#" or (self._quotes.is_escaping and token[0] == "{"):
            token, end = token[0], match.start() + 1
        elif match["name"]:
            self.names += [] if match["name"] in self.names else [match["name"]]
            self._refer_to(token)
            return end
        elif match["xp"] or (match["path"] in paths and not self._quotes.has_here_document):
            self._refer_to(token)
            return end
        elif match["escaped"]:
            token = token[1:-1]
        elif token in ("{", "${", "{{"):
            self._braces.append(token)
            token = token.replace("{{", "{")
        elif token == "}" and self._braces:
            is_doubled = self._braces.pop() == "{{" and self.text.startswith("}", end)
            end += is_doubled
        self._pieces.append(token)
        self._quotes.feed(token)
        return end

    def _refer_to(self, written: str) -> None:
        if self._quotes.has_here_document:
            raise UsageError(
                f"The command has {written} after <<, where orch can't keep a value apart from the "
                f"text. Set a variable first, as in x={written}, and write $x there."
            )
        variable = self._variables.setdefault(written, f"ORCH_WORD_{len(self._variables)}")
        quoting = _QUOTING.get(self._quotes.innermost, '"{}"')
        self._pieces.append(quoting.format(f"${{{variable}}}"))
        self._quotes.feed("word")


def check_word(text: str, what: str) -> None:
    """Refuse a text that can't be passed to a program. `what` names it in the error."""
    if re.search("[\0\ud800-\udfff]", text):
        raise UsageError(
            f"{what}, {shorten(text, 40)!r}, holds a NUL or is not valid UTF-8. Retype it, or put "
            "it in a file and pass that."
        )
    if len(text.encode()) > MAX_BYTES:
        raise UsageError(
            f"{what} has {len(text.encode()):,} bytes; the limit is {MAX_BYTES:,}. "
            "Put it in a file and pass that."
        )
