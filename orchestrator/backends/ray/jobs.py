"""Asking about and stopping jobs, on the cluster that they were submitted to."""

import functools
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from ...config.resources import Resources
from ...errors import BackendError, OrchError
from ...experiment.attempt import Attempt
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...text import shorten
from ..base import Capabilities, Elsewhere, Job, JobSource, key_of, scheduler_log
from .api import RayCluster, Unauthorized, address_from_environment, dashboard_of, is_url
from .script import HEAD_NODE, NOT_SHARED_STATUS
from .shape import Amounts, shape_of, shortfall
from .submission import SHARE_ADVICE, StartFiles, job_id_of

MAX_ASKED_SINGLY = 8
"""More jobs than this are taken from Ray's list, which holds every job that the cluster has had."""

_Details = dict[str, Any]
"""What the Jobs API says of a job."""
_Nodes = Callable[[], Sequence[Amounts]]


class RayJobs(JobSource):
    """The jobs of one cluster. Its `place` is its URL and session, so no address need be set."""

    name = "ray"
    capabilities = Capabilities(is_cluster=True, divides_gpus=True, runs_tails=True)

    def __init__(self, place: str, cluster: RayCluster | None = None) -> None:
        self._place = place
        self._url, _, self._session = place.partition(" ")
        self._cluster = cluster

    def place(self) -> str:
        return self._place

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        job_ids = [job_id_of(*key_of(attempt)) for attempt in attempts]
        try:
            cluster = self._reach(attempts)
            if cluster.session != self._session:
                return [_after_restart(attempt, cluster) for attempt in attempts]
            if len(job_ids) > MAX_ASKED_SINGLY:
                answers = list(map(cluster.jobs().get, job_ids))
            else:
                answers = list(map(cluster.job, job_ids))
        except Unauthorized:
            raise
        except OrchError as error:
            raise Elsewhere(str(error).rstrip(".")) from None
        nodes = functools.cache(cluster.node_resources)  # Asked only if a job is queued.
        jobs: list[Job | None] = []
        for attempt, job_id, details in zip(attempts, job_ids, answers, strict=True):
            job = _job(attempt, details, nodes) if details else None
            if job:
                job.job_id = job_id
            jobs.append(job)
        return jobs

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        try:
            cluster = self._reach(attempts)
            for attempt in attempts:
                cluster.stop(job_id_of(*key_of(attempt)))
        except OrchError:
            # A driver also sees a cancellation in the attempt's folder.
            if not all(attempt.is_cancelled() for attempt in attempts):
                raise

    def _reach(self, attempts: Sequence[Attempt]) -> RayCluster:
        """A client of the cluster. Another user's records don't choose where credentials go."""
        if self._cluster:
            return self._cluster
        named = (address_from_environment() or "").strip().rstrip("/")
        if named != self._url and is_url(named):  # It may be another way to the same cluster.
            with suppress(OrchError):
                cluster = RayCluster(dashboard_of(named))
                if cluster.session == self._session:
                    return cluster
        if not is_url(self._url):
            raise BackendError(f"{shorten(repr(self._url))} is not the address of a Ray cluster.")
        is_trusted = named == self._url or all(map(_is_own, attempts))
        return RayCluster(dashboard_of(self._url), is_trusted)


def _is_own(attempt: Attempt) -> bool:
    with suppress(OSError):
        return attempt.folder.stat().st_uid == os.getuid()
    return False


def _start_files(attempt: Attempt) -> StartFiles:
    return StartFiles(scheduler_log(attempt).parent, attempt.spec.index, attempt.spec.restart)


def _job(attempt: Attempt, details: _Details, nodes: _Nodes) -> Job:
    status = details["status"]
    if status == "FAILED":
        return _failure(attempt, details)
    if status not in ("PENDING", "RUNNING"):
        return Job(State.COMPLETED if status == "SUCCEEDED" else State.CANCELLED)
    start = _start_files(attempt)
    if attempt.is_cancelled() and not (status == "RUNNING" and start.has_asked()):
        # Ray can't stop a job before it starts. Its driver then ends without asking for workers.
        return Job(State.CANCELLED)
    if status == "PENDING":
        return Job(State.PENDING, Reason(_why_queued(attempt, nodes)))
    if start.is_placed():
        return Job(State.RUNNING)
    return Job(State.PENDING, Reason(start.why_waiting()))


def _why_queued(attempt: Attempt, nodes: _Nodes) -> str:
    with suppress(OrchError, TypeError):
        shape = shape_of(Resources(**attempt.spec.resources))
        if cause := shortfall(shape, nodes()):
            return cause
    return "waiting for its turn on the head node"


def _failure(attempt: Attempt, details: _Details) -> Job:
    """How a job that Ray calls failed has ended."""
    if details.get("error_type") == "JOB_SUPERVISOR_ACTOR_START_TIMEOUT":
        # It has waited too long for room on the head.
        return Job(State.NEW, Reason.SUBMIT_LIMIT, is_whole_story=True)
    exit_status = details.get("driver_exit_code") or 0
    if exit_status < 0:
        message = f"The job's driver was killed by signal {-exit_status}."
        return Job(State.FAILED, Reason.KILLED, message=message)
    if scheduler_log(attempt).exists():
        return Job(State.FAILED)
    output = str(details.get("message") or "").strip()
    if exit_status == NOT_SHARED_STATUS:
        # Ray's own lines about the entry point may come before orch's or after.
        own_lines = (line for line in output.splitlines() if line.startswith(HEAD_NODE))
        message = next(own_lines, f"{HEAD_NODE} doesn't see the XP folder. {SHARE_ADVICE}")
        return Job(State.FAILED, Reason.FOLDER_NOT_SHARED, message=message)
    return Job(State.FAILED, Reason.NEVER_STARTED, message=f"Ray says: {shorten(output, 2000)}")


def _after_restart(attempt: Attempt, cluster: RayCluster) -> Job | None:
    """What became of a job, now that another cluster answers at its address."""
    host = attempt.spec.launcher["host"]
    is_loopback = urlsplit(cluster.url).hostname in ("127.0.0.1", "localhost", "::1")
    if is_loopback and host != socket.gethostname():
        raise BackendError(f"{cluster.url} was the address of a Ray cluster as seen from {host}.")
    if heartbeat := attempt.heartbeat():
        if heartbeat.is_beating():
            return None  # It works on.
    elif not attempt.spec.job_id:
        return None  # It was never submitted.
    elif scheduler_log(attempt).exists() and not _start_files(attempt).has_asked():
        return Job(State.FAILED)  # Its script had failed before.
    message = "The Ray cluster was restarted, and has lost the job."
    return Job(State.FAILED, Reason.NODE_FAILURE, message=message)
