"""Telling a copy of an XP folder, whose jobs belong to the original, from one that was moved."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from ..backends.job_spec import JobManifest
from ..backends.registry import capabilities_of
from ..errors import RecordError
from ..experiment.attempt import Attempt
from ..experiment.dora_format import DoraAttempt
from ..experiment.files import ATTEMPTS


@functools.lru_cache(maxsize=1024)
def _submitted_from(submission: Path) -> str | None:
    """Return the XP folder that a submission's manifest points into."""
    with suppress(RecordError):
        manifest = JobManifest.read(submission)
        if manifest and manifest.attempts:
            return str(Path(manifest.attempts[0]).parent.parent.parent.parent)  # xps/SIG/attempts/N
    return None


def _first_store(attempt: Attempt) -> str | None:
    """Return the XP folder in which the attempt was made, if its records or its job's files say."""
    spec = attempt.spec
    if isinstance(attempt, DoraAttempt):
        with suppress(OSError):
            outputs = Path(os.readlink(attempt.xp_folder / "latest"))
            # That is xps/SIG/submitit, or a folder of an array, which is one level higher.
            parent = outputs.parent.parent
            return str(parent.parent if outputs.name == "submitit" else parent)
        return None
    if spec.store:
        return spec.store
    if store := _submitted_from(attempt.xp_folder.parent.parent / "submissions" / spec.token):
        return store
    return None if capabilities_of(spec).is_queued else f"{spec.project}/outputs"


def _is_same_folder(first: Path, second: Path) -> bool:
    """Whether two paths are one folder, perhaps through two mounts.

    Mounts may number its inode differently, but no copy has its original's time of change.
    """
    ours, theirs = first.stat(), second.stat()
    return os.path.samestat(ours, theirs) or ours.st_ctime_ns == theirs.st_ctime_ns


def original_of(attempt: Attempt) -> Path | None:
    """Return the folder of the XP that this attempt was copied from, if that still exists."""
    store, xp_folder = _first_store(attempt), attempt.xp_folder
    if store is None or str(attempt.folder).startswith(f"{store}/xps/"):
        return None
    original = Path(store, "xps", xp_folder.name)
    with suppress(OSError, RecordError):
        if _is_same_folder(original.parent, xp_folder.parent) or original.samefile(xp_folder):
            return None
        counterpart: Attempt | None
        if isinstance(attempt, DoraAttempt):
            counterpart = DoraAttempt.of(original)
        else:
            counterpart = Attempt.read(original / ATTEMPTS / attempt.folder.name)
        if counterpart and counterpart.spec.token == attempt.spec.token:
            return original
    return None
