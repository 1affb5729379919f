"""Loading a project's `.env` into the environment.

The variables that came from the file are listed in the environment itself. So a later call, a child
process and a job can all tell them from the real ones, which win.
"""

import json
import os
import re
import stat
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import UsageError
from ..text import masked, say
from . import known, rule
from .env_syntax import JOB_VARIABLES, read_variables

NAME = ".env"

_LOADED = "ORCH_DOTENV"
"""The variable with the project's root, and a checksum of each value that its file gave."""
_lock = threading.RLock()
_warned: set[str] = set()
_kept: dict[str, str] = {}
"""The variables of the attempt that this process runs."""


def describes_a_job(name: str) -> bool:
    """Whether each running job has its own value of this variable, as of RANK or SLURM_JOB_ID."""
    return bool(re.fullmatch(JOB_VARIABLES, name))


def _checksum(value: str) -> int:
    """Enough to notice that a value has been replaced, and too little to confirm a guess of it."""
    return zlib.crc32(os.fsencode(value)) & 0xFFFF


def _loaded() -> tuple[str | None, dict[str, str]]:
    """The project whose file is loaded, and those of its variables that nobody has set since."""
    with suppress(KeyError, ValueError, TypeError, AttributeError):
        root, checksums = json.loads(os.environ[_LOADED])
        return root, {
            name: os.environ[name]
            for name, checksum in checksums.items()
            if name in os.environ and _checksum(os.environ[name]) == checksum
        }
    return None, {}


def _replace_loaded(old: dict[str, str], new: dict[str, str], root: Path) -> None:
    """Swap the variables that came from a file for new ones, and list those in _LOADED."""
    for name in old.keys() - new.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in new.items() if os.environ.get(name) != value})
    if new:
        checksums = {name: _checksum(new[name]) for name in sorted(new)}
        os.environ[_LOADED] = json.dumps([str(root), checksums])
    else:
        os.environ.pop(_LOADED, None)


def load(root: Path, for_job: bool = False) -> None:
    """Put the project's variables into the environment, in place of those from any earlier call.

    From then on, this process hides the secrets among them and in the real environment.
    """
    path = root / NAME
    with _lock:
        if _LOADED not in os.environ and not _kept and not os.path.lexists(path):
            known.protect([], root)
            return
        _, before = _loaded()
        real = {name: value for name, value in os.environ.items() if name not in before}
        try:
            values, problems = read_variables(path, real)
        except UsageError as error:
            # A job has its values already, and outlives a later slip in the file.
            is_job = for_job or _kept or any(name.startswith("ORCH_JOB_") for name in real)
            if not is_job:
                raise
            values, problems = {}, [str(error)]
        written = {name: value for name, value in values.items() if value is not None}
        given = {name: value for name, value in written.items() if name not in real}
        given |= {name: value for name, value in _kept.items() if name in before}
        _replace_loaded(before, given, root)
        names = sorted({*given, *values} & os.environ.keys())
        present = [(name, os.environ[name]) for name in names]
        known.protect([*present, *written.items(), *_kept.items()], root)
        for problem in problems:
            if problem not in _warned:
                _warned.add(problem)
                say(f"warning: {problem}")


def environment() -> dict[str, str]:
    """A copy of `os.environ`, which another thread may be loading the file into."""
    with _lock:
        return dict(os.environ)


def without_secrets(variables: dict[str, str]) -> dict[str, str]:
    """Those of the variables that may be stored: none of `.env`, and none that may be a secret."""
    return {
        name: value
        for name, value in variables.items()
        if name not in known.names_in_file()
        and not rule.is_credential(name, value)
        and masked(value) == value
        and not known.holds_credential(os.fsencode(f"{name}={value}"))
    }


def load_for_job(root: Path) -> None:
    """Add the file's variables to those that a job was submitted with, which stay as they are.

    The job's signature may depend on them.
    """
    with _lock:
        source, inherited = _loaded()
        if source == str(root):
            _kept.update(inherited)
        load(root, for_job=True)
        _keep()


def _keep() -> None:
    _kept.update({name: os.environ[name] for name in known.names_in_file() & os.environ.keys()})
    _kept.pop("ORCH_DIR", None)  # Another project's XPs are where its own file says.


@contextmanager
def keeping() -> Iterator[None]:
    """Keep an attempt's variables, though the file is edited or another project's is loaded."""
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
    """A regular file's device and inode, by which `.env` is known behind a link."""
    with suppress(OSError):
        status = os.stat(path)
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None
