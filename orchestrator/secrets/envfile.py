"""Loading a project's `.env` into the environment.

The variables that came from the file are listed in the environment itself. So a later call, a child process and a job
can all tell them from the real ones, which win.
"""

import io
import json
import os
import re
import stat
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from ..errors import UsageError
from ..text import say, shorten, some
from . import known as known_secrets

NAME = ".env"
MAX_BYTES = 100_000
"""Linux starts no program that has a variable of 128 KiB. It is the most for the file, and for one expanded value."""
MAX_EXPANDED_BYTES = 500_000
"""For all values together. Linux starts no program whose variables and arguments pass 2 MiB."""
MAX_EXPANSIONS = 1000
"""In one value. python-dotenv's search for them takes quadratic time."""

_LOADED = "ORCH_DOTENV"
_OF_A_JOB = (
    r"((LOCAL|GROUP)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|(SLURMD|SUBMITIT|TORCHELASTIC|ORCH_JOB)_.*|ORCH_DOTENV"
    r"|SLURM_(JOB|STEP|ARRAY|NODE|NNODES|NTASKS|NPROCS|TASK|PROCID|LOCALID|CPUS|GPUS|RESTART).*"
)
_RESERVED = (
    (
        r"PATH|PYTHONPATH|PYTHONHOME|LD_LIBRARY_PATH|LD_PRELOAD",
        "is read when Python starts: set it in the shell",
    ),
    (r"DORA_PACKAGE|DORA_MAIN_MODULE", "chooses the project: set it in the shell"),
    (_OF_A_JOB, "describes a running job, which gets its own: remove it"),
)
_UNREADABLE = "Write NAME=value, with the value in quotes if it has several lines"
_FOR_A_SHELL = (
    "Only a shell expands $NAME and $(command). Write ${NAME}, or put plain text in single quotes"
)

_lock = threading.RLock()
_warned: set[str] = set()
_kept: dict[str, str] = {}
"""The variables of the attempt that this process runs."""


@dataclass(frozen=True)
class _Entry:
    lines: str
    name: str | None
    """None if it can't be parsed."""
    value: str = ""
    is_single_quoted: bool = False


def describes_a_job(name: str) -> bool:
    """Whether each running job has its own value of this variable, as of RANK or SLURM_JOB_ID."""
    return bool(re.fullmatch(_OF_A_JOB, name))


@lru_cache(maxsize=8)
def _parse(content: bytes) -> list[_Entry]:
    from dotenv.parser import parse_stream

    entries = []
    # Bytes that are not UTF-8 reach the environment unchanged, as they would from a shell.
    for key, value, (text, line), failed in parse_stream(
        io.StringIO(os.fsdecode(content.removeprefix(b"\xef\xbb\xbf")), newline=None)
    ):
        first = line + text[: len(text) - len(text.lstrip())].count("\n")
        more = text.strip().count("\n")
        lines = f"{first}-{first + more}" if more else str(first)
        if key and value is not None and re.fullmatch(r"[^\W\d][\w.-]*", key):
            entries.append(
                _Entry(lines, key, value, text.partition("=")[2].lstrip().startswith("'"))
            )
        elif failed or (key and not (value is None and text.split()[0] == "export")):
            entries.append(_Entry(lines, None))
    return entries


