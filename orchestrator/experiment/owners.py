"""Whose an XP or a job is. Users may share an XP folder, and a command stops or deletes only its caller's work.

Root is a user like any other here.
"""

import os
import pwd
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..errors import RecordError
from ..util import records
from .attempt import TRAIN, Attempt
from .project_record import RECORD, ProjectIdentity
from .xp import XP


def user_name(uid: int) -> str:
    """The id itself, if this machine has no name for it."""
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


def _others_among(uids: Iterable[int]) -> str | None:
    return (
        " and ".join(f"user {user_name(uid)}" for uid in sorted(set(uids) - {os.getuid()})) or None
    )


def _owners_of(paths: Iterable[Path]) -> list[int]:
    uids = []
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            uids.append(path.lstat().st_uid)
    return uids


def _submitter(attempt: Attempt) -> int:
    """The id of the user who submitted it.

    One person can have other ids on other machines, so what the caller has copied from elsewhere is the caller's.
    """
    spec, caller = attempt.spec, os.getuid()
    is_from_elsewhere = spec.uid != caller and spec.launcher["host"] != socket.gethostname()
    if is_from_elsewhere and _owners_of([attempt.folder]) == [caller]:
        return caller
    return spec.uid


def record_if_mixed(store: Path) -> ProjectIdentity | None:
    """The XP folder's project, if other projects may have written there before the folder had that record."""
    with suppress(RecordError):
        own = records.read(store / RECORD, ProjectIdentity)
        if own and own.mixed and own.store is None:
            return own
    return None


def other_project_of(attempt: Attempt) -> str | None:
    """The project that made an attempt, as in "the project /home/me/speech", if it isn't the XP folder's own."""
    spec = attempt.spec
    if spec.store or not os.path.isdir(spec.project):
        return None
    own = record_if_mixed(attempt.xp_folder.parent.parent)
    return f"the project {spec.project}" if own and spec.project not in own.checkouts else None


def other_owner_of_job(attempt: Attempt | None) -> str | None:
    """Who submitted the attempt, as in "user alice". None if the caller did, from this project."""
    return (_others_among([_submitter(attempt)]) or other_project_of(attempt)) if attempt else None


def other_owner_of_file(path: Path) -> str | None:
    """Who owns the file or folder. None if the caller does."""
    return _others_among(_owners_of([path]))


def other_owner_of_xp(xp: XP) -> str | None:
    """Who besides the caller has trained the XP. Evaluating it doesn't make it one's own.

    Where no record of a training says, its folders do.
    """
    try:
        trainings = [attempt for attempt in xp.attempts() if attempt.spec.kind == TRAIN]
    except RecordError:
        return _others_among(_owners_of([xp.folder, *xp.folder.glob("attempts/[0-9]*")]))
    if not trainings:
        return other_owner_of_file(xp.folder)
    return _others_among(map(_submitter, trainings)) or other_project_of(trainings[0])


def is_callers(xp: XP) -> bool:
    """Whether the caller may delete the XP or replace its result. So it is, if it has no folder yet."""
    return other_owner_of_xp(xp) is None
