"""The local queue of an XP folder: one file per job, in `waiting/` and then in `started/`.

Everyone who shares the XP folder shares its queue, so nothing private is kept here.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...errors import RecordError
from ...util import processes, records
from ...util.processes import Process


@dataclass
class Entry:
    """A job. A runner of an earlier orch, which may still be at work, deletes entries of any other format."""

    token: str
    index: int
    command: list[str]
    cwd: str
    log: str
    ranks: int
    gpus: int
    cpus: int
    all_gpus: list[str]
    all_cpus: int
    process: Process
    """While the job waits, the runner that was to start it. Once started, the job."""
    given_gpus: list[str] = field(default_factory=list)
    parent: Process | None = None
    """The runner that started it. The job has ended only once that has seen how."""

    @property
    def runner(self) -> Process:
        return self.parent or self.process

    def is_alive(self) -> bool:
        return bool(processes.is_alive(self.process) or processes.is_alive(self.runner))


class Ticket(NamedTuple):
    """What an entry's file name says: TIME[+RESTART]-TOKEN_INDEX, and in `started/` also @RUNNER."""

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
    def job(self) -> tuple[str, int]:
        return self.token, self.job_index


@dataclass
class _RunnerRecord:
    FORMAT = 2

    process: Process
    token: str = ""
    """The submission whose jobs it starts."""


@dataclass(frozen=True)
class Queue:
    folder: Path

    def create(self) -> None:
        for stage in ("waiting", "started", "runners"):
            (self.folder / stage).mkdir(parents=True, exist_ok=True)

    def add(self, entry: Entry, restart: int = 0) -> None:
        """Put a job at the end of the line."""
        when = f"{time.time_ns()}+{restart}" if restart else time.time_ns()
        records.write(self.folder / "waiting" / f"{when}-{entry.token}_{entry.index}", entry)

    def tickets(self, stage: str) -> list[Ticket]:
        """The jobs in `waiting` or `started`, in the order that they were queued."""
        tickets = map(Ticket.parse, sorted(records.names_in(self.folder / stage)))
        return [ticket for ticket in tickets if ticket]

    def read(self, stage: str, name: str) -> Entry | None:
        """The entry, or None if it is gone or can't be read."""
        try:
            return records.read(self.folder / stage / name, Entry)
        except RecordError:
            return None

    def remove(self, stage: str, name: str) -> bool:
        """Delete a file. Of several callers, one gets True."""
        try:
            (self.folder / stage / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def is_own(self, stage: str, name: str) -> bool:
        """Whether this user wrote the file."""
        try:
            return (self.folder / stage / name).stat().st_uid == os.getuid()
        except FileNotFoundError:
            return False

    def running(self) -> dict[Ticket, Entry]:
        """The started jobs that haven't ended."""
        entries = {ticket: self.read("started", ticket.name) for ticket in self.tickets("started")}
        return {ticket: entry for ticket, entry in entries.items() if entry and entry.is_alive()}

    def has_jobs_of(self, token: str) -> bool:
        """Whether a job of this submission waits or runs."""
        # A job that is requeued enters `waiting` before it leaves `started`.
        return any(ticket.token == token for ticket in (*self.running(), *self.tickets("waiting")))

    def add_runner(self, token: str, process: Process) -> None:
        records.write(self.folder / "runners" / str(process["pid"]), _RunnerRecord(process, token))

    def runners(self) -> dict[str, Process]:
        """The living runner of each submission that has one."""
        living = {}
        for name in records.names_in(self.folder / "runners"):
            with suppress(RecordError, OSError):
                runner = records.read(self.folder / "runners" / name, _RunnerRecord)
                if runner and processes.is_alive(runner.process):
                    living[runner.token] = runner.process
                elif self.is_own("runners", name):
                    self.remove("runners", name)
        return living
