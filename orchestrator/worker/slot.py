"""A slot of a pack's job: a process that takes one member after another, and forks their ranks.

A fork goes on as the worker that its job would have started. The slot runs none of the user's code.
"""

import dataclasses
import json
import math
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from ..backends.job_spec import Packing
from ..backends.member import describe_turn
from ..backends.packs import Pack, record_death
from ..backends.ranks import KILL_WAIT_SECONDS, first_failure, single_machine_environments
from ..backends.registry import get_running_job
from ..backends.running import RANKS, SUBMISSION, SUPERVISOR, TURN, Placement, RunningJob
from ..errors import BackendError, RecordError
from ..experiment.attempt import KILL_AFTER_SECONDS, Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.xp import XP
from ..text import say
from ..util import processes
from .monitor import EARLY_WARNING_SECONDS, POLL_SECONDS
from .preloading import Preloader
from .signals import STOP_SIGNALS, StopFlag

TICK_SECONDS = 0.05
_OF_ONE_XP = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""Set-up lines may export these, but members that run at once can't share them."""


class _Forked(BaseException):
    """Takes a fork out of the slot's code, so that it ends as any Python does."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Member:
    """The ranks of a member that runs. Each leads a session, whose leftovers end with it."""

    def __init__(self, attempt: Attempt, pids: list[int], has_whole_turn: bool) -> None:
        self.attempt = attempt
        self.has_whole_turn = has_whole_turn
        """It began with its slot, so a later start of the job would give it no more time."""
        self._alive = dict(enumerate(pids))
        self.failures: dict[int, int] = {}
        """The exit status of each rank that has failed."""
        self._oom_kills = processes.oom_kills()
        self._kill_at = math.inf
        self._is_terminated = False

    def send(self, number: int) -> None:
        for pid in self._alive.values():
            os.kill(pid, number)

    def terminate(self, grace_seconds: float) -> None:
        """Ask the ranks to save and stop, and kill them if they take longer than this."""
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)
        if not self._is_terminated:
            self._is_terminated = True
            self.send(signal.SIGTERM)

    def has_ended(self) -> bool:
        """Whether all ranks have. When one fails, the others are stopped."""
        if time.monotonic() > self._kill_at:
            self.send(signal.SIGKILL)
        for rank, pid in list(self._alive.items()):
            has_exited, status = os.waitpid(pid, os.WNOHANG)
            if not has_exited:
                continue
            del self._alive[rank]
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
            if status:
                self.failures[rank] = os.waitstatus_to_exitcode(status)
                self.terminate(KILL_WAIT_SECONDS)
        return not self._alive

    def death(self) -> ExitRecord:
        """The exit record for ranks that have left none."""
        return first_failure(self.failures or {0: 0}, processes.oom_kills() > self._oom_kills)


def _next_attempt(latest: Attempt | None) -> Attempt | None:
    """The attempt that a member's turn runs, which is a new one if it was interrupted before."""
    if latest is None or latest.is_cancelled():
        return None
    exit_record = latest.exit_record()
    if exit_record and exit_record.state is not State.REQUEUED:
        return None
    if not (exit_record or latest.start()):
        return latest
    spec = dataclasses.replace(latest.spec, restart=latest.spec.restart + 1, created=time.time())
    attempt = XP(latest.xp_folder).claim(spec, after=latest)
    if attempt and (cancellation := latest.cancellation()):  # It came in between.
        attempt.request_cancel(cancellation.reason)
    return attempt


