"""The project's scripts and config files that a command uses, found by reading them.

A Python tells by itself what it imports, and takes that from the snapshot. No other language does.
So a file counts as used if the command names it, or a script that is used does.
"""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from .template import INTERPRETER, Template

MAX_SCRIPTS = 1000
MAX_READ_BYTES = 1 << 20

_SUFFIXES = r"sh|bash|zsh|ksh|fish|csh|sbatch|slurm|mk|awk|sed|[Rr]|Rmd|jl|p[lm]|rb|lua|tcl|m|sql"
_SCRIPT = re.compile(rf".*\.({_SUFFIXES}|[cm]?js|ts|php|ipynb)|(.*/)?[Mm]akefile", re.DOTALL)
_CONFIG = re.compile(r".*\.(ya?ml|toml|ini|cfg|conf|gin)|.*(conf|cfg).*\.json", re.DOTALL)
_IMPLIED_SUFFIXES = (".js", ".ts", ".lua", ".pm", ".rb", ".m")
"""Of the languages whose imports leave the suffix out."""
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_VARIABLE = re.compile(r"\$\{[^{}\n]*\}|\$\w+|\$\([^()\n]*\)")
_MENTION = re.compile(
    r"(?:(?P<output>(?:>|(?<!\S)(?:-o|--?out[\w-]*|--?save[\w-]*))[ =]*)"
    r"|(?P<sourced>(?<!\S)(?:source|\.) +))?"
    r"[\"']?(?P<path>[\w./*+@-]+(?:[\"'][./][\w./*+@-]+)?)"
)
_APPENDED = re.compile(r"(?:>>|\btee +(?:-a|--append) ) *((?:\$\([^()\n]*\)|[^\s;|&<>()])+)")
_ASSIGNED = re.compile(r"(?<!\S)(\w+)=((?:\$\([^()\n]*\)|[^\s;|&<>()])+)")
_LOOKS_AROUND = re.compile(
    r"dirname|BASH_SOURCE|\$\{0[%:]|realpath|readlink|__FILE__|__DIR__|__dir__|FindBin|--file="
    r"|(?<!\S)(source|\.|(ba)?sh) +\"?\$"
)
"""A script that finds files from its own path, or that runs one whose name can't be read off."""


def _text_of(path: Path) -> str:
    """A script without its comments. Empty for a compiled program."""
    with suppress(OSError), open(path, "rb") as file:
        content = file.read(MAX_READ_BYTES)
        return "" if b"\0" in content else _COMMENT.sub("", content.decode(errors="replace"))
    return ""


def _is_named_as_code(path: str) -> bool:
    return bool(_SCRIPT.fullmatch(path) or _CONFIG.fullmatch(path))


def _is_program(path: Path) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4).startswith((b"#!", b"\x7fELF"))
    return False


def _appended_in(text: str) -> Iterator[str]:
    """Patterns for the paths that a script appends to. Only a file's own name can be read off."""
    assigned = dict(_ASSIGNED.findall(text))
    for word in _APPENDED.findall(text):
        word = _VARIABLE.sub(lambda match: assigned.get(match[0].strip("${}"), "*"), word)
        name = os.path.basename(re.sub("[\"']", "", _VARIABLE.sub("*", word)))
        if name and not name.startswith("*"):
            yield from (name, f"*/{name}")


class Scripts:
    """The files that one XP's command uses, other than Python's.

    Args:
        template: The command.
        words: The XP's values.
        folder: Where the project's files are: the project, or a copy of it.
    """

    def __init__(self, template: Template, words: Mapping[str, str], folder: Path) -> None:
        self._template, self._folder = template, folder
        self.names: list[str] = []
        """Their paths in the project."""
        self._looks_around = False
        command = template.filled(template.script, words)
        self.appended = list(_appended_in(command))
        """Patterns for the paths that they append to."""
        self._add(self._named_in(command, set()))
        self._add(name for word in words.values() if len(word) < 1000 for name in self._files(word))
        for name in self.names:  # It grows meanwhile.
            text = "" if _CONFIG.fullmatch(name) else _text_of(folder / name)
            self.appended += _appended_in(text)
            self._looks_around |= bool(_LOOKS_AROUND.search(text))
            self._add(self._named_in(text, {os.path.dirname(name)}))

    @property
    def lone_script(self) -> str | None:
        """The word for the script that the command starts with, if that needs no other file.

        Its copy can then be run in its place, with the project itself as the working directory.
        """
        program, argument, *_ = [*self._template.first_command(), "", ""]
        word = argument if INTERPRETER.fullmatch(os.path.basename(program)) else program
        is_alone = self.names == [os.path.normpath(word)] and not self._looks_around
        is_path = "/" in word or word is argument
        is_plain = re.fullmatch(r"[\w.][\w./+-]*", word) and self._template.text.count(word) == 1
        return word if is_alone and is_path and is_plain else None

    @property
    def need_workspace(self) -> bool:
        """Whether they run as submitted only if the working directory has their copies."""
        return bool(self.names) and self.lone_script is None

    def _add(self, names: Iterator[str]) -> None:
        for name in names:
            if name not in self.names and len(self.names) < MAX_SCRIPTS:
                self.names.append(name)

    def _named_in(self, text: str, folders: set[str]) -> Iterator[str]:
        """The files that a text names, from the root, from `folders`, or from where it goes."""
        text = _VARIABLE.sub("*", text)
        starts = {"", *folders, *re.findall(r"\b(?:cd|pushd) +[\"']?([\w./-]+)", text)}
        mentions = {
            (re.sub("[\"']", "", match["path"]), bool(match["sourced"]))
            for match in _MENTION.finditer(text)
            if not match["output"]
        }
        for path, is_sourced in sorted(mentions):
            # A variable at the start mostly holds the script's own folder, or the root.
            path = "Makefile" if path == "make" else re.sub(r"^(\**/)+", "", path)
            for start in sorted(starts):
                yield from self._files(os.path.join(start, path), is_sourced)

    def _files(self, path: str, is_sourced: bool = False) -> Iterator[str]:
        """The scripts and config files that a relative path, perhaps with `*`, can mean."""
        path = os.path.normpath(path)
        if path.startswith(("/", "../")) or path.endswith(".py"):
            return
        if "*" in path:
            is_code = _is_named_as_code(path)
            names = sorted(glob.glob(path, root_dir=self._folder)) if is_code else []
        else:
            names = [path, *(path + suffix for suffix in _IMPLIED_SUFFIXES)]
        for name in names:
            file = self._folder / name
            if os.path.isfile(file) and (
                is_sourced or _is_named_as_code(name) or _is_program(file)
            ):
                yield name
