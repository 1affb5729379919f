"""The runner of one submission: python -m orchestrator.backends.local.runner QUEUE TOKEN

It starts the submission's jobs as room frees up, holds them to their time limit, and exits when it
has none left. It has its submitter's environment and user, and starts no job of anyone else.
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
from ..log_causes import death_line
from ..packs import Pack
from ..ranks import KILL_WAIT_SECONDS
from ..running import CPUS, RANKS
from ..tails import MemberTails, PipedTail
from . import inside
from .bookings import Booking, book, current_bookings, release, room_for
from .queue import Queue, QueuedJob, Ticket
from .submitter import forget, revive_runners

POLL_SECONDS = 0.1
IDLE_POLL_SECONDS = 0.5
REVIVE_SECONDS = 5

# In Slurm's words, which `log_causes` reads.
_OUT_OF_MEMORY = "orch: error: the kernel killed the job: Out Of Memory"
_OUT_OF_TIME = (
    "orch: error: the job didn't stop when it was warned, and was killed DUE TO TIME LIMIT"
)


def _append_to_log(job: QueuedJob, line: str) -> None:
    with suppress(OSError), open(job.log, "a") as log:
        print(line, file=log)


def _pack_of(slot: QueuedJob) -> Pack:
    return Pack(Path(slot.log).parent, slot.index)


@dataclass
class StartedJob:
    """A job that this runner watches."""

    job: QueuedJob
    deadline: float
    child: "subprocess.Popen[bytes] | None" = None
    """None if an earlier runner started it."""
    tail: PipedTail | None = None
    oom_kills: int = field(default_factory=processes.oom_kills)
    """The kernel's count when it started."""

    def has_ended(self) -> bool:
        if self.child:
            return self.child.poll() is not None
        return not processes.is_alive(self.job.process)

    def log_death(self) -> None:
        """Say in the job's log what has killed it, if anything has."""
        status = self.child.returncode if self.child else 0
        if status == -signal.SIGKILL and self.oom_kills < processes.oom_kills():
            _append_to_log(self.job, _OUT_OF_MEMORY)
        elif status < 0:
            _append_to_log(self.job, death_line(0, -status))

    def kill_at_time_limit(self) -> None:
        _append_to_log(self.job, _OUT_OF_TIME)
        self.deadline = math.inf
        self.oom_kills = sys.maxsize  # This SIGKILL is not the kernel's.
        # Frozen first, or it would blame its ranks' deaths on something else.
        processes.send(self.job.process, signal.SIGSTOP)
        processes.kill(self.job.process)


