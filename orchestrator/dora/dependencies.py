"""What an answer of the project's code depends on, as questions that can be asked again cheaply."""

import hashlib
import os
import re
import stat
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ..secrets import masks
from ..util import records

Question = tuple[str, str]
"""The name of one of the methods below, and what it is asked about."""

MAX_CONTENT_BYTES = 1 << 22
"""A larger file is known by its size and times."""
OF_SESSION = re.compile(
    r"(_|OLDPWD|SHLVL|DISPLAY|COLUMNS|LINES|STY|WINDOW|WINDOWID|ORCH_REMEMBER)$"
    r"|SSH_|TERM|TMUX|XDG_SESSION_|VSCODE_"
)
"""The variables that differ between a user's terminals. They count only if asked for by name."""
METADATA = "-info"
"""Stands for a module's name in a question about a folder's installed packages."""


class Dependencies:
    """The questions that count. Each is answered once, before the code gets to ask it itself.

    Args:
        environment: The variables as they were before any of the project's code ran.
    """

    def __init__(self, environment: dict[str, str]) -> None:
        self.environment = environment
        self.questions: dict[Question, None] = {}
        self._answers: dict[Question, Any] = {}
        self._names_by_stem: dict[str, dict[str, list[str]]] = {}

    def answer(self, question: Question) -> Any:
        if question not in self._answers:
            method, subject = question
            try:
                self._answers[question] = getattr(self, method)(subject)
            except (OSError, ValueError) as error:
                self._answers[question] = type(error).__name__
        return self._answers[question]

    def add(self, method: str, subject: str = "") -> Any:
        """Make a question count, and return its answer."""
        self.questions[method, subject] = None
        return self.answer((method, subject))

    def digest(self, questions: Iterable[Question]) -> str:
        """One digest of all the answers, from which no single one can be read."""
        return hashlib.sha256(ascii(list(map(self.answer, questions))).encode()).hexdigest()

    def have_changed(self) -> bool:
        """Whether any answer is another by now."""
        now = Dependencies(self.environment)
        return now.digest(self.questions) != self.digest(self.questions)

    # The questions.

    def stamp(self, path: str) -> Any:
        """Without the time of change, which moves whenever an installer makes a hard link."""
        status = os.stat(path)
        return status.st_size, status.st_mtime_ns, status.st_ino

    def content(self, path: str) -> Any:
        """A file's bytes, since an edit can keep its size and fall within one tick of the clock."""
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            return stat.S_IFMT(status.st_mode)
        if status.st_size > MAX_CONTENT_BYTES:
            return self.stamp(path), status.st_ctime_ns
        return hashlib.sha256(records.read_bytes(path)).digest()

    def kind(self, path: str) -> Any:
        """What a path is, where it leads, and who may use it."""
        target = os.readlink(path) if stat.S_ISLNK(os.lstat(path).st_mode) else None
        return target, os.path.exists(path) and os.stat(path).st_mode

    def listing(self, folder: str) -> Any:
        with os.scandir(folder) as entries:
            kinds = [(entry.name, entry.is_dir()) for entry in entries]
        return sorted(kind for kind in kinds if kind[0] != "__pycache__")

    def module(self, path: str) -> Any:
        """What could be imported under this path, which has no suffix."""
        folder, _, stem = path.rpartition("/")
        if folder not in self._names_by_stem:
            by_stem = self._names_by_stem[folder] = defaultdict(list)
            for name in sorted(os.listdir(folder or "/") if os.path.isdir(folder or "/") else []):
                by_stem[METADATA if name.endswith(METADATA) else name.partition(".")[0]] += [name]
        return self._names_by_stem[folder][stem]

    def variable(self, name: str) -> Any:
        return self.environment.get(name)

    def variables(self, _: str) -> Any:
        """All of them, for code that goes through them, as some of torch's imports do."""
        return sorted(pair for pair in self.environment.items() if not OF_SESSION.match(pair[0]))

    def secrets(self, _: str) -> Any:
        """What counts as a secret, which decides how an override is written."""
        return sorted(masks().items())

    def arguments(self, _: str) -> Any:
        return list(sys.argv)
