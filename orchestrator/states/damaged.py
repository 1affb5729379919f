"""The jobs of XPs whose own records can't be read, from the manifests of the submissions."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ..backends import get_source, sent_to
from ..backends.base import Elsewhere, Manifest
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
                if (sig := folder.parent.parent.name) in sigs:
                    (backend, place), owner = sent_to(submission), submission.stat().st_uid
                    spec = AttemptSpec(
                        TRAIN, backend, place, token, index, "", [], "", processes.identify(), owner
                    )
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
