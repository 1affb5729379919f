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
    """Text where the default is a number or a boolean. `checked` are keys whose types are known."""
    texts = {
        key: value for key, value in composed.delta if isinstance(value, str) and key not in checked
    }
    if texts := {key: text for key, text in texts.items() if "${" not in text and text != "auto"}:
        composer = project.composer()
        choices = [one for one in composed.overrides if chooses_option(one, composer.groups)]
        for key, default in leaves(composer.compose(choices).config):
            if key in texts and isinstance(default, int | float):
                kind = (
                    "true or false"
                    if isinstance(default, bool)
                    else f"a number, as its default {default} is"
                )
                yield f"{key} is {shorten(texts[key])!r}, but must be {kind}."


def _is_meant_as_a_path(text: str, project: Project) -> bool:
    """A dataset may also have a name, such as `mnist` or `org/corpus-v1.1`, or a URL."""
    if "://" in text:
        return False
    is_in_a_folder = "/" in text and os.path.isdir(project.root / text.partition("/")[0])
    return is_in_a_folder or bool(re.search(r"^~|\.[a-z][a-z0-9]{1,6}$", text))


def missing_data(project: Project, sources: Any) -> Iterator[str]:
    for split in ("train", "valid", "evaluate") if isinstance(sources, dict) else ():
        given = sources.get(split)
        for text in given if isinstance(given, list) else [given]:
            if isinstance(text, str) and _is_meant_as_a_path(text, project):
                path = data_path(text, project.root, project.profile.paths)
                if not (os.path.exists(path) or next(glob.iglob(str(path), recursive=True), None)):
                    yield f"datasource.{split}: there is no file or folder at {path}. Check the path."
