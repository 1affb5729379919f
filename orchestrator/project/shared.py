"""`dora.shared`: where a lab's XPs leave their overrides, for anyone to start from a signature."""

import os
import re
from contextlib import suppress

from ..errors import RecordError, UsageError
from ..experiment.dora_format import read_argv, write_argv
from ..experiment.files import ARGV
from ..experiment.store import Store
from ..text import say
from .project import Project


def _skip(project: Project, shared: Store, cause: object) -> None:
    """Do without the folder for the rest of the command."""
    say(f"note: dora.shared, {shared.folder}, is skipped: {cause}")
    project.shared = None


def publish(project: Project, sig: str, overrides: list[str]) -> None:
    """Leave an XP's overrides in the shared folder, if the project has one."""
    shared = project.shared
    if not shared:
        return
    folder = shared.xp(sig).folder
    try:
        for part in (folder.parent, folder):
            with suppress(FileExistsError):
                part.mkdir(parents=True)
                part.chmod(0o777)  # As Dora does: the rest of the lab writes here too.
        if write_argv(folder, overrides):
            (folder / ARGV).chmod(0o666)
    except OSError as error:
        _skip(project, shared, error.strerror)


def shared_overrides(project: Project, sig: str) -> list[str] | None:
    """The overrides that the shared folder has for a whole signature, if any."""
    shared = project.shared if re.fullmatch(r"[0-9a-f]{8,40}", sig) else None
    if not shared:
        return None
    try:
        os.scandir(shared.folder).close()  # Only to learn whether it can be read.
        return read_argv(shared.xp(sig).folder)
    except (OSError, RecordError) as error:
        _skip(project, shared, getattr(error, "strerror", error))
        return None


def overrides_of(project: Project, sig: str) -> list[str]:
    """The overrides of an XP of this project, or else of one that was shared."""
    try:
        return project.store.find(sig).overrides()
    except UsageError:
        shared = shared_overrides(project, sig)
        if shared is None:
            raise
        return shared
