"""What was read from the config folder, so that it is read once and a change to it can be noticed."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .config import MAX_FILE_BYTES, read_checked


def _content(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES) + 1)
    except OSError:
        return None


def _names(path: str) -> frozenset[str] | None:
    try:
        return frozenset(os.listdir(path))
    except OSError:
        return None


class Readings:
    """Contents are compared, not times: an edit can keep a file's size and fall within one tick of its clock."""

    def __init__(self) -> None:
        self._answers: dict[tuple[Callable[[str], Any], str], Any] = {}
        self._texts: dict[str, str] = {}
        self.parsed: dict[str, Any] = {}
        """What each text holds."""
        self.used_resolvers = False
        """A resolver ran while Hydra composed, so the result may depend on any environment variable."""

    def ask(self, question: Callable[[str], Any], path: str) -> Any:
        if (question, path) not in self._answers:
            self._answers[question, path] = question(path)
        return self._answers[question, path]

    def watch_folder(self, path: str) -> None:
        self.ask(_names, path)

    def text(self, path: str) -> str:
        if path not in self._texts:
            self.ask(_content, path)  # First, so that an edit in between counts as a change.
            self._texts[path] = read_checked(Path(path))
        return self._texts[path]

    def still_hold(self) -> bool:
        return all(question(path) == answer for (question, path), answer in self._answers.items())