class Slot:
    """Runs members of a pack until none is left, or its job must stop.

    Args:
        number: Tells it from the job's other slots.
        places: How many members it runs at once. It is more than 1 if they share GPUs.
    """

    def __init__(self, pack: Pack, number: int, places: int, job: RunningJob) -> None:
        self._pack, self._number, self._places, self._job = pack, number, places, job
        ranks, whole = int(os.environ.get(RANKS, 1)), job.placement()
        cpus = max(1, whole.cpus // (places * ranks))
        self._placement = Placement(0, ranks, 0, ranks, cpus, whole.hosts, whole.job_id)
        self._placement.gpus = whole.gpus
        self.preloader = Preloader(self._placement)
        self._stop = StopFlag()
        self._running: dict[int, _Member] = {}
        self._turns = 0
        self._has_failure = False
        self._is_out_of_time = False
        self._stop_time = math.inf
        self._next_look = 0.0

    def run(self) -> int:
        """Return the slot's exit status: 0 only if every member that it ran has completed."""
        self._ask_stop_time()
        with self._stop.listening():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            self._fill_places()
            while self._running:
                time.sleep(TICK_SECONDS)
                self._check_time_limit()
                self._pass_on_stops()
                self._replace_ended()
            if self._is_out_of_time and not self._stop.requested and self._pack.waiting():
                self._job.requeue_slot()
        return int(self._has_failure)

    def _ask_stop_time(self) -> None:
        with suppress(BackendError):  # The scheduler's warning then stands in for it.
            self._stop_time = self._job.stop_time()

    def _check_time_limit(self) -> None:
        """Note when to take no more members. Those that run go by their own clocks."""
        was_warned, self._stop.warned = self._stop.warned, False
        if was_warned:
            for member in self._running.values():
                member.send(signal.SIGUSR2)
        if not self._is_out_of_time and (was_warned or time.time() >= self._stop_time - 1):
            self._ask_stop_time()  # The limit may have been extended.
            seconds_left = self._stop_time - time.time()
            is_asked_to = was_warned and seconds_left > EARLY_WARNING_SECONDS
            self._is_out_of_time = seconds_left <= 1 or is_asked_to

    def _pass_on_stops(self) -> None:
        """Stop all members if the slot is told to stop, and else those that were withdrawn."""
        if self._stop.requested:
            for member in self._running.values():
                member.terminate(KILL_AFTER_SECONDS)
        elif time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + POLL_SECONDS
            for index, member in self._running.items():
                with suppress(OSError):
                    if not self._pack.is_wanted(index):
                        member.terminate(KILL_AFTER_SECONDS)

    def _replace_ended(self) -> None:
        """Give others the places of the members that have ended."""
        try:
            if self._collect():
                self._fill_places()
        except (OSError, RecordError) as error:
            if all(member.has_ended() for member in self._running.values()):
                raise
            # A passing fault of the disk must not end the members that still run.
            say(f"warning: The job can't go on to its next XP for now: {error}")
            time.sleep(POLL_SECONDS)

    def _fill_places(self) -> None:
        is_first_round = self._turns == 0
        for index in self._pack.waiting():
            if len(self._running) == self._places or self._stop.requested or self._is_out_of_time:
                return
            if not self._pack.take(index, self._number):
                continue
            attempt = None
            with suppress(RecordError):
                attempt = _next_attempt(self._pack.attempt(index))
            if attempt is None:
                self._pack.withdraw(index)
                self._pack.put_back(index)
                continue
            self._turns += 1
            self._running[index] = _Member(attempt, self._fork_ranks(attempt), is_first_round)

    def _fork_ranks(self, attempt: Attempt) -> list[int]:
        """Start the attempt's ranks, and return their process ids."""
        ranks, supervisor = self._placement.ranks, json.dumps(processes.identify())
        is_preloaded = self.preloader.suits(attempt)
        environments = single_machine_environments(ranks, {}) if ranks > 1 else [{}]
        pids = []
        for rank, variables in enumerate(environments):
            placement = dataclasses.replace(
                self._placement, rank=rank, local_rank=rank, restart=attempt.spec.restart
            )
            variables |= {SUPERVISOR: supervisor, TURN: describe_turn(placement, self._stop_time)}
            # A fork lets signals in again once it has handlers of its own.
            signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            pid = os.fork()
            if pid == 0:
                self._become_rank(attempt.spec.index, variables, is_preloaded)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
            pids.append(pid)
        return pids

    def _become_rank(self, index: int, variables: dict[str, str], is_preloaded: bool) -> None:
        os.setsid()
        sys.argv[2:] = [str(index)]
        if not is_preloaded:
            self.preloader.undo_variables()
        for name in (RANKS, *_OF_ONE_XP):
            os.environ.pop(name, None)
        os.environ.update(variables)
        if not is_preloaded:
            worker = [sys.executable, "-u", "-P", "-m", "orchestrator.worker", *sys.argv[1:]]
            os.execv(sys.executable, worker)
        self.preloader.generators.reseed()
        raise _Forked(index)

    def _collect(self) -> bool:
        """Release the members that have ended. Returns whether there were any."""
        ended = {index: member for index, member in self._running.items() if member.has_ended()}
        for index, member in ended.items():
            if not member.attempt.has_exit_record():
                self._has_failure = True
                self._explain_silence(member)
            self._pack.release(index, behind=member.has_whole_turn)
            del self._running[index]
            self._has_failure |= bool(member.failures)
            self.preloader.learn_from(member.attempt)
        return bool(ended)

    def _explain_silence(self, member: _Member) -> None:
        """Record how a member has ended. If its job was interrupted, the next start does that."""
        if member.attempt.is_superseded():
            return
        if not self._stop.requested:
            record_death(member.attempt, member.death())
            return
        with suppress(BackendError):
            if self._job.interruption() is None:
                record_death(member.attempt, ExitRecord(State.CANCELLED, Reason.INTERRUPTED))


def serve(submission: Path, first: int, number: int) -> int:
    """Be a slot of the pack that begins with the member `first`, and then exit.

    Returns:
        Only in a fork: the index of the member that it is a rank of.
    """
    os.environ[SUBMISSION] = str(submission)
    packing = Packing.read(submission)
    if packing is None:
        say(f"error: This node doesn't see {submission}. All nodes must see the same XP folder.")
        sys.exit(1)
    pack = Pack(submission, first // packing.xps_per_job)
    attempt = None
    for index in pack.waiting():
        if attempt := pack.attempt(index):
            break
        pack.withdraw(index)
    if attempt is None:
        sys.exit(0)
    slot = Slot(pack, number, packing.sharers(pack.number), get_running_job(attempt.spec))
    # Until it has taken a member, the slot has nothing to save.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    slot.preloader.load(attempt)
    try:
        status = slot.run()
    except _Forked as fork:
        return fork.index
    slot.preloader.close()
    sys.exit(status)
