"""Folders that appear whole or not at all: built under a hidden name, then renamed."""

import errno
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..util import records

ID_DIGITS = 20
ABANDONED_AFTER_SECONDS = 24 * 3600


@contextmanager
def draft_in(parent: Path) -> Iterator[Path]:
    """Give an empty folder that is removed unless it is published. Abandoned ones go too."""
    parent.mkdir(parents=True, exist_ok=True)
    for old in parent.glob(".draft-*"):
        with suppress(OSError):
            if time.time() - old.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                shutil.rmtree(old)
    draft = parent / f".draft-{os.urandom(6).hex()}"
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish(draft: Path, folder: Path) -> bool:
    """Give the draft its name. False if a folder has that name already."""
    try:
        draft.rename(folder)
    except OSError as error:
        records.look_again(folder)
        # NFS repeats a request whose answer was lost, and the repeat then finds no draft.
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT) or not folder.is_dir():
            raise
        mark_used(folder)
        return False
    return True


def mark_used(folder: Path) -> None:
    """Keep `orch gc` off a folder that an attempt is about to name."""
    with suppress(OSError):  # It may not exist, or be another user's.
        os.utime(folder)
