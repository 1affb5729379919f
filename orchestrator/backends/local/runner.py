"""python -m orchestrator.backends.local.runner QUEUE TOKEN

Starts the jobs of one submission as room frees up, holds them to their time limit, and exits when it has none left.
It has its submitter's environment and user, and starts no job of anyone else.
"""

import dataclasses
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import OrchError, RecordError
from ...util import processes, records
from ...util.processes import Process
from .. import hardware
from ..log_causes import LOCAL_OUT_OF_MEMORY, death_line
from . import inside
from .bookings import Booking, book, current_bookings, release, room_for
from .queue import Entry, Queue, Ticket
from .submitter import forget, revive_runners

POLL_SECONDS = 0.1
REVIVE_SECONDS = 5
KILL_WAIT_SECONDS = 30
"""How long a job may outlast its time limit. It is Slurm's default."""
OUT_OF_TIME = (
    "orch: error: the job didn't stop when it was warned, and was killed DUE TO TIME LIMIT"
)


@dataclass
class StartedJob:
    entry: Entry
    deadline: float
    child: "subprocess.Popen[bytes] | None" = None
    """None if an earlier runner started it."""
    oom_kills: int = field(default_factory=processes.oom_kills)
    """The kernel's count when it started."""

    def has_ended(self) -> bool:
        return (
            self.child.poll() is not None
            if self.child
            else not processes.is_alive(self.entry.process)
        )

    def ran_out_of_memory(self) -> bool:
        was_killed = self.child is not None and self.child.returncode == -signal.SIGKILL
        return was_killed and self.oom_kills < processes.oom_kills()

    def kill_at_time_limit(self) -> None:
        _log(self.entry, OUT_OF_TIME)
        self.deadline, self.oom_kills = math.inf, sys.maxsize
        processes.send(
            self.entry.process, signal.SIGSTOP
        )  # Or it would blame its ranks' deaths on something else.
        processes.kill(self.entry.process)


def _log(entry: Entry, line: str) -> None:
    with suppress(OSError), open(entry.log, "a") as log:
        print(line, file=log)


