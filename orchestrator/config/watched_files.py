"""The config files and folders that were read, to read each once and to notice a change."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..experiment.config import MAX_FILE_BYTES, read_config_file
from ..experiment.expansion import ExpandedSize


def _content(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size, MAX_FILE_BYTES) + 1)
    except OSError:
        return None


def _listing(path: str) -> frozenset[str] | None:
    try:
        return frozenset(os.listdir(path))
    except OSError:
        return None


class WatchedFiles:
    """Remembers what the file system has answered, and can ask it all again.

    Contents are compared, not times: an edit can keep a file's size and fall within one clock tick.
    """

    def __init__(self) -> None:
        self._answers: dict[tuple[Callable[[str], Any], str], Any] = {}
        self._loaded: dict[str, tuple[str, Any]] = {}

    def _ask(self, question: Callable[[str], Any], path: str) -> Any:
        if (question, path) not in self._answers:
            self._answers[question, path] = question(path)
        return self._answers[question, path]

    def is_file(self, path: str) -> bool:
        return self._ask(os.path.isfile, path)

    def is_folder(self, path: str) -> bool:
        return self._ask(os.path.isdir, path)

    def watch_folder(self, path: str) -> None:
        self._ask(_listing, path)

    def watch_file(self, path: str) -> None:
        self._ask(_content, path)

    def load(self, path: str) -> tuple[str, Any]:
        """A config file's text and data, within orch's limits. The data must not be changed."""
        if path not in self._loaded:
            self.watch_file(path)  # First, so that an edit in between counts as a change.
            text, data = read_config_file(Path(path))
            if isinstance(data, dict):
                ExpandedSize(data)
            self._loaded[path] = text, data
        return self._loaded[path]

    def paths(self) -> list[str]:
        """The files that have been read, less the empty ones."""
        return [
            path
            for (question, path), content in self._answers.items()
            if question is _content and content
        ]

    def have_changed(self) -> bool:
        return any(question(path) != answer for (question, path), answer in self._answers.items())
