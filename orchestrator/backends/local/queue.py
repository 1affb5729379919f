"""The local queue of an XP folder: one file per job, in `waiting/` and then in `started/`.

Everyone who shares the XP folder shares its queue, so nothing private is kept here.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from ...errors import RecordError
from ...util import processes, records
from ...util.processes import Process
from ..base import JobKey

Stage = Literal["waiting", "started", "runners"]
"""The queue's folders."""


@dataclass
class QueuedJob:
    """A job's file. Keep its format: a runner of an earlier orch deletes files of any other."""

    token: str
    index: int
    command: list[str]
    cwd: str
    log: str
    ranks: int
    gpus: int
    cpus: int
    all_gpus: list[str]
    """What its submitter could use of the machine, like `all_cpus`."""
    all_cpus: int
    process: Process
    """While the job waits, the runner that was to start it. Once started, the job."""
    given_gpus: list[str] = field(default_factory=list)
    parent: Process | None = None
    """The runner that started it. The job has ended only once that has seen how."""

    @property
    def runner(self) -> Process:
        return self.parent or self.process

    @property
    def slot(self) -> int | None:
        """Its number among the slots of a pack, which follows the index in its command."""
        numbers = [word for word in self.command[-2:] if word.isdecimal()]
        return int(numbers[1]) if len(numbers) == 2 else None

    def is_alive(self) -> bool:
        return bool(processes.is_alive(self.process) or processes.is_alive(self.runner))


class Ticket(NamedTuple):
    """What the name of a job's file says: TIME[+RESTART]-TOKEN_INDEX, and once started @RUNNER."""

    name: str
    queued_ns: int
    restart: int
    """How many times the job has been started before."""
    token: str
    job_index: int

    @classmethod
    def parse(cls, name: str) -> "Ticket | None":
        when, _, job = name.partition("@")[0].partition("-")
        queued_ns, _, restart = when.partition("+")
        token, _, index = job.partition("_")
        try:
            return cls(name, int(queued_ns), int(restart or 0), token, int(index))
        except ValueError:
            return None

    @property
    def key(self) -> JobKey:
        return self.token, self.job_index


@dataclass
class _RunnerRecord:
    FORMAT = 2

    process: Process
    token: str = ""
    """The submission whose jobs it starts."""


@dataclass(frozen=True)
class Queue:
    """The queue's files. Several processes change them at once, without a lock."""

    folder: Path

    def create(self) -> None:
        for stage in get_args(Stage):
            (self.folder / stage).mkdir(parents=True, exist_ok=True)

    def path(self, stage: Stage, name: str) -> Path:
        return self.folder / stage / name

    def add(self, job: QueuedJob, restart: int = 0) -> None:
        """Put a job at the end of the line."""
        when = f"{time.time_ns()}+{restart}" if restart else time.time_ns()
        records.write(self.path("waiting", f"{when}-{job.token}_{job.index}"), job)

    def tickets(self, stage: Stage) -> list[Ticket]:
        """The jobs in `waiting` or `started`, in the order that they were queued."""
        tickets = map(Ticket.parse, sorted(records.names_in(self.folder / stage)))
        return [ticket for ticket in tickets if ticket]

    def read(self, stage: Stage, name: str) -> QueuedJob | None:
        """The job, or None if its file is gone or can't be read."""
        try:
            return records.read(self.path(stage, name), QueuedJob)
        except RecordError:
            return None

    def remove(self, stage: Stage, name: str) -> bool:
        """Delete a file. Of several callers, one gets True."""
        try:
            self.path(stage, name).unlink()
        except FileNotFoundError:
            return False
        return True

    def is_own(self, stage: Stage, name: str) -> bool:
        """Whether this user wrote the file."""
        try:
            return self.path(stage, name).stat().st_uid == os.getuid()
        except FileNotFoundError:
            return False

    def running(self) -> dict[Ticket, QueuedJob]:
        """The started jobs that haven't ended."""
        jobs = {ticket: self.read("started", ticket.name) for ticket in self.tickets("started")}
        return {ticket: job for ticket, job in jobs.items() if job and job.is_alive()}

    def has_jobs_of(self, token: str) -> bool:
        """Whether a job of this submission waits or runs."""
        # In this order, since a job that is requeued enters `waiting` before it leaves `started`.
        return any(ticket.token == token for ticket in (*self.running(), *self.tickets("waiting")))

    def add_runner(self, token: str, process: Process) -> None:
        records.write(self.path("runners", str(process["pid"])), _RunnerRecord(process, token))

    def runners(self) -> dict[str, Process]:
        """The living runner of each submission that has one. Records of dead ones are deleted."""
        living = {}
        for name in records.names_in(self.folder / "runners"):
            with suppress(RecordError, OSError):
                runner = records.read(self.path("runners", name), _RunnerRecord)
                if runner and processes.is_alive(runner.process):
                    living[runner.token] = runner.process
                elif self.is_own("runners", name):
                    self.remove("runners", name)
        return living
