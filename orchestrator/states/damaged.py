"""The jobs of XPs whose own records can't be read, from the manifests of the submissions."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..backends.base import Elsewhere
from ..backends.job_spec import Manifest
from ..backends.registry import get_source, possible_senders
from ..errors import RecordError
from ..experiment.attempt import TRAIN, Attempt, AttemptSpec
from ..experiment.store import Store
from ..experiment.xp import XP
from ..util import processes, records
from .copies import original_of


def _submitted(store: Store, sigs: set[str]) -> Iterator[Attempt]:
    """With just enough of a request for a back end to know the job by."""
    for token in records.names_in(store.folder / "submissions"):
        with suppress(RecordError, OSError):
            submission = store.submission(token)
            manifest = records.read(submission / "manifest.json", Manifest) or Manifest(token, [])
            for index, folder in enumerate(map(Path, manifest.attempts)):
                sig = folder.parent.parent.name
                if sig not in sigs:
                    continue
                me, owner = processes.identify(), submission.stat().st_uid
                for backend, place in possible_senders(submission):
                    spec = AttemptSpec(TRAIN, backend, place, token, index, "", [], "", me, owner)
                    yield Attempt(store.xp(sig).folder / "attempts" / folder.name, 0, spec)


def jobs_of_damaged(store: Store, xps: Sequence[XP]) -> list[Attempt]:
    """Those that are pending or running here."""
    by_backend = defaultdict(list)
    for attempt in _submitted(store, {xp.sig for xp in xps}) if xps else []:
        if original_of(attempt) is None:
            by_backend[attempt.spec.backend, attempt.spec.place].append(attempt)
    live = []
    for (backend, place), attempts in by_backend.items():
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
