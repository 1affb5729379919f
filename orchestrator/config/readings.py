"""What was read from the config folder, so that it is read once and a change to it can be noticed."""

import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ..experiment.config import MAX_FILE_BYTES, Loader, read_checked
from .fast.interpolations import Unsure

# Where libyaml and PyYAML's own parser may differ: tabs, other line breaks, tags, directives, and `?` in flow style.
_UNUSUAL = re.compile(r"[^ -~\n\xa1-\u2027]|(^|[\s,\[{])[!%]|(?<!\?)\?(?!\?\?)|\?{4}")


@functools.cache
def _on_libyaml(loader: Any) -> Any:
    def construct_mapping(self: Any, node: Any, deep: bool = False) -> Any:
        if len({key.value for key, _ in node.value}) < len(node.value):
            raise Unsure
        return yaml.constructor.SafeConstructor.construct_mapping(self, node, deep)

    tables = {
        name: getattr(loader, name) for name in ("yaml_implicit_resolvers", "yaml_constructors")
    }
    return type("QuickLoader", (Loader,), {**tables, "construct_mapping": construct_mapping})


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
        self._parsed: dict[str, Any] = {}
        self.used_resolvers = False
        """A resolver ran while Hydra composed, so the result may depend on any environment variable."""

    def ask(self, question: Callable[[str], Any], path: str) -> Any:
        if (question, path) not in self._answers:
            self._answers[question, path] = question(path)
        return self._answers[question, path]

    def watch_folder(self, path: str) -> None:
        self.ask(_names, path)

    def watch_file(self, path: str) -> None:
        self.ask(_content, path)

    def text(self, path: str) -> str:
        if path not in self._texts:
            self.watch_file(path)  # First, so that an edit in between counts as a change.
            self._texts[path] = read_checked(Path(path))
        return self._texts[path]

    def parsed(self, text: str, loader: Any) -> Any:
        """What OmegaConf's `loader` reads from the text, or None if it has to be asked. Nobody may change it."""
        if text not in self._parsed:
            is_usual = not _UNUSUAL.search(re.sub(r"(?m)^ *#.*", "", text))
            self._parsed[text] = yaml.load(text, Loader=_on_libyaml(loader)) if is_usual else None
        return self._parsed[text]

    def files(self) -> list[str]:
        return [
            path
            for (question, path), answer in self._answers.items()
            if question is _content and answer
        ]

    def still_hold(self) -> bool:
        return all(question(path) == answer for (question, path), answer in self._answers.items())
