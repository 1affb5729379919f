"""Sending XPs to a back end, in as few batches as their resources allow."""

import dataclasses
import json
import signal
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..backends.base import Backend, Batch, MaybeSubmitted
from ..errors import BackendError, UsageError, raise_all
from ..experiment.attempt import Attempt, Ending
from ..experiment.project import Project
from ..tracking.status import Status
from .claims import claim, create_xp, new_token
from .expand import Wanted, check_sources

Pair = tuple[Wanted, Status]


def _groups(pairs: Sequence[Pair]) -> list[list[Pair]]:
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair[0].array, json.dumps(dataclasses.asdict(pair[0].resources), sort_keys=True, default=str)].append(
            pair
        )
    return list(groups.values())


def _batches(
    project: Project, backend: Backend, name: str, pairs: Sequence[Pair]
) -> Iterator[tuple[Batch, list[Pair]]]:
    for group in _groups(pairs):
        most = backend.max_batch_size() if len(group) > 1 else 1
        for start in range(0, len(group), most):
            members, token = group[start : start + most], new_token()
            folder = project.store.submission(token)
            yield Batch(token, name, folder, project.root, members[0][0].resources, len(members)), members


def check(project: Project, backend: Backend, name: str, pairs: Sequence[Pair], coming: set[str]) -> list[str]:
    """Raise for whatever can be known to fail, before anything changes. Returns the requests that would be sent."""
    problems: dict[str, None] = {}
    requests = []
    for batch, members in _batches(project, backend, name, pairs):
        try:
            ranks = backend.ranks(batch.resources)
            requests.append(backend.render(batch))
            for wanted, _ in members:
                if wanted.settings:
                    if wanted.settings.show:
                        raise UsageError("show=true prints the model and submits nothing. Use `orch run show=true`.")
                    wanted.settings.check_ranks(ranks)
                    check_sources(project, wanted, coming)
        except UsageError as error:
            problems[str(error)] = None
    raise_all(list(problems))
    return requests


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back until the batch in hand is submitted and recorded."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []
    before = signal.signal(signal.SIGINT, lambda *_: pressed.append(True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if pressed:
        raise KeyboardInterrupt


def _send(project: Project, backend: Backend, batch: Batch, members: list[Pair], accept_drift: bool) -> int:
    attempts: list[Attempt] = []
    try:
        for wanted, status in members:
            create_xp(project, wanted)
            accepts = accept_drift and bool(wanted.drift)
            if attempt := claim(project, wanted, status.attempt, backend, batch.token, len(attempts), accepts):
                attempts.append(attempt)
        if not attempts:
            return 0
        batch.size = len(attempts)
        batch.write_manifest(attempts)
        job_ids = backend.submit(batch)
    except MaybeSubmitted:
        raise
    except Exception as error:
        for attempt in attempts:
            attempt.end(Ending("unsubmitted", "the back end refused it", str(error)))
        if isinstance(error, OSError):
            raise BackendError(f"The submission can't be written: {error}. Make room, then run again.") from None
        raise
    for attempt, job_id in zip(attempts, job_ids, strict=True):
        attempt.record_job(job_id)
    return len(attempts)


def submit(project: Project, backend: Backend, name: str, pairs: Sequence[Pair], accept_drift: bool) -> int:
    """Returns how many XPs were submitted. One that another launcher claims first is left to it."""
    submitted = 0
    for batch, members in _batches(project, backend, name, pairs):
        with _uninterrupted():
            submitted += _send(project, backend, batch, members, accept_drift)
    return submitted
