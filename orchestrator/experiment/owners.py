"""Who owns an XP or a job.

Users may share an XP folder, and a command stops or deletes only its caller's work. Root is a user
like any other here.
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
from .files import ATTEMPTS
from .project_record import RECORD, ProjectIdentity
from .xp import XP


def user_name(uid: int) -> str:
    """Return a user's name, or the id if this machine has no name for it."""
    try:
        return pwd.getpwuid(uid).pw_name
    except (KeyError, OverflowError):
        return str(uid)


def _others_among(uids: Iterable[int]) -> str | None:
    others = sorted(set(uids) - {os.getuid()})
    return " and ".join(f"user {user_name(uid)}" for uid in others) or None


def _owners_of(paths: Iterable[Path]) -> list[int]:
    uids = []
    for path in paths:
        with suppress(FileNotFoundError, NotADirectoryError):
            uids.append(path.lstat().st_uid)
    return uids


def _submitter(attempt: Attempt) -> int:
    """Return the id of the user who submitted an attempt.

    A person can have other ids on other machines, so what the caller has copied from elsewhere is
    the caller's.
    """
    spec, caller = attempt.spec, os.getuid()
    is_from_elsewhere = spec.uid != caller and spec.launcher["host"] != socket.gethostname()
    if is_from_elsewhere and _owners_of([attempt.folder]) == [caller]:
        return caller
    return spec.uid


def record_if_mixed(store: Path) -> ProjectIdentity | None:
    """Return an XP folder's project, if others may have written there before that was recorded."""
    with suppress(RecordError):
        project = records.read(store / RECORD, ProjectIdentity)
        if project and project.mixed and project.store is None:
            return project
    return None


def other_project_of(attempt: Attempt) -> str | None:
    """Return words such as "the project /home/me/speech" if another project made an attempt."""
    spec = attempt.spec
    if spec.store or not os.path.isdir(spec.project):
        return None
    project = record_if_mixed(attempt.xp_folder.parent.parent)
    if project and spec.project not in project.checkouts:
        return f"the project {spec.project}"
    return None


def other_owner_of_job(attempt: Attempt | None) -> str | None:
    """Return who submitted an attempt, as in "user alice", unless the caller did, from here."""
    if attempt is None:
        return None
    return _others_among([_submitter(attempt)]) or other_project_of(attempt)


def other_owner_of_file(path: Path) -> str | None:
    """Return who owns a file or folder, or None if the caller does."""
    return _others_among(_owners_of([path]))


def other_owner_of_xp(xp: XP) -> str | None:
    """Return who besides the caller has trained an XP. Evaluating it doesn't make it one's own.

    Where no record of a training says, its folders do.
    """
    try:
        trainings = [attempt for attempt in xp.attempts() if attempt.spec.kind == TRAIN]
    except RecordError:
        return _others_among(_owners_of([xp.folder, *xp.folder.glob(f"{ATTEMPTS}/[0-9]*")]))
    if not trainings:
        return other_owner_of_file(xp.folder)
    return _others_among(map(_submitter, trainings)) or other_project_of(trainings[0])


def is_callers(xp: XP) -> bool:
    """Whether the caller may delete an XP or replace its result, as with any that is new."""
    return other_owner_of_xp(xp) is None
