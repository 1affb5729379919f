"""Answers that take Hydra or git to find, kept in the user's own cache folder. It can be deleted at any time."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ...errors import RecordError
from ...snapshot.fingerprints import digest
from ...util import records

T = TypeVar("T")


def cached(key: object, kind: type[T], find: Callable[[], T]) -> T:
    """`key` must hold all that the answer depends on."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "orch")
    path = folder / f"{digest(ascii((kind.__name__, key)))}.json"
    with suppress(RecordError):
        if (known := records.read(path, kind)) is not None:
            return known
    answer = find()
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        records.write(path, answer)
    return answer
