"""The thread beside the user's code: it beats, and watches for cancellation, the time limit, hangs and dead peers."""

import itertools
import json
import logging
import math
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from signal import SIGTERM
from typing import NoReturn, TextIO

from ..backends.running import Placement, RunningJob
from ..errors import BackendError, RecordError
from ..experiment.attempt import HEARTBEAT_SECONDS, Attempt, ExitRecord, Heartbeat
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..util import processes, records
from .context import Run
from .environment import remove_scratch
from .exits import end_stopped
from .masking import drain
from .sentinel import BEAT_SECONDS, Sentinel
from .tracker_processes import Followers

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
LOOK_SECONDS = 2.0
"""How often the XP folder is looked at, and how often progress is written."""
EARLY_WARNING_SECONDS = 70
"""Slurm may send the time limit's warning up to a minute earlier than asked."""
RANK_0_SECONDS = 60
"""How long the other ranks of a stopped job wait for it. A controller may time out more than once."""
STOPPING = "stopping"
"""A file in the attempt's folder, by which rank 0 tells ranks that don't ask the scheduler that time is up."""


class Monitor(threading.Thread):
    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        job: RunningJob,
        placement: Placement,
        followers: Followers,
    ) -> None:
        super().__init__(name="orch-monitor", daemon=True)
        self.context, self.attempt, self.job, self.placement = run, attempt, job, placement
        self.followers = followers
        self.out_of_time = False
        self._finished = threading.Event()
        self._asks = placement.rank == 0 or job.is_asked_by_all
        self._stop_time = math.inf
        self._looked = -math.inf
        self._seen = (False, run.hang_seconds)
        self._sentinel: Sentinel | None = None
        self._supervisor = json.loads(os.environ.get("ORCH_JOB_SUPERVISOR", "null"))
        self._stacks: TextIO | None = None
        self._reported: dict[str, object] | None = None
        self._heartbeat = Heartbeat(
            process=processes.identify(),
            job_id=placement.job_id,
            hosts=placement.hosts,
            ranks=placement.ranks,
            started=time.time(),
            heartbeat=0,
            gpus=placement.gpus,
        )

    def finish(self) -> None:
        self._finished.set()
        self.join()
        if self._sentinel:
            self._sentinel.close()
        if self._stacks:
            self._stacks.close()
        self._beat()

    def run(self) -> None:
        self._beat()
        if self._asks:
            self._ask_stop_time()
        for tick in itertools.count(1):
            if self._finished.wait(TICK_SECONDS):
                return
            try:
                self._tick(tick)
            except Exception:  # Without this thread the job would neither beat nor stop.
                logger.exception("orch's monitor has met an error, and goes on.")
                self._finished.wait(LOOK_SECONDS)

    def _tick(self, tick: int) -> None:
        if self._supervisor and tick % 10 == 0 and not processes.is_alive(self._supervisor):
            self._abort("The command that started this rank was killed.")
        if self._asks:
            self._watch_clock()
        requested, limit = self.context.stop.requested, self.context.hang_seconds
        if time.monotonic() - self._looked > LOOK_SECONDS or (requested, limit) != self._seen:
            self._looked, self._seen = time.monotonic(), (requested, limit)
            with suppress(
                OSError, RecordError
            ):  # A passing fault of the file system must not end the run.
                self._look()
        if requested and not self.context.stops_itself:
            self._end_rank()
        self._watch_progress()

    def _leave_out_pauses(self) -> None:
        """Time in which the job was suspended is no time without progress."""
        if self._sentinel and (seconds := self._sentinel.new_pauses()):
            self.context.last_progress = min(time.monotonic(), self.context.last_progress + seconds)

    def _is_overdue(self) -> bool:
        self._leave_out_pauses()
        limit = self.context.hang_seconds
        return bool(limit and time.monotonic() - self.context.last_progress >= limit)

    def _end_rank(self) -> NoReturn:
        """End a rank whose code doesn't watch for a request to stop."""
        self._beat()
        if last_calls := self.context.last_calls:
            last_calls.make(self._beat)
        if not self._asks:
            self._await_rank_0()
        elif not self._has_lost_a_rank():
            with suppress(
                OSError
            ):  # On a full disk the ending can't be recorded, and the job must still stop.
                end_stopped(self.context, self.attempt, self.job, self.out_of_time)
        self._abort("Stopped by a signal.", status=1 if self._asks else self._status_for_rank_0())

    def _await_rank_0(self) -> None:
        """It records why the job stopped, unless it is the one that has died."""
        deadline = time.monotonic() + RANK_0_SECONDS
        with suppress(OSError, RecordError):
            while self.attempt.exit_record() is None and time.monotonic() < deadline:
                time.sleep(TICK_SECONDS)

    def _status_for_rank_0(self) -> int:
        """Any other than 0 has the scheduler kill rank 0, which must not be before it has requeued the job."""
        with suppress(OSError, RecordError):
            return 0 if self.attempt.exit_record() else 1
        return 1

    def _has_lost_a_rank(self) -> bool:
        with suppress(BackendError):
            return (
                self.placement.ranks > 1
                and self.context.stop.signal == SIGTERM
                and self.job.has_lost_a_rank()
            )
        return False

    def _ask_stop_time(self) -> None:
        if self.placement.rank == 0 or self.context.stop.warned:
            try:
                self._stop_time = self.job.stop_time()
            except BackendError as error:
                logger.debug(
                    "The time limit is unknown, so only the scheduler's warning will announce it: %s",
                    error,
                )

    def _watch_clock(self) -> None:
        stop = self.context.stop
        if stop.requested or not (stop.warned or time.time() >= self._stop_time):
            return
        self._ask_stop_time()  # The limit may have been extended.
        left = self._stop_time - time.time()
        self.out_of_time = left <= 1
        stop.requested = self.out_of_time or (stop.warned and left > EARLY_WARNING_SECONDS)
        stop.warned = False
        if stop.requested and not self.job.is_asked_by_all and self.placement.ranks > 1:
            with suppress(OSError):
                (self.attempt.folder / STOPPING).touch()

    def _look(self) -> None:
        self.followers.look()
        if self.attempt.is_superseded():
            self._abort(
                "The XP was cleared or has a newer attempt, so this one stops without writing."
            )
        exit_record = self.attempt.exit_record()
        if exit_record and exit_record.reason is Reason.HANG:
            self._dump_stacks()
        if exit_record and exit_record.state == State.FAILED:
            self._abort(f"Stopping, since another rank failed: {exit_record.message}")
        if limit := self.context.hang_seconds:
            self._sentinel = self._sentinel or Sentinel(self._stacks_file())
        if self._sentinel:
            self._sentinel.allow(limit + 5 * LOOK_SECONDS if limit else math.inf)
        is_told = not self._asks and STOPPING in records.names_in(self.attempt.folder)
        if is_told or self.attempt.cancellation():
            self.context.stop.requested = True
        if (
            self.context.report != self._reported
            or time.time() - self._heartbeat.heartbeat > HEARTBEAT_SECONDS
        ):
            self._beat()

    def _watch_progress(self) -> None:
        limit = self.context.hang_seconds
        # After a suspension, the sentinel needs a moment to tell of it.
        if (
            not (limit and self._is_overdue())
            or self._finished.wait(2 * BEAT_SECONDS)
            or not self._is_overdue()
        ):
            return
        message = (
            f"No progress for {limit / 60:.3g} minutes. Every rank's stack is in {self.attempt.stacks}. "
            "If the work is just slow, raise watchdog.hang_minutes."
        )
        logger.error("%s", message)
        self._dump_stacks()
        with suppress(OSError):
            self.attempt.end(ExitRecord(State.FAILED, Reason.HANG, message))
        if self.placement.ranks > 1:
            time.sleep(
                2 * LOOK_SECONDS
            )  # Once this rank exits the others are killed, so let them print theirs.
        self._abort("Ending the attempt.")

    def _stacks_file(self) -> TextIO:
        self._stacks = self._stacks or self.attempt.stacks.open("a")
        return self._stacks

    def _dump_stacks(self) -> None:
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        stacks = [
            f"Rank {self.placement.rank}, {names.get(ident)}:\n{''.join(traceback.format_stack(frame))}\n"
            for ident, frame in sys._current_frames().items()
            if ident != self.ident
        ]
        with suppress(OSError):
            print("".join(stacks), end="", file=self._stacks_file(), flush=True)

    def _beat(self) -> None:
        if self.placement.rank != 0:
            return
        self._reported = dict(self.context.report)
        vars(self._heartbeat).update(self._reported, heartbeat=time.time())
        with suppress(OSError):
            if not self.attempt.is_superseded():
                self.attempt.beat(self._heartbeat)

    def _abort(self, why: str, status: int = 1) -> NoReturn:
        logger.error("%s", why)
        self._beat()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        self.followers.finish(hurried=True)
        remove_scratch()
        processes.kill_children()
        drain()
        os._exit(status)
