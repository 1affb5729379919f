"""Answers that take Hydra or git to find, in the user's cache folder, which can be deleted."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ...errors import RecordError
from ...snapshot.fingerprints import digest
from ...util import records

T = TypeVar("T")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "orch")


def cached(key: object, kind: type[T], compute: Callable[[], T]) -> T:
    """Return the stored dataclass for a key, or compute and store it.

    The key must hold all that the answer depends on.
    """
    folder = cache_folder()
    path = folder / f"{digest(ascii((kind.__name__, key)))}.json"
    with suppress(RecordError):
        if stored := records.read(path, kind):
            return stored
    answer = compute()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        records.write(path, answer)
    return answer
