"""Finding the jobs of XPs whose records can't be read, through the submissions' manifests."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..backends.base import Elsewhere
from ..backends.job_spec import JobManifest, Packing
from ..backends.registry import get_source, possible_senders
from ..errors import RecordError
from ..experiment.attempt import TRAIN, Attempt, AttemptSpec
from ..experiment.files import ATTEMPTS
from ..experiment.store import Store
from ..experiment.xp import XP
from ..util import processes, records
from .copies import original_of
from .observation import by_source


def _submitted(store: Store, sigs: set[str]) -> Iterator[Attempt]:
    """Yield a stand-in for each submitted attempt, with just enough to find its job."""
    for token in records.names_in(store.folder / "submissions"):
        with suppress(RecordError, OSError):
            submission = store.submission(token)
            manifest = JobManifest.read(submission) or JobManifest(token, [])
            for index, folder in enumerate(map(Path, manifest.attempts)):
                sig = folder.parent.parent.name
                if sig not in sigs:
                    continue
                process, owner = processes.identify(), submission.stat().st_uid
                packing = Packing.read(submission)
                for backend, place in possible_senders(submission):
                    spec = AttemptSpec(
                        TRAIN, backend, place, token, index, "", [], "", process, owner
                    )
                    spec.resources = {"xps_per_job": packing.xps_per_job} if packing else {}
                    yield Attempt(store.xp(sig).folder / ATTEMPTS / folder.name, 0, spec)


def jobs_of_damaged(store: Store, xps: Sequence[XP]) -> list[Attempt]:
    """Return stand-ins for those attempts of the XPs whose jobs are pending or running here."""
    if not xps:
        return []
    submitted = _submitted(store, {xp.sig for xp in xps})
    not_copied = [attempt for attempt in submitted if original_of(attempt) is None]
    live = []
    for (backend, place), attempts in by_source(not_copied).items():
        source = get_source(backend, store, place)
        try:
            jobs = source.states(attempts)
        except Elsewhere:
            continue
        for attempt, job in zip(attempts, jobs, strict=True):
            if job and job.is_live:
                attempt.spec = dataclasses.replace(attempt.spec, place=source.place())
                live.append(attempt)
    return live