def _entries(path: Path, problems: list[str]) -> list[_Entry]:
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):  # A folder of that name is a virtualenv.
            return []
        with open(path, "rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        if os.path.lexists(path):
            problems.append(
                f"{path} is not loaded: {error.strerror}. Make it readable, or remove it."
            )
        return []
    if len(content) > MAX_BYTES:
        problems.append(
            f"{path} is not loaded: it has over {MAX_BYTES:,} bytes. Give long values by a file's path."
        )
    elif b"\0" in content:
        problems.append(f"{path} is not loaded: it is not UTF-8 text. Save it as UTF-8.")
    else:
        return _parse(content)
    return []


def _is_for_a_shell(entry: _Entry, known: dict[str, str]) -> bool:
    """python-dotenv would take `$HOME/data` as it is written. `pa$word` names no variable, and is plain text."""
    names = re.findall(r"\$([A-Za-z_]\w+)", entry.value)
    has_command = ")" in entry.value.partition("$(")[2][1:] or re.fullmatch("`.+`", entry.value)
    return not entry.is_single_quoted and bool(has_command or any(name in known for name in names))


def _is_on_the_path(folders: str, root: Path) -> bool:
    """An editor's PYTHONPATH often names only what orch imports a project from anyway."""
    own = re.sub(r"\$\{?(PYTHONPATH|PWD|workspaceFolder)\b\}?", ".", folders)
    return {root / folder for folder in own.split(os.pathsep)} <= {root, root / "src"}


def _expanded(path: Path, entry: _Entry, known: dict[str, str], room: int) -> str:
    """The value with each `${NAME}` filled in, if it fits. A few lines that repeat each other fill any memory."""
    from dotenv.variables import parse_variables

    if entry.value.count("${") > MAX_EXPANSIONS:
        excess = f"expands more than {MAX_EXPANSIONS:,} variables"
    else:
        parts = [part.resolve(known) for part in parse_variables(entry.value)]
        size = sum(len(os.fsencode(part)) for part in parts)
        if size <= min(MAX_BYTES, room):
            return "".join(parts)
        if size > MAX_BYTES:
            excess = f"expands to {size:,} bytes, and a value can have {MAX_BYTES:,}"
        else:
            excess = f"takes the expanded values past {MAX_EXPANDED_BYTES:,} bytes in all"
    raise UsageError(
        f"{path} can't be loaded: {shorten(entry.name or '')}, at line {entry.lines}, {excess}. "
        "Shorten it, or give a long value by a file's path."
    )


def _values(path: Path, real: dict[str, str], problems: list[str]) -> dict[str, str | None]:
    """None for a variable whose line is skipped, which is a secret all the same if a shell has set it."""
    values: dict[str, str | None] = {}
    known, skipped = dict(real), dict[str, list[str]]()
    room = MAX_EXPANDED_BYTES
    for entry in _entries(path, problems):
        if (name := entry.name) is None:
            skipped.setdefault(_UNREADABLE, []).append(entry.lines)
            continue
        reserved = next(
            (f"{name} {why}" for pattern, why in _RESERVED if re.fullmatch(pattern, name)), None
        )
        if reserved or _is_for_a_shell(entry, known):
            if name == "PYTHONPATH" and _is_on_the_path(entry.value, path.parent):
                continue
            if name not in real:  # Else the line would have lost anyway, or a shell has run it.
                skipped.setdefault(reserved or _FOR_A_SHELL, []).append(entry.lines)
            elif not reserved:
                values[name] = None
            continue
        value = _expanded(path, entry, known, room)
        room -= len(os.fsencode(value))
        if (
            name == "ORCH_DIR" and value
        ):  # The same folder, wherever in the project the command is typed.
            value = os.path.join(path.parent, os.path.expanduser(value))
        values[name], known[name] = value, real.get(name, value)
    for why, lines in skipped.items():
        which = (
            f"line {lines[0]} is"
            if lines[0].isdigit() and len(lines) == 1
            else f"lines {some(lines)} are"
        )
        problems.append(f"{path}: {which} skipped. {why}.")
    return values


def _check(value: str) -> int:
    """Enough to notice that a value has been replaced, and too little to confirm a guess of it."""
    return zlib.crc32(os.fsencode(value)) & 0xFFFF


def _loaded() -> tuple[str | None, dict[str, str]]:
    """The project whose file is in the environment, and those of its variables that nobody has set since."""
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        root, checks = json.loads(os.environ[_LOADED])
        present = {name: os.environ[name] for name in checks.keys() & os.environ.keys()}
        return root, {
            name: value for name, value in present.items() if _check(value) == checks[name]
        }
    return None, {}


def load(root: Path, for_job: bool = False) -> None:
    """Put the project's variables into the environment, in place of those from any earlier call."""
    path = root / NAME
    with _lock:
        if _LOADED not in os.environ and not _kept and not os.path.lexists(path):
            return known_secrets.protect([], root)
        before = _loaded()[1]
        real = {name: value for name, value in os.environ.items() if name not in before}
        problems: list[str] = []
        try:
            values = _values(path, real, problems)
        except UsageError as error:
            if not (for_job or _kept or any(name.startswith("ORCH_JOB_") for name in real)):
                raise
            values, problems = (
                {},
                [str(error)],
            )  # A job has its values, and outlives a later slip in the file.
        written = [(name, value) for name, value in values.items() if value is not None]
        given = {name: value for name, value in written if name not in real}
        given |= {name: value for name, value in _kept.items() if name in before}
        for name in before.keys() - given.keys():
            del os.environ[name]
        os.environ.update(
            {name: value for name, value in given.items() if os.environ.get(name) != value}
        )
        if given:
            os.environ[_LOADED] = json.dumps(
                [str(root), {name: _check(given[name]) for name in sorted(given)}]
            )
        else:
            os.environ.pop(_LOADED, None)
        names = sorted({*given, *values} & os.environ.keys())
        known_secrets.protect(
            [*((name, os.environ[name]) for name in names), *written, *_kept.items()], root
        )
        for problem in problems:
            if problem not in _warned:
                _warned.add(problem)
                say(f"warning: {problem}")


def environment() -> dict[str, str]:
    """A copy of `os.environ`, which another thread's call may be loading the file into."""
    with _lock:
        return dict(os.environ)


def load_for_job(root: Path) -> None:
    """A job keeps the values that it was submitted with, which its signature may depend on. The file adds the rest."""
    with _lock:
        source, inherited = _loaded()
        _kept.update(inherited if source == str(root) else {})
        load(root, for_job=True)
        _keep()


def _keep() -> None:
    _kept.update(
        {name: os.environ[name] for name in known_secrets.names_in_file() & os.environ.keys()}
    )
    _kept.pop("ORCH_DIR", None)  # Another project's XPs are where its own file says.


@contextmanager
def keeping() -> Iterator[None]:
    """While an attempt runs, neither an edit of the file nor a call on another project changes its variables."""
    before = dict(_kept)
    with _lock:
        _keep()
    try:
        yield
    finally:
        with _lock:
            _kept.clear()
            _kept.update(before)


def identity(path: Path | str) -> tuple[int, int] | None:
    """A file's device and inode, by which `.env` is known behind a link."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return status.st_dev, status.st_ino
    return None
