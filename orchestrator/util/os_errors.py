"""Messages for errors of the operating system, such as a full disk or a read-only folder."""

import errno
import os
import sysconfig
import traceback
from pathlib import PurePath

_FREE_SPACE = "`orch gc` lists what can be deleted."
_ADVICE = {
    errno.ENOSPC: f"Free some space: {_FREE_SPACE}",
    errno.EDQUOT: f"You have used up your quota of space or of files: {_FREE_SPACE}",
    errno.EROFS: "Run this where the folder is writable, or set ORCH_DIR to one that is.",
    errno.EACCES: "Check its permissions, and those of the folders above it.",
    errno.EPERM: "Check its owner and its permissions.",
}


def is_out_of_room(error: OSError) -> bool:
    """Whether the disk is full, or the user's quota used up."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def _is_cwd_deleted() -> bool:
    try:
        os.getcwd()
    except FileNotFoundError:
        return True
    return False


def explain(error: OSError) -> str:
    """Return a message with the file, the cause and the next step."""
    if isinstance(error, FileNotFoundError) and _is_cwd_deleted():
        return (
            "The current folder has been deleted. `cd` to the project's folder, and run this again."
        )
    if error.strerror is None:
        return f"{type(error).__name__}: {error}"
    general_advice = "Check the path and its file system." if error.filename else ""
    advice = _ADVICE.get(error.errno or 0, general_advice)
    where = f"{error.filename}: " if error.filename else ""
    return f"{where}{error.strerror}. {advice}".rstrip()


def _is_installed(file: PurePath) -> bool:
    return bool({"site-packages", "dist-packages"}.intersection(file.parts))


def _is_orchs(file: PurePath) -> bool:
    return file.is_relative_to(PurePath(__file__).parent.parent)


def _callers(error: OSError) -> list[PurePath]:
    """Return the files in an error's traceback, innermost first, less the standard library's."""
    standard = sysconfig.get_path("stdlib")
    files = [
        PurePath(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    return [
        file
        for file in reversed(files)
        if _is_installed(file)
        or not (file.is_relative_to(standard) or str(file).startswith("<frozen"))
    ]


def is_raised_by_orch(error: OSError) -> bool:
    """Whether a system call of orch's own failed, so that a traceback would be no help."""
    return error.errno is not None and any(map(_is_orchs, _callers(error)[:1]))


def is_raised_by_user(error: OSError) -> bool:
    """Whether the user's code raised it, even through a library, so that a traceback helps."""
    for file in _callers(error):
        if _is_orchs(file):
            return False
        if not _is_installed(file):
            return True
    return False
