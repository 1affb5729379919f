"""Submitting to the local queue, and reading states from it."""

import math
import os
import signal
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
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
from ...util.processes import Process
from .. import hardware
from ..base import Backend, Capabilities, Job, JobKey, job_log
from ..environment import job_environment
from ..job_spec import JobSpec
from ..packs import create_packs, job_key, jobs_of_members, withdraw_members
from ..registry import register
from ..running import RunningJob
from . import inside
from .queue import Queue, QueuedJob, Stage, Ticket
from .submitter import SubmitterState, forget, revive_runners, starting_runner

SPAWN_SECONDS = 2
"""How long `cancel` waits for a job that has its room to get its process."""


@dataclass
class Share:
    """What a job gets of this machine."""

    ranks: int
    gpus: int
    cpus: int

    @property
    def most_at_once(self) -> int:
        """How many such jobs the machine holds."""
        return len(hardware.gpus()) // self.gpus if self.gpus else hardware.cpus() // self.cpus


def share_for(resources: Resources) -> Share:
    """A request, scaled down to this machine. Without GPUs, each one asked for is a CPU rank."""
    all_gpus, all_cpus = len(hardware.gpus()), hardware.cpus()
    gpus = min(resources.gpus, all_gpus)
    ranks = 1 if resources.one_task_per_node else gpus or resources.gpus or resources.cpu_ranks
    if not gpus:
        cpus_per_rank = resources.cpus_per_task or resources.cpus_per_gpu or 1
        return Share(ranks, 0, min(all_cpus, ranks * cpus_per_rank))
    cpus = all_cpus * gpus // all_gpus
    installed = len(hardware.installed_gpus())
    if installed > all_gpus:  # The hidden GPUs may have other jobs, which need their cores too.
        cpus = min(cpus, (os.cpu_count() or 1) * gpus // installed)
    return Share(ranks, gpus, max(1, cpus))


@register
class LocalBackend(Backend):
    """The queue that an XP folder has for this machine."""

    name = "local"
    capabilities = Capabilities(runs_packs=True, runs_tails=True)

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
        share, packing = share_for(spec.resources), spec.packing
        summary = (
            f"{count(packing.jobs, 'job')} in the local queue, each with "
            f"{count(share.ranks, 'rank')} on {count(share.gpus, 'GPU')} "
            f"and {count(share.cpus, 'core')}"
        )
        if packing.xps_per_job > 1:
            at_once = min(packing.slots(0), share.most_at_once) * packing.sharers(0)
            summary += f" for each of {count(len(packing.members(0)), 'XP')}, {at_once} at once"
        seconds = _time_limit(spec.resources)
        if seconds != math.inf:
            summary += f", for at most {timedelta(seconds=seconds)} at a time"
        return f"# {summary}. Set-up lines don't apply.\n{super().render(spec)}"

    def submit(self, spec: JobSpec, request: str) -> list[str]:
        variables = job_environment() | {
            inside.TIME_LIMIT: str(_time_limit(spec.resources)),
            inside.BOOKINGS: " ".join(inside.own_bookings()),
        }
        if spec.has_tail:
            variables[inside.HAS_TAIL] = "1"
        submitter = SubmitterState.of_this_process(self.queue, spec.project, variables)
        share = share_for(spec.resources)
        try:
            self.queue.create()
            create_packs(spec)
            with starting_runner(spec.token, submitter) as runner:
                for index in range(spec.packing.jobs):
                    for job in _queued_jobs(spec, index, share, runner):
                        self.queue.add(job)
        except OSError as error:
            raise BackendError(
                f"The local queue in {self.queue.folder} can't take the jobs: {error}"
            ) from None
        pack_size = spec.resources.pack_size
        return [_job_id(spec.token, index // pack_size) for index in range(spec.size)]

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        revive_runners(self.queue)
        runners = self.queue.runners()
        # A job enters its next folder before it leaves the last, and a requeue takes it back to
        # `waiting`. So that is listed both before and after.
        waiting = self._waiting()
        running = {ticket.key for ticket in self.queue.running()}
        waiting |= self._waiting()
        hindrances: dict[str, str | None] = {}  # The jobs of a submission share theirs.

        def job_of(attempt: Attempt) -> Job | None:
            token, index = key = job_key(attempt)
            job_id = _job_id(token, index)
            if key in running:
                return Job(State.RUNNING, job_id=job_id)
            if key in waiting:
                if token not in hindrances:
                    hindrances[token] = self._why_stranded(attempt, waiting[key], token in runners)
                reason = Reason(hindrances[token] or "waiting for room")
                return Job(State.PENDING, reason, job_id, is_stranded=bool(hindrances[token]))
            if _moved_before_start(attempt):
                return Job(State.NEW, Reason.PROJECT_MOVED, job_id, is_whole_story=True)
            return None

        return jobs_of_members(attempts, [job_of(attempt) for attempt in attempts])

    def stranded(self, attempts: Sequence[Attempt]) -> list[Attempt]:
        jobs = self.states(attempts)
        waiting = self._waiting()
        stranded = []
        for attempt, job in zip(attempts, jobs, strict=True):
            ticket = waiting.get(job_key(attempt))
            if job and job.is_stranded and ticket and self._is_own(attempt, "waiting", ticket):
                stranded.append(attempt)
        return stranded

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        """This only deletes files and sends signals, so it works on a full disk."""
        by_key = {job_key(attempt): attempt for attempt in attempts}
        self._require_own(by_key, "waiting", self.queue.tickets("waiting"))
        self._require_own(by_key, "started", self.queue.running())
        by_key = {job_key(attempt): attempt for attempt in withdraw_members(attempts)}
        for ticket in self.queue.tickets("waiting"):
            if ticket.key in by_key:
                self.queue.remove("waiting", ticket.name)
        for key, process in self._await_processes(by_key):
            if by_key[key].is_overdue():
                processes.kill(process)
            else:
                processes.send(process, signal.SIGTERM)
        for token in {token for token, _ in by_key}:
            if not self.queue.has_jobs_of(token):
                forget(token)

    def _waiting(self) -> dict[JobKey, Ticket]:
        return {ticket.key: ticket for ticket in self.queue.tickets("waiting")}

    def _is_own(self, attempt: Attempt, stage: Stage, ticket: Ticket) -> bool:
        return attempt.spec.uid == os.getuid() or self.queue.is_own(stage, ticket.name)

    def _require_own(
        self, attempts: dict[JobKey, Attempt], stage: Stage, tickets: Collection[Ticket]
    ) -> None:
        for ticket in tickets:
            attempt = attempts.get(ticket.key)
            if attempt and os.getuid() != 0 and not self._is_own(attempt, stage, ticket):
                owner = user_name(attempt.spec.uid)
                raise UsageError(
                    f"The job of {attempt.xp_folder.name} belongs to {owner}. "
                    "Ask them to cancel it."
                )

    def _why_stranded(self, attempt: Attempt, ticket: Ticket, has_runner: bool) -> str | None:
        """What keeps a waiting job from ever starting, and what to do. None if it needs room."""
        job = self.queue.read("waiting", ticket.name)
        is_own = self._is_own(attempt, "waiting", ticket)
        if job and is_own and not os.path.isdir(job.cwd):
            return "its project has moved; `orch grid` submits it again"
        # The record of an earlier orch's runner names no submission, but the job names that runner.
        if has_runner or (job and processes.is_alive(job.runner)):
            return None
        if not is_own:
            owner = user_name(attempt.spec.uid)
            return f"its runner has died; it waits for {owner} to run `orch grid`"
        return "the environment that it was submitted from is gone; `orch grid` submits it again"

    def _await_processes(self, keys: Collection[JobKey]) -> list[tuple[JobKey, Process]]:
        """The process of each of these jobs that runs. One that is about to is waited for."""
        deadline = time.monotonic() + SPAWN_SECONDS
        while True:
            running = self.queue.running()
            jobs = [(ticket.key, job) for ticket, job in running.items() if ticket.key in keys]
            # Until it is spawned, a job has no parent, and its runner stands in for its process.
            if all(job.parent for _, job in jobs) or time.monotonic() > deadline:
                return [(key, job.process) for key, job in jobs if job.parent]
            time.sleep(0.05)


def _job_id(token: str, index: int) -> str:
    return f"{token[:6]}_{index}"


def _time_limit(resources: Resources) -> float:
    """The job's limit in seconds. As to Slurm, a setting of 0 means none."""
    options = resources.additional_parameters
    limit = options.get("time") or options.get("--time") or resources.time or 0
    return seconds_of(limit) or math.inf


def _queued_jobs(spec: JobSpec, index: int, share: Share, runner: Process) -> list[QueuedJob]:
    """The queue's entries for one job. A pack has one for each slot, which is placed by itself."""
    job = QueuedJob(
        token=spec.token,
        index=index,
        command=[*spec.worker_command(), str(index)],
        cwd=str(spec.project),
        log=str(job_log(spec.folder, index)),
        ranks=share.ranks,
        gpus=share.gpus,
        cpus=share.cpus,
        all_gpus=hardware.gpus(),
        all_cpus=hardware.cpus(),
        process=runner,
    )
    packing = spec.packing
    if packing.xps_per_job == 1:
        return [job]
    if not job.gpus:  # A GPU comes with its part of the cores, whoever shares it.
        job.cpus = min(job.all_cpus, job.cpus * packing.sharers(index))
    command = [*spec.worker_command(), str(packing.members(index)[0])]
    slots = range(min(packing.slots(index), share.most_at_once))
    return [replace(job, command=[*command, str(slot)]) for slot in slots]


def _moved_before_start(attempt: Attempt) -> bool:
    """Whether the job was started just as its project was moved, and so never found its XP."""
    with suppress(RecordError):
        has_records = attempt.exit_record() or attempt.heartbeat()
        return not has_records and not os.path.isdir(attempt.spec.project or ".")
    return False
