"""The folder that all of a user's projects on this machine share, and nobody else can read."""

import os
import socket
import stat
from pathlib import Path

from ...errors import BackendError

SYSTEM_FOLDERS = ("/var/tmp", "/tmp")
"""The same in every session, unlike TMPDIR or XDG_RUNTIME_DIR, and not on NFS, unlike HOME."""


def _candidates() -> list[Path]:
    """Where the folder may be, best first."""
    parents = list(map(Path, SYSTEM_FOLDERS))
    state_home = Path(os.environ.get("XDG_STATE_HOME", ""))
    home = Path(os.path.expanduser("~"))
    is_in_home = home != home.parent and state_home.is_relative_to(home)
    # Desktops set it to a place in the home folder, and ssh and cron don't, so that doesn't count.
    if state_home.is_absolute() and not is_in_home:
        parents.insert(0, state_home)
    return [parent / f"orch-{os.getuid()}" for parent in parents]


def _make_private(folder: Path) -> None:
    """Create the folder if need be. Raises OSError unless it is then this user's alone."""
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError(0, "it is a link, or belongs to another user")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
        if folder.lstat().st_mode & 0o077:
            raise PermissionError(0, "its file system lets others read it")


def private_folder(name: str) -> Path:
    """The user's folder of this name for this host. It is made if need be."""
    refusals = []
    for candidate in _candidates():
        folder = candidate / socket.gethostname() / name
        try:
            _make_private(candidate)
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
            return folder
        except OSError as error:
            refusals.append(f"{candidate} ({error.strerror})")
    raise BackendError(
        f"The local queue needs a private folder, and can't use {' or '.join(refusals)}. "
        "Set XDG_STATE_HOME to a folder of your own outside your home folder."
    )
