"""Telling a copy of an XP folder, whose attempts' jobs belong to the original, from a folder that was moved."""

import functools
import os
from contextlib import suppress
from pathlib import Path

from ..backends.job_spec import Manifest
from ..backends.registry import capabilities_of
from ..errors import RecordError
from ..experiment.attempt import Attempt
from ..experiment.dora_format import DoraAttempt
from ..util import records


@functools.lru_cache(maxsize=1024)
def _submitted_from(submission: Path) -> str | None:
    with suppress(RecordError):
        manifest = records.read(submission / "manifest.json", Manifest)
        if manifest and manifest.attempts:
            return str(Path(manifest.attempts[0]).parent.parent.parent.parent)
    return None


def _first_store(attempt: Attempt) -> str | None:
    """The XP folder in which the attempt was made. Where its record doesn't say, its job's other files do."""
    spec = attempt.spec
    if isinstance(attempt, DoraAttempt):
        with suppress(OSError):
            outputs = Path(
                os.readlink(attempt.xp_folder / "latest")
            )  # xps/SIG/submitit, or a folder of an array.
            return str(
                outputs.parent.parent.parent
                if outputs.name == "submitit"
                else outputs.parent.parent
            )
        return None
    if spec.store:
        return spec.store
    submitted = _submitted_from(attempt.xp_folder.parent.parent / "submissions" / spec.token)
    return submitted or (f"{spec.project}/outputs" if not capabilities_of(spec).is_queued else None)


def _is_same_folder(first: Path, second: Path) -> bool:
    """Two mounts of one file system may number it differently, but no copy has its original's time of change."""
    ours, theirs = first.stat(), second.stat()
    return os.path.samestat(ours, theirs) or ours.st_ctime_ns == theirs.st_ctime_ns


def original_of(attempt: Attempt) -> Path | None:
    """The folder of the XP that this attempt was copied from. None if it is no copy, or the original is gone."""
    store = _first_store(attempt)
    if store is None or str(attempt.folder).startswith(f"{store}/xps/"):
        return None
    original = Path(store, "xps", attempt.xp_folder.name)
    with suppress(OSError, RecordError):
        if _is_same_folder(original.parent, attempt.xp_folder.parent) or original.samefile(
            attempt.xp_folder
        ):
            return None
        folder = original / "attempts" / attempt.folder.name
        twin = (
            DoraAttempt.of(original) if isinstance(attempt, DoraAttempt) else Attempt.read(folder)
        )
        if twin and twin.spec.token == attempt.spec.token:
            return original
    return None
