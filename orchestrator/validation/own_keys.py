"""What `orch validate` can tell of the keys that only a user's own code gives a meaning."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from typing import Any

from ..config.composed import Composed
from ..config.overrides import chooses_option
from ..experiment.config import leaves
from ..project.paths import data_path
from ..project.project import Project
from ..text import shorten


def mistyped(project: Project, composed: Composed, checked: Collection[str]) -> Iterator[str]:
    """A problem for each text given in place of a number or a boolean, but for `checked` keys."""
    texts = {
        key: value
        for key, value in composed.delta
        if key not in checked and isinstance(value, str) and "${" not in value and value != "auto"
    }
    if not texts:
        return
    composer = project.composer()
    choices = [word for word in composed.overrides if chooses_option(word, composer.groups)]
    for key, default in leaves(composer.compose(choices).config):
        if key in texts and isinstance(default, int | float):
            kind = f"a number, as its default {default} is"
            if isinstance(default, bool):
                kind = "true or false"
            yield f"{key} is {shorten(texts[key])!r}, but must be {kind}."


def _is_meant_as_a_path(text: str, project: Project) -> bool:
    """Whether a data source is a path, and not a URL or a name such as `org/corpus-v1.1`."""
    if "://" in text:
        return False
    is_in_a_folder = "/" in text and os.path.isdir(project.root / text.partition("/")[0])
    return is_in_a_folder or bool(re.search(r"^~|\.[a-z][a-z0-9]{1,6}$", text))


def missing_data(project: Project, sources: Any) -> Iterator[str]:
    """A problem for each path under `datasource` that doesn't exist."""
    if not isinstance(sources, dict):
        return
    for split in ("train", "valid", "evaluate"):
        given = sources.get(split)
        for text in given if isinstance(given, list) else [given]:
            if not (isinstance(text, str) and _is_meant_as_a_path(text, project)):
                continue
            path = data_path(text, project.root, project.profile.paths)
            if not (os.path.exists(path) or next(glob.iglob(str(path), recursive=True), None)):
                yield f"datasource.{split}: there is no file or folder at {path}. Check the path."
