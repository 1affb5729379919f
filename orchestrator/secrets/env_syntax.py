"""Reading the variables of a `.env` file, in python-dotenv's format."""

import io
import os
import re
import stat
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..errors import UsageError
from ..text import shorten, some

MAX_BYTES = 100_000
"""For the file, and for one expanded value. Linux starts no program with a variable of 128 KiB."""
MAX_EXPANDED_BYTES = 500_000
"""For all values together. Linux starts no program whose variables and arguments pass 2 MiB."""
MAX_EXPANSIONS = 1000
"""In one value. python-dotenv's search for them takes quadratic time."""

JOB_VARIABLES = (
    r"((LOCAL|GROUP)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|(SLURMD|SUBMITIT|TORCHELASTIC|ORCH_JOB)_.*|ORCH_DOTENV"
    r"|SLURM_(JOB|STEP|ARRAY|NODE|NNODES|NTASKS|NPROCS|TASK|PROCID|LOCALID|CPUS|GPUS|RESTART).*"
)
_RESERVED = {
    r"PATH|PYTHONPATH|PYTHONHOME|LD_LIBRARY_PATH|LD_PRELOAD": (
        "is read when Python starts: set it in the shell"
    ),
    r"DORA_PACKAGE|DORA_MAIN_MODULE": "chooses the project: set it in the shell",
    JOB_VARIABLES: "describes a running job, which gets its own: remove it",
}
_UNREADABLE = "Write NAME=value, with the value in quotes if it has several lines"
_FOR_A_SHELL = (
    "Only a shell expands $NAME and $(command). Write ${NAME}, or put plain text in single quotes"
)


@dataclass(frozen=True)
class _Assignment:
    """One `NAME=value` of the file."""

    lines: str
    """Its line's number, or a range such as 3-4."""
    name: str | None
    """None if it can't be parsed."""
    value: str = ""
    is_single_quoted: bool = False


def read_variables(path: Path, real: dict[str, str]) -> tuple[dict[str, str | None], list[str]]:
    """The file's variables, expanded, and warnings about what was skipped.

    A value is None if only a shell can work it out, and `real`, the environment, has the result.
    That may be a secret all the same. Raises UsageError if the values expand past the limits.
    """
    content, problem = _content(path)
    if problem:
        return {}, [f"{path} is not loaded: {problem}"]
    values: dict[str, str | None] = {}
    known, skipped = dict(real), dict[str, list[str]]()
    room = MAX_EXPANDED_BYTES
    for assignment in _parse(content):
        name = assignment.name or ""
        if name == "PYTHONPATH" and _adds_nothing_to_the_path(assignment.value, path.parent):
            continue
        why = _why_skipped(assignment, known)
        if why is None:
            value = _expanded(path, assignment, known, room)
            room -= len(os.fsencode(value))
            if name == "ORCH_DIR" and value:  # The same folder, wherever the command is typed.
                value = os.path.join(path.parent, os.path.expanduser(value))
            values[name], known[name] = value, real.get(name, value)
        elif name not in real:  # Else the line would have lost anyway, or a shell has run it.
            skipped.setdefault(why, []).append(assignment.lines)
        elif why == _FOR_A_SHELL:
            values[name] = None
    return values, [
        f"{path}: {_lines_are(lines)} skipped. {why}." for why, lines in skipped.items()
    ]


def _lines_are(lines: list[str]) -> str:
    is_single = len(lines) == 1 and lines[0].isdigit()
    return f"line {lines[0]} is" if is_single else f"lines {some(lines)} are"


def _content(path: Path) -> tuple[bytes, str | None]:
    """The file's bytes, or why they can't be used. A missing file counts as empty."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # A folder of that name is a virtualenv.
            return b"", None
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        if not os.path.lexists(path):
            return b"", None
        return b"", f"{error.strerror}. Make it readable, or remove it."
    if len(content) > MAX_BYTES:
        return b"", f"it has over {MAX_BYTES:,} bytes. Give long values by a file's path."
    if b"\0" in content:
        return b"", "it is not UTF-8 text. Save it as UTF-8."
    return content, None


@lru_cache(maxsize=8)
def _parse(content: bytes) -> list[_Assignment]:
    """The file's assignments, and its lines that are neither that nor a comment."""
    if not content:
        return []
    from dotenv.parser import parse_stream

    # Bytes that are not UTF-8 reach the environment unchanged, as they would from a shell.
    stream = io.StringIO(os.fsdecode(content.removeprefix(b"\xef\xbb\xbf")), newline=None)
    assignments = []
    for name, value, (text, line), failed in parse_stream(stream):
        first = line + text.removesuffix(text.lstrip()).count("\n")
        last = first + text.strip().count("\n")
        lines = str(first) if first == last else f"{first}-{last}"
        is_bare_export = value is None and text.split()[:1] == ["export"]
        if name and value is not None and re.fullmatch(r"[^\W\d][\w.-]*", name):
            is_single_quoted = text.partition("=")[2].lstrip().startswith("'")
            assignments.append(_Assignment(lines, name, value, is_single_quoted))
        elif failed or (name and not is_bare_export):
            assignments.append(_Assignment(lines, None))
    return assignments


def _why_skipped(assignment: _Assignment, known: dict[str, str]) -> str | None:
    """Why an assignment can't be used, or None if it can."""
    if assignment.name is None:
        return _UNREADABLE
    for pattern, why in _RESERVED.items():
        if re.fullmatch(pattern, assignment.name):
            return f"{assignment.name} {why}"
    if assignment.is_single_quoted:
        return None
    # python-dotenv would take `$HOME/data` as it is written. `pa$word` names no variable.
    value = assignment.value
    has_variable = any(name in known for name in re.findall(r"\$([A-Za-z_]\w+)", value))
    has_command = ")" in value.partition("$(")[2][1:] or re.fullmatch("`.+`", value)
    return _FOR_A_SHELL if has_variable or has_command else None


def _adds_nothing_to_the_path(folders: str, root: Path) -> bool:
    """Whether a PYTHONPATH, such as an editor's, names only what orch imports from anyway."""
    relative = re.sub(r"\$\{?(PYTHONPATH|PWD|workspaceFolder)\b\}?", ".", folders)
    return {root / folder for folder in relative.split(os.pathsep)} <= {root, root / "src"}


def _expanded(path: Path, assignment: _Assignment, known: dict[str, str], room: int) -> str:
    """The value with each `${NAME}` filled in, if it fits. A few lines could fill any memory."""
    from dotenv.variables import parse_variables

    if assignment.value.count("${") > MAX_EXPANSIONS:
        excess = f"expands more than {MAX_EXPANSIONS:,} variables"
    else:
        parts = [part.resolve(known) for part in parse_variables(assignment.value)]
        size = sum(len(os.fsencode(part)) for part in parts)
        if size <= min(MAX_BYTES, room):
            return "".join(parts)
        if size > MAX_BYTES:
            excess = f"expands to {size:,} bytes, and a value can have {MAX_BYTES:,}"
        else:
            excess = f"takes the expanded values past {MAX_EXPANDED_BYTES:,} bytes in all"
    raise UsageError(
        f"{path} can't be loaded: {shorten(assignment.name or '')}, at line {assignment.lines}, "
        f"{excess}. Shorten it, or give a long value by a file's path."
    )