class Runner:
    def __init__(self, queue: Queue, token: str) -> None:
        self.queue, self.token = queue, token
        self.me = processes.identify()
        self.time_limit = float(os.environ[inside.TIME_LIMIT])
        self.lenders = inside.own_bookings()
        self.jobs: dict[str, StartedJob] = {}
        self.first_in_line: Ticket | None = None
        """The job that waits for room, if it is this runner's turn."""
        self.place_in_line = f"waiting@{self.me['pid']}"
        """The name of that job's booking."""
        self.ahead: dict[str, Process] = {}
        """Other submissions' runners, as last seen. There can be dozens that each look several times a second."""

    def run(self) -> None:
        self._adopt_jobs()
        revived, last_error = time.monotonic(), ""
        while True:
            began = time.monotonic()
            try:
                self._watch_jobs()
                if not self._start_jobs() and not self.jobs:
                    break
            except (
                OSError,
                OrchError,
            ) as error:  # A full disk, say. The jobs wait until that is over.
                if repr(error) != last_error:
                    with suppress(OSError):
                        print(
                            f"{time.ctime()}: jobs of {self.token} can't start: {error}", flush=True
                        )
                last_error = repr(error)
            is_active = self.jobs or self.first_in_line
            if is_active and began - revived > REVIVE_SECONDS:
                revive_runners(self.queue)
                revived = began
            time.sleep(
                POLL_SECONDS * (1 if is_active else 5) + min(5, 5 * (time.monotonic() - began))
            )
        forget(self.token)
        self.queue.remove("runners", str(os.getpid()))

    def _adopt_jobs(self) -> None:
        """Take over the jobs that an earlier runner of this submission has started."""
        bookings = current_bookings()
        for ticket in self.queue.tickets("started"):
            entry = self.queue.read("started", ticket.name) if ticket.token == self.token else None
            if entry and not processes.is_alive(entry.runner):
                deadline = bookings[ticket.name].deadline if ticket.name in bookings else math.inf
                self.jobs[ticket.name] = StartedJob(entry, deadline)

    def _watch_jobs(self) -> None:
        for name, job in list(self.jobs.items()):
            if job.has_ended():
                if job.ran_out_of_memory():
                    _log(job.entry, LOCAL_OUT_OF_MEMORY)
                elif job.child and job.child.returncode < 0:
                    _log(job.entry, death_line(0, -job.child.returncode))
                self._give_back(name)
                del self.jobs[name]
            elif time.monotonic() > job.deadline + KILL_WAIT_SECONDS:
                job.kill_at_time_limit()

    def _give_back(self, name: str) -> None:
        self.queue.remove("started", name)
        release(name)

    def _start_jobs(self) -> bool:
        """Start as many jobs as have room. Returns whether any is left that this runner may start later."""
        ahead: set[str] = set()
        for ticket in self.queue.tickets("waiting"):
            if ticket.token != self.token:
                ahead.add(ticket.token)
                continue
            try:
                entry = records.read(self.queue.folder / "waiting" / ticket.name, Entry)
            except RecordError:
                self.queue.remove(
                    "waiting", ticket.name
                )  # Its attempt shows as never started, and the queue goes on.
                continue
            if entry is None:
                continue
            if not os.path.isdir(
                entry.cwd
            ):  # The project has moved, so the jobs wait for `orch grid` in its new place.
                break
            if self._must_let_pass(ahead) or self._is_still_stopping(entry):
                self._leave_line()
                return True
            if not self._start(ticket, entry):
                self._stand_in_line(ticket, entry)
                return True
        self._leave_line()
        if self.time_limit == math.inf:  # Else a job may yet be requeued.
            forget(self.token)
        return False

    def _must_let_pass(self, tokens: set[str]) -> bool:
        """Whether one of these submissions, which are ahead in the queue, has a runner to start its job."""
        if not tokens or (self.lenders and current_bookings().keys() & set(self.lenders)):
            return False
        if any(processes.is_alive(self.ahead[token]) for token in tokens & self.ahead.keys()):
            return True
        self.ahead = self.queue.runners()
        return bool(tokens & self.ahead.keys())

    def _is_still_stopping(self, entry: Entry) -> bool:
        """Whether the job has requeued itself, and its last start has yet to exit."""
        return any(job.entry.index == entry.index for job in self.jobs.values())

    def _stand_in_line(self, ticket: Ticket, entry: Entry) -> None:
        """Tell the user's other projects what the first job of this queue waits for."""
        if ticket != self.first_in_line:
            gpus = [hardware.gpu_id(gpu) for gpu in entry.all_gpus] if entry.gpus else []
            wanted = Booking(
                self.me, gpus, entry.cpus, hardware.cores(), waiting_since_ns=ticket.queued_ns
            )
            book(self.place_in_line, wanted)
            self.first_in_line = ticket

    def _leave_line(self) -> None:
        if self.first_in_line:
            release(self.place_in_line)
            self.first_in_line = None

    def _room_for(self, ticket: Ticket, entry: Entry, own_name: str) -> list[str] | None:
        bookings = current_bookings()
        for other in self.queue.tickets(
            "started"
        ):  # Colleagues who share the XP folder have their bookings elsewhere.
            started = None if other.name in bookings else self.queue.read("started", other.name)
            if started and processes.is_alive(started.process):
                bookings[other.name] = Booking.of(started)
        for name in (own_name, self.place_in_line):
            bookings.pop(name, None)
        return room_for(entry, ticket.queued_ns, self.lenders, bookings)

    def _record(self, name: str, entry: Entry, deadline: float = math.inf) -> None:
        booking = dataclasses.replace(
            Booking.of(entry), cores=hardware.cores(), lenders=self.lenders, deadline=deadline
        )
        book(name, booking)
        records.write(self.queue.folder / "started" / name, entry)

    def _start(self, ticket: Ticket, entry: Entry) -> bool:
        """Start the job if there is room for it."""
        name = f"{ticket.name}@{self.me['pid']}"
        gpus = self._room_for(ticket, entry, name)
        if gpus is None:
            return False
        entry = dataclasses.replace(entry, process=self.me, given_gpus=gpus)
        try:
            # Reserve, then look again: of two runners that go for one room, at least one sees the other and yields.
            self._record(name, entry)
            if self._room_for(ticket, entry, name) == gpus and self.queue.remove(
                "waiting", ticket.name
            ):
                self._spawn(name, entry)
        finally:
            if name not in self.jobs:
                self._give_back(name)
        return name in self.jobs

    def _spawn(self, name: str, entry: Entry) -> None:
        deadline = time.monotonic() + self.time_limit
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": ",".join(entry.given_gpus),
            "ORCH_JOB_RANKS": str(entry.ranks),
            "ORCH_JOB_CPUS": str(entry.cpus),
            inside.ENTRY: str(self.queue.folder / "started" / name),
            inside.DEADLINE: str(deadline),
            inside.BOOKINGS: " ".join([name, *self.lenders]),
        }
        try:
            with open(entry.log, "ab") as log:
                child = subprocess.Popen(
                    entry.command,
                    cwd=entry.cwd,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            _log(entry, f"orch: error: the job can't start: {error}")
            return
        entry = dataclasses.replace(entry, process=processes.identify(child.pid), parent=self.me)
        self.jobs[name] = StartedJob(entry, deadline, child)
        self._record(name, entry, deadline)


if __name__ == "__main__":
    sys.stdin.read()  # Until the command that started it has queued the jobs.
    Runner(Queue(Path(sys.argv[1])), sys.argv[2]).run()
