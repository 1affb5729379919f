"""Asking about and stopping jobs on the cluster that they were submitted to."""

import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from ...config.resources import Resources
from ...errors import BackendError, OrchError
from ...experiment.attempt import Attempt
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...text import shorten
from ..base import Capabilities, Elsewhere, Job, JobSource, scheduler_log
from .api import Cluster, Refused, address_from_environment, dashboard_of
from .script import HEAD_NODE, NOT_SHARED_STATUS
from .shape import Amounts, shape_of, shortfall
from .submission import SHARE, Start, job_id_of

ASKED_SINGLY = 8
"""More jobs than this are taken from Ray's list, which holds every job that the cluster has had."""


def place_of(cluster: Cluster) -> str:
    return f"{cluster.url} {cluster.session}"


def _job_id(attempt: Attempt) -> str:
    return job_id_of(attempt.spec.token, attempt.spec.index)


def _failure(attempt: Attempt, told: dict[str, Any]) -> Job:
    message = str(told.get("message") or "").strip()
    if (
        told.get("error_type") == "JOB_SUPERVISOR_ACTOR_START_TIMEOUT"
    ):  # It has waited too long for room on the head.
        return Job(State.NEW, Reason.SUBMIT_LIMIT, is_whole_story=True)
    if (told.get("driver_exit_code") or 0) < 0:
        return Job(
            State.FAILED,
            Reason.KILLED,
            message=f"The job's driver was killed by signal {-told['driver_exit_code']}.",
        )
    if scheduler_log(attempt).exists():
        return Job(State.FAILED)
    if told.get("driver_exit_code") == NOT_SHARED_STATUS:
        # Ray's own lines about the entry point may come before it or after.
        said = (line for line in message.splitlines() if line.startswith(HEAD_NODE))
        return Job(
            State.FAILED,
            Reason.FOLDER_NOT_SHARED,
            message=next(said, f"{HEAD_NODE} doesn't see the XP folder. {SHARE}"),
        )
    return Job(State.FAILED, Reason.NEVER_STARTED, message=f"Ray says: {shorten(message, 2000)}")


def _start(attempt: Attempt) -> Start:
    return Start(scheduler_log(attempt).parent, attempt.spec.index, attempt.spec.restart)


def _has_begun(attempt: Attempt, told: dict[str, Any]) -> bool:
    return told["status"] == "RUNNING" and _start(attempt).has_asked()


def _why_queued(attempt: Attempt, nodes: Callable[[], list[Amounts]]) -> str:
    with suppress(OrchError, TypeError):
        if cause := shortfall(shape_of(Resources(**attempt.spec.resources)), nodes()):
            return cause
    return "waiting for its turn on the head node"


def _job(attempt: Attempt, told: dict[str, Any], nodes: Callable[[], list[Amounts]]) -> Job:
    match told["status"]:
        # Ray can't stop a job before it starts. Its driver then ends by itself, without asking for workers.
        case "PENDING" | "RUNNING" if attempt.is_cancelled() and not _has_begun(attempt, told):
            return Job(State.CANCELLED)
        case "PENDING":
            return Job(State.PENDING, Reason(_why_queued(attempt, nodes)))
        case "RUNNING":
            start = _start(attempt)
            return (
                Job(State.RUNNING)
                if start.is_placed()
                else Job(State.PENDING, Reason(start.why_waiting()))
            )
        case "FAILED":
            return _failure(attempt, told)
    return Job(State.COMPLETED if told["status"] == "SUCCEEDED" else State.CANCELLED)


def _is_own(attempt: Attempt) -> bool:
    with suppress(OSError):
        return attempt.folder.stat().st_uid == os.getuid()
    return False


class RayJobs(JobSource):
    """The attempts' records name their cluster, so no address need be set to ask about them."""

    name = "ray"
    capabilities = Capabilities(is_cluster=True)

    def __init__(self, place: str) -> None:
        self._place = place

    def place(self) -> str:
        return self._place

    def _reach(self, is_own: bool) -> Cluster:
        """Another user's records don't get to choose where credentials go."""
        url, _, session = self.place().partition(" ")
        named = (address_from_environment() or "").strip().rstrip("/")
        if named != url and named.startswith(
            ("http://", "https://")
        ):  # It may be another way to the same cluster.
            with suppress(OrchError):
                if (cluster := Cluster(dashboard_of(named))).session == session:
                    return cluster
        if not url.startswith(("http://", "https://")):
            raise BackendError(f"{shorten(repr(url))} is not the address of a Ray cluster.")
        return Cluster(dashboard_of(url), is_own or named == url)

    def _after_restart(self, attempt: Attempt, cluster: Cluster) -> Job | None:
        """Another cluster answers at the job's address."""
        host = attempt.spec.launcher["host"]
        if (
            urlsplit(cluster.url).hostname in ("127.0.0.1", "localhost", "::1")
            and host != socket.gethostname()
        ):
            raise BackendError(
                f"{cluster.url} was the address of a Ray cluster as seen from {host}."
            )
        heartbeat = attempt.heartbeat()
        if heartbeat.is_beating() if heartbeat else not attempt.spec.job_id:
            return None  # It works on, or was never submitted.
        if not heartbeat and scheduler_log(attempt).exists() and not _start(attempt).has_asked():
            return Job(State.FAILED)  # Its script had failed before.
        return Job(
            State.FAILED,
            Reason.NODE_FAILURE,
            message="The Ray cluster was restarted, and has lost the job.",
        )

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        job_ids = list(map(_job_id, attempts))
        try:
            cluster = self._reach(all(map(_is_own, attempts)))
            if cluster.session != self.place().partition(" ")[2]:
                return [self._after_restart(attempt, cluster) for attempt in attempts]
            known = (
                cluster.jobs()
                if len(job_ids) > ASKED_SINGLY
                else {one: cluster.job(one) for one in job_ids}
            )
        except Refused:
            raise
        except OrchError as error:
            raise Elsewhere(str(error).rstrip(".")) from None
        jobs: list[Job | None] = []
        nodes = cache(lambda: [node["resources_total"] for node in cluster.nodes()])
        for attempt, job_id in zip(attempts, job_ids, strict=True):
            jobs.append(job := _job(attempt, told, nodes) if (told := known.get(job_id)) else None)
            if job:
                job.job_id = job_id
        return jobs

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        try:
            cluster = self._reach(all(map(_is_own, attempts)))
            for attempt in attempts:
                cluster.stop(_job_id(attempt))
        except OrchError:
            if not all(
                attempt.is_cancelled() for attempt in attempts
            ):  # Else their drivers see that by themselves.
                raise
