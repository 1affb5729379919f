"""Reading a project's files for a snapshot: their hashes, and who may read their copies."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...secrets import holds_credential
from ...secrets.audience import NOBODY, Audience, Audiences
from .sources import Source, is_executable, unreadable


@dataclass(frozen=True)
class Taken:
    """A file as it was read."""

    entry: list[Any]
    """As in `Contents.files`."""
    audience: Audience


def content_of(source: Source) -> bytes | None:
    """None if the file has gone."""
    try:
        descriptor = os.open(source.path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(source, str(error.strerror)) from None
    with open(descriptor, "rb") as file:
        # No more than was listed, which keeps to the size limit. The next pass sees if the file has grown.
        return file.read(source.size)


class Reader:
    """Reads the files of one snapshot. A file with a credential may be code that the job needs, so it is taken too."""

    def __init__(self, root: Path, snapshots: Path) -> None:
        self._audiences = Audiences(snapshots)
        self.audience_of_root = self._audiences.of_folder(root)
        self.with_credentials: set[str] = set()
        """The files that are private only because they hold one."""
        self._holds_credential: dict[str, bool] = {}

    def read(self, source: Source) -> Taken | None:
        content = content_of(source)
        return None if content is None else self.take(source, content)

    def take(self, source: Source, content: bytes) -> Taken:
        assert source.status
        digest = hashlib.sha256(content).hexdigest()
        audience = self._audiences.of(source.path) & self.audience_of_root
        if audience != NOBODY:
            if digest not in self._holds_credential:
                self._holds_credential[digest] = holds_credential(content)
            if self._holds_credential[digest]:
                self.with_credentials.add(source.name)
                audience = NOBODY
        return Taken([digest, len(content), is_executable(source.status)], audience)