class QueueRunner:
    """Starts and watches the jobs of the submission `token`."""

    def __init__(self, queue: Queue, token: str) -> None:
        self.queue = queue
        self.token = token
        self.process = processes.identify()
        self.time_limit = float(os.environ[inside.TIME_LIMIT])
        self.lenders = inside.own_bookings()
        """The bookings of the jobs that made this submission, whose room it may use."""
        self.started: dict[str, StartedJob] = {}
        """By the name of the job's file, which is also that of its booking."""
        self.first_in_line: Ticket | None = None
        """The job that waits for room, if it is this runner's turn."""
        self.place_in_line = f"waiting@{self.process['pid']}"
        """The name of that job's booking."""
        self.other_runners: dict[str, Process] = {}
        """As last seen. There can be dozens, and each looks several times a second."""
        self._member_tails: dict[Pack, MemberTails] = {}
        self._last_error = ""

    def run(self) -> None:
        self._adopt_jobs()
        last_revival = time.monotonic()
        while True:
            turn_began = time.monotonic()
            if not self._take_turn():
                break
            is_active = self.started or self.first_in_line
            if is_active and turn_began - last_revival > REVIVE_SECONDS:
                revive_runners(self.queue)
                last_revival = turn_began
            # On a slow disk or a busy machine, it works at most a sixth of the time.
            backoff = min(5, 5 * (time.monotonic() - turn_began))
            time.sleep((POLL_SECONDS if is_active else IDLE_POLL_SECONDS) + backoff)
        forget(self.token)
        self.queue.remove("runners", str(os.getpid()))

    def _take_turn(self) -> bool:
        """Look after the jobs once. Returns whether any is left."""
        try:
            packs = self._running_packs()
            self._watch_jobs()
            self._run_member_tails(packs)
            return self._start_jobs() or bool(self.started)
        except (OSError, OrchError) as error:  # A full disk, say. The jobs wait until that is over.
            if repr(error) != self._last_error:
                with suppress(OSError):
                    print(f"{time.ctime()}: jobs of {self.token} can't start: {error}", flush=True)
            self._last_error = repr(error)
            return True

    def _adopt_jobs(self) -> None:
        """Take over the jobs that an earlier runner of this submission has started."""
        bookings = current_bookings()
        for ticket in self.queue.tickets("started"):
            job = self.queue.read("started", ticket.name) if ticket.token == self.token else None
            if job and not processes.is_alive(job.runner):
                deadline = bookings[ticket.name].deadline if ticket.name in bookings else math.inf
                self.started[ticket.name] = StartedJob(job, deadline)

    def _watch_jobs(self) -> None:
        for name, started in list(self.started.items()):
            if started.has_ended():
                started.log_death()
                if started.job.slot is not None:
                    _pack_of(started.job).settle(started.job.slot)
                self._give_back(name)
                del self.started[name]
                if started.tail and started.child:
                    started.tail.run(has_completed=started.child.returncode == 0)
            elif time.monotonic() > started.deadline + KILL_WAIT_SECONDS:
                started.kill_at_time_limit()

    def _run_member_tails(self, packs_before: set[Pack]) -> None:
        """Run the tails of the members that have ended, and at once those of a pack's last."""
        running = self._running_packs()
        for pack in packs_before:
            if pack not in self._member_tails:
                self._member_tails[pack] = MemberTails(pack)
            if pack in running:
                self._member_tails[pack].poll()
            else:
                waiting = {ticket.key for ticket in self.queue.tickets("waiting")}
                self._member_tails[pack].start(is_job_over=(self.token, pack.number) not in waiting)

    def _running_packs(self) -> set[Pack]:
        jobs = [started.job for started in self.started.values()]
        return {_pack_of(job) for job in jobs if job.slot is not None}

    def _give_back(self, name: str) -> None:
        self.queue.remove("started", name)
        release(name)

    def _start_jobs(self) -> bool:
        """Start as many jobs as have room. Returns whether any is left to start later."""
        tokens_ahead: set[str] = set()
        for ticket in self.queue.tickets("waiting"):
            if ticket.token != self.token:
                tokens_ahead.add(ticket.token)
                continue
            job = self._read_or_drop(ticket)
            if job is None:
                continue
            if not os.path.isdir(job.cwd):
                break  # The project has moved. Its jobs wait for `orch grid` in its new place.
            if self._must_let_pass(tokens_ahead) or self._is_still_stopping(job):
                self._leave_line()
                return True
            if not self._start(ticket, job):
                self._stand_in_line(ticket, job)
                return True
        self._leave_line()
        if self.time_limit == math.inf:  # Else a job may yet be requeued.
            forget(self.token)
        return False

    def _read_or_drop(self, ticket: Ticket) -> QueuedJob | None:
        try:
            return records.read(self.queue.path("waiting", ticket.name), QueuedJob)
        except RecordError:  # Its attempt will show as never started, and the queue goes on.
            self.queue.remove("waiting", ticket.name)
            return None

    def _must_let_pass(self, tokens_ahead: set[str]) -> bool:
        """Whether a submission that is ahead in the queue has a runner to start its job."""
        if not tokens_ahead or (self.lenders and current_bookings().keys() & set(self.lenders)):
            return False
        seen_before = tokens_ahead & self.other_runners.keys()
        if any(processes.is_alive(self.other_runners[token]) for token in seen_before):
            return True
        self.other_runners = self.queue.runners()
        return bool(tokens_ahead & self.other_runners.keys())

    def _is_still_stopping(self, job: QueuedJob) -> bool:
        """Whether the job has requeued itself, and its last start has yet to exit."""
        return any(started.job.command == job.command for started in self.started.values())

    def _stand_in_line(self, ticket: Ticket, job: QueuedJob) -> None:
        """Tell the user's other projects what the first job of this queue waits for."""
        if ticket == self.first_in_line:
            return
        gpus = [hardware.gpu_id(gpu) for gpu in job.all_gpus] if job.gpus else []
        wanted = Booking(self.process, gpus, job.cpus, hardware.cores())
        wanted.waiting_since_ns = ticket.queued_ns
        book(self.place_in_line, wanted)
        self.first_in_line = ticket

    def _leave_line(self) -> None:
        if self.first_in_line:
            release(self.place_in_line)
            self.first_in_line = None

    def _room_for(self, ticket: Ticket, job: QueuedJob, name: str) -> list[str] | None:
        """The GPUs to give the job, whose own booking would be `name`. None if it must wait."""
        bookings = current_bookings()
        # Colleagues who share the XP folder have their bookings elsewhere.
        for other in self.queue.tickets("started"):
            unbooked = None if other.name in bookings else self.queue.read("started", other.name)
            if unbooked and processes.is_alive(unbooked.process):
                bookings[other.name] = Booking.of(unbooked)
        bookings.pop(name, None)
        bookings.pop(self.place_in_line, None)
        return room_for(job, ticket.queued_ns, self.lenders, bookings)

    def _record(self, name: str, job: QueuedJob, deadline: float = math.inf) -> None:
        booking = dataclasses.replace(
            Booking.of(job), cores=hardware.cores(), lenders=self.lenders, deadline=deadline
        )
        book(name, booking)
        records.write(self.queue.path("started", name), job)

    def _start(self, ticket: Ticket, job: QueuedJob) -> bool:
        """Start the job if there is room for it."""
        name = f"{ticket.name}@{self.process['pid']}"
        gpus = self._room_for(ticket, job, name)
        if gpus is None:
            return False
        job = dataclasses.replace(job, process=self.process, given_gpus=gpus)
        try:
            # Reserve, then look again: of two runners that go for one room, one sees the other.
            self._record(name, job)
            still_has_room = self._room_for(ticket, job, name) == gpus
            if still_has_room and self.queue.remove("waiting", ticket.name):
                self._spawn(name, job)
        finally:
            if name not in self.started:
                self._give_back(name)
        return name in self.started

    def _spawn(self, name: str, job: QueuedJob) -> None:
        deadline = time.monotonic() + self.time_limit
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": ",".join(job.given_gpus),
            RANKS: str(job.ranks),
            CPUS: str(job.cpus),
            inside.QUEUE_FILE: str(self.queue.path("started", name)),
            inside.DEADLINE: str(deadline),
            inside.BOOKINGS: " ".join([name, *self.lenders]),
        }
        tail = None
        try:
            if inside.HAS_TAIL in os.environ and job.slot is None:
                tail = PipedTail(Path(job.log).parent, [job.index], job.log)
            with open(job.log, "ab") as log:
                child = subprocess.Popen(
                    job.command,
                    cwd=job.cwd,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    pass_fds=[tail.pipe] if tail else [],
                )
        except OSError as error:
            _append_to_log(job, f"orch: error: the job can't start: {error}")
            if tail:
                tail.run(has_completed=False)
            return
        job = dataclasses.replace(job, process=processes.identify(child.pid), parent=self.process)
        self.started[name] = StartedJob(job, deadline, child, tail)
        self._record(name, job, deadline)


if __name__ == "__main__":
    sys.stdin.read()  # Until the command that started it has queued the jobs.
    QueueRunner(Queue(Path(sys.argv[1])), sys.argv[2]).run()
