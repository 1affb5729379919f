"""Remembering what a Dora project's code has answered, since importing it costs seconds for torch.

A record holds the answers, and the questions whose answers they depend on. It is believed only
while those are all the same. Records are private files in the user's cache folder. Each is complete
by itself and replaced whole, so any number of commands can write them, and anyone can delete them.
"""

import hashlib
import marshal
import os
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..secrets import envfile, holds_credential
from ..states.staleness.cache import cache_folder
from ..text import masked, say
from .dependencies import Dependencies

if TYPE_CHECKING:
    from .observer import Observer

SWITCH = "ORCH_REMEMBER"
"""The variable that, set to 0, has nothing remembered, and set to `why`, says what prevents it."""
MAX_AGE_SECONDS = 30 * 86400
_READ_BY_ORCH = ("ORCH_", "SBATCH_", "SLURM_", "RAY_")
_CHECKSUM_BYTES = 32

Answers = dict[str, Any]


def is_plain(value: Any) -> bool:
    """Whether a value comes back from a record just as it is."""
    if type(value) is dict:
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if type(value) in (list, tuple):
        return all(map(is_plain, value))
    return value is None or type(value) in (bool, int, float, str, bytes)


def is_command() -> bool:
    """Whether this process is the `orch` command. In any other, unseen code has run before."""
    script = getattr(sys.modules["__main__"], "__file__", None) or ""
    return Path(script).name == "orch" or Path(script) == Path(__file__).parents[1] / "__main__.py"


def _read(path: Path) -> Any:
    """A record's content. None if it is missing, damaged, or may be someone else's work."""
    with suppress(OSError, ValueError, EOFError, TypeError), open(path, "rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.geteuid() and not status.st_mode & 0o022:
            checksum, data = file.read(_CHECKSUM_BYTES), file.read()
            return marshal.loads(data) if hashlib.sha256(data).digest() == checksum else None
    return None


def _write(path: Path, content: Any) -> None:
    data = marshal.dumps(content)
    draft = path.with_name(f"{os.urandom(8).hex()}.tmp")
    path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.parent.mkdir(0o700, exist_ok=True)
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(hashlib.sha256(data).digest() + data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    for other in path.parent.iterdir():
        if time.time() - other.stat().st_mtime > MAX_AGE_SECONDS:
            other.unlink()


class ProjectMemory:
    """The records of one project, for one user, machine, Python and working folder.

    Args:
        root: The project's folder.
        module: The name of the module that has `main`.
        package: The folder of that module's top package.
        is_wanted: If false, it recalls, watches and keeps nothing.
    """

    def __init__(self, root: Path, module: str, package: Path, is_wanted: bool = True) -> None:
        self._root, self._package = root, package
        self.is_on = is_wanted and os.environ.get(SWITCH) != "0" and is_command()
        envfile.load(root)
        self._dependencies = Dependencies(envfile.environment())
        place = (os.geteuid(), socket.gethostname(), os.path.realpath("."), str(root), module)
        self._place = (*place, sys.executable, sys.version, sys.flags, list(sys.path))

    def _path(self, subject: object) -> Path:
        name = hashlib.sha256(ascii((self._place, subject)).encode()).hexdigest()[:32]
        return cache_folder() / "dora" / name

    def recall(self, subject: object, builds_on_it: bool = False) -> Answers | None:
        """The answers that were kept about a subject, if all that they depend on is unchanged.

        Args:
            subject: Tells the project's records apart.
            builds_on_it: What is kept later depends on the same.
        """
        record = _read(self._path(subject)) if self.is_on else None
        if record is None:
            return None
        with suppress(AttributeError, TypeError, ValueError):  # It is of another release of orch.
            questions, digest, answers = record
            if self._dependencies.digest(questions) == digest:
                if builds_on_it:
                    self._dependencies.questions.update(dict.fromkeys(questions))
                return answers
        return None

    @cached_property
    def _observer(self) -> "Observer":
        from .observer import Observer  # It imports Hydra, as the project's code is about to.

        self._dependencies.add("stamp", sys.executable)
        self._dependencies.add("content", str(self._root / envfile.NAME))
        self._dependencies.add("secrets")
        self._dependencies.add("variable", "CUDA_VISIBLE_DEVICES")  # Compiled code reads it.
        return Observer(self._dependencies, str(self._package))

    @contextmanager
    def watching(self, is_composing: bool = False, is_importing: bool = False) -> Iterator[None]:
        """Note what the code in the block depends on.

        Args:
            is_composing: It runs none of the project's code but resolvers.
            is_importing: It imports the module of `main`.
        """
        if not self.is_on:
            yield
            return
        from .observer import Depth

        calls = self._observer.calls
        before, calls.is_importing = calls.is_importing, is_importing
        try:
            with self._observer.watching(Depth.READS if is_composing else Depth.CALLS):
                yield
        finally:
            calls.is_importing = before

    def give_up(self, why: str) -> None:
        """Watch and keep nothing more."""
        if self.is_on and os.environ.get(SWITCH) == "why":
            say(f"note: The project will be imported again next time, since {why}.")
        self.is_on = False

    def _objection(self, answers: Answers) -> str | None:
        """Why these answers must not be kept, if there is a reason."""
        self._observer.calls.conclude()
        if doubt := self._observer.doubt:
            return doubt
        if not is_plain(answers):
            return "a config holds more than numbers and text"
        text = repr((answers, list(self._dependencies.questions)))
        if masked(text) != text or holds_credential(ascii(answers).encode()):
            return "a value holds a secret"
        before, now = self._dependencies.environment, envfile.environment()
        for name, _ in before.items() ^ now.items():
            if name.startswith(_READ_BY_ORCH) or f"env:{name}" in text.replace(" ", ""):
                return f"it sets {name}"
        self._observer.note_modules()
        return "what it has read has changed since" if self._dependencies.have_changed() else None

    def keep(self, subject: object, answers: Answers) -> None:
        """Store answers with all that has been depended on so far, unless there is any doubt."""
        if self.is_on and (objection := self._objection(answers)):
            self.give_up(objection)
        if self.is_on:
            questions = list(self._dependencies.questions)
            with suppress(OSError):  # The cache folder may be full, or not the user's.
                record = (questions, self._dependencies.digest(questions), answers)
                _write(self._path(subject), record)

    def forget(self, subject: object) -> None:
        with suppress(OSError):
            self._path(subject).unlink()
