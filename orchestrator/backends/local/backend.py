"""Submitting to the local queue, and reading states from it."""

import math
import os
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from ...config.resources import Resources, seconds_of
from ...errors import BackendError, RecordError, UsageError
from ...experiment.attempt import Attempt
from ...experiment.owners import user_name
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...experiment.store import Store
from ...project.clusters import Profile
from ...text import count
from ...util import processes
from .. import hardware
from ..base import Backend, Job, job_log
from ..environment import job_environment
from ..job_spec import JobSpec
from ..registry import register
from ..running import RunningJob
from . import inside
from .queue import Entry, Queue, Ticket
from .submitter import SubmitterState, forget, revive_runners, starting_runner

SPAWN_SECONDS = 2
"""How long `cancel` waits for a job that has its room to get its process."""


@dataclass
class Share:
    ranks: int
    gpus: int
    cpus: int


def share_for(resources: Resources) -> Share:
    """A request for a cluster is scaled down to this machine; without GPUs, each one asked for is a CPU rank."""
    all_gpus, all_cpus = len(hardware.gpus()), hardware.cpus()
    gpus = min(resources.gpus, all_gpus)
    ranks = 1 if resources.one_task_per_node else gpus or resources.gpus or resources.cpu_ranks
    if gpus:
        cpus, installed = all_cpus * gpus // all_gpus, len(hardware.installed_gpus())
        if (
            installed > all_gpus
        ):  # The hidden GPUs may have another project's jobs, which need their part of the cores.
            cpus = min(cpus, (os.cpu_count() or 1) * gpus // installed)
        return Share(ranks, gpus, max(1, cpus))
    return Share(
        ranks, 0, min(all_cpus, ranks * (resources.cpus_per_task or resources.cpus_per_gpu or 1))
    )


def _job_id(token: str, index: int) -> str:
    return f"{token[:6]}_{index}"


def _job_of(attempt: Attempt) -> tuple[str, int]:
    return attempt.spec.token, attempt.spec.index


def _time_limit(resources: Resources) -> float:
    """In seconds. To Slurm, 0 means none."""
    extra = resources.additional_parameters
    return seconds_of(extra.get("time") or extra.get("--time") or resources.time or 0) or math.inf


def _moved_before_start(attempt: Attempt) -> bool:
    """Whether the job was started just as its project was moved, and so never found its XP."""
    with suppress(RecordError):
        return not (
            attempt.exit_record()
            or attempt.heartbeat()
            or os.path.isdir(attempt.spec.project or ".")
        )
    return False


@register
class LocalBackend(Backend):
    name = "local"

    def __init__(self, store: Store, profile: Profile | None = None) -> None:
        super().__init__(store, profile)
        self.queue = Queue(store.folder / "queue" / self.place())

    @classmethod
    def running_job_class(cls) -> type[RunningJob]:
        return inside.LocalJob

    def describe(self) -> str:
        return f"{count(hardware.cpus(), 'core')} and {count(len(hardware.gpus()), 'GPU')} for jobs"

    def ranks(self, resources: Resources) -> int:
        return share_for(resources).ranks

    def render(self, spec: JobSpec) -> str:
        share = share_for(spec.resources)
        seconds = _time_limit(spec.resources)
        limit = (
            "" if seconds == math.inf else f", for at most {timedelta(seconds=seconds)} at a time"
        )
        return (
            f"# {count(spec.size, 'job')} in the local queue, each with {count(share.ranks, 'rank')} on "
            f"{count(share.gpus, 'GPU')} and {count(share.cpus, 'core')}{limit}. Set-up lines don't apply.\n"
            f"cd {shlex.quote(str(spec.project))}\n{shlex.join(spec.worker_command())} INDEX\n"
        )

    def submit(self, spec: JobSpec, request: str) -> list[str]:
        share = share_for(spec.resources)
        variables = job_environment() | {
            inside.TIME_LIMIT: str(_time_limit(spec.resources)),
            inside.BOOKINGS: " ".join(inside.own_bookings()),
        }
        submitter = SubmitterState.of_this_process(self.queue, spec.project, variables)
        try:
            self.queue.create()
            with starting_runner(spec.token, submitter) as runner:
                for index in range(spec.size):
                    entry = Entry(
                        token=spec.token,
                        index=index,
                        command=[*spec.worker_command(), str(index)],
                        cwd=str(spec.project),
                        log=os.fspath(job_log(spec.folder, index)),
                        ranks=share.ranks,
                        gpus=share.gpus,
                        cpus=share.cpus,
                        all_gpus=hardware.gpus(),
                        all_cpus=hardware.cpus(),
                        process=runner,
                    )
                    self.queue.add(entry)
        except OSError as error:
            raise BackendError(
                f"The local queue in {self.queue.folder} can't take the jobs: {error}"
            ) from None
        return [_job_id(spec.token, index) for index in range(spec.size)]

    def _is_own(self, attempt: Attempt, stage: str, ticket: Ticket) -> bool:
        return attempt.spec.uid == os.getuid() or self.queue.is_own(stage, ticket.name)

    def _why_stranded(self, attempt: Attempt, ticket: Ticket, has_runner: bool) -> str | None:
        """What keeps a waiting job from ever starting, and what to do. None if it only needs room."""
        entry = self.queue.read("waiting", ticket.name)
        is_own = self._is_own(attempt, "waiting", ticket)
        if entry and is_own and not os.path.isdir(entry.cwd):
            return "its project has moved; `orch grid` submits it again"
        # The record of an earlier orch's runner names no submission, but the entry names that runner.
        if has_runner or (entry and processes.is_alive(entry.runner)):
            return None
        if is_own:
            return (
                "the environment that it was submitted from is gone; `orch grid` submits it again"
            )
        return f"its runner has died; it waits for {user_name(attempt.spec.uid)} to run `orch grid`"

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        revive_runners(self.queue)
        runners = self.queue.runners()
        # A job enters its next folder before it leaves the last, and goes back to `waiting` when it is requeued.
        waiting = {ticket.job: ticket for ticket in self.queue.tickets("waiting")}
        running = {ticket.job for ticket in self.queue.running()}
        waiting |= {ticket.job: ticket for ticket in self.queue.tickets("waiting")}
        hindrances: dict[str, str | None] = {}
        jobs: list[Job | None] = []
        for attempt in attempts:
            job_id = _job_id(*_job_of(attempt))
            if _job_of(attempt) in running:
                jobs.append(Job(State.RUNNING, None, job_id))
            elif ticket := waiting.get(_job_of(attempt)):
                if ticket.token not in hindrances:
                    hindrances[ticket.token] = self._why_stranded(
                        attempt, ticket, ticket.token in runners
                    )
                hindrance = hindrances[ticket.token]
                jobs.append(
                    Job(
                        State.PENDING,
                        Reason(hindrance or "waiting for room"),
                        job_id,
                        is_stranded=bool(hindrance),
                    )
                )
            elif _moved_before_start(attempt):
                jobs.append(Job(State.NEW, Reason.PROJECT_MOVED, job_id, is_whole_story=True))
            else:
                jobs.append(None)
        return jobs

    def stranded(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        """Those of this user's attempts whose jobs wait, and that nothing is left to start."""
        jobs = self.states(attempts)
        waiting = {ticket.job: ticket for ticket in self.queue.tickets("waiting")}
        return [
            attempt
            for attempt, job in zip(attempts, jobs, strict=True)
            if job and job.is_stranded and _job_of(attempt) in waiting
            if self._is_own(attempt, "waiting", waiting[_job_of(attempt)])
        ]

    def _require_own(self, attempts: dict[tuple[str, int], Attempt]) -> None:
        queued = [("waiting", ticket) for ticket in self.queue.tickets("waiting")]
        queued += [("started", ticket) for ticket in self.queue.running()]
        for stage, ticket in queued:
            attempt = attempts.get(ticket.job)
            if attempt and os.getuid() != 0 and not self._is_own(attempt, stage, ticket):
                owner = user_name(attempt.spec.uid)
                raise UsageError(
                    f"The job of {attempt.xp_folder.name} belongs to {owner}. Ask them to cancel it."
                )

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        """It only deletes files and sends signals, so it works on a full disk."""
        chosen = {_job_of(attempt): attempt for attempt in attempts}
        self._require_own(chosen)
        for ticket in self.queue.tickets("waiting"):
            if ticket.job in chosen:
                self.queue.remove("waiting", ticket.name)
        patience = time.monotonic() + SPAWN_SECONDS
        while True:
            running = {
                ticket: entry
                for ticket, entry in self.queue.running().items()
                if ticket.job in chosen
            }
            # Until it is spawned, a job has no parent, and its runner's process stands in for its own.
            if all(entry.parent for entry in running.values()) or time.monotonic() > patience:
                break
            time.sleep(0.05)
        for ticket, entry in running.items():
            if entry.parent and chosen[ticket.job].is_overdue():
                processes.kill(entry.process)
            elif entry.parent:
                processes.send(entry.process, signal.SIGTERM)
        for token in {token for token, _ in chosen}:
            if not self.queue.has_jobs_of(token):
                forget(token)
