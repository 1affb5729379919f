"""The thread beside the user's code, which writes the heartbeat and watches for reasons to stop."""

import itertools
import json
import logging
import math
import os
import sys
import threading
import time
from contextlib import suppress
from signal import SIGTERM
from typing import NoReturn

from ..backends.running import SUPERVISOR, Placement, RunningJob
from ..errors import BackendError, RecordError
from ..experiment.attempt import HEARTBEAT_SECONDS, Attempt, ExitRecord, Heartbeat
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..util import processes, records
from .context import Run
from .environment import remove_scratch
from .exits import end_stopped, status_of_stopped
from .failures import await_exit_record
from .fence import SUPERSEDED
from .masking import drain
from .sentinel import BEAT_SECONDS
from .stopping import seconds_to_stop
from .tracker_processes import TrackerProcesses
from .watchdog import Watchdog

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.1
POLL_SECONDS = 2.0
"""How often the XP folder is read, and how often progress is written."""
EARLY_WARNING_SECONDS = 70
"""Slurm may send the time limit's warning up to a minute earlier than asked."""
RANK_0_SECONDS = 60
"""How long the other ranks of a stopped job wait for it. A controller may time out many times."""
STOPPING = "stopping"
"""The file by which rank 0 tells the ranks that don't ask the scheduler that time is up."""


class Monitor:
    """Watches for a cancellation, the time limit, a hang, a failed rank and a newer attempt.

    A solver is only asked to stop, through `run.stop`. Code that holds `run.stopper` is too, until
    its time is up. In every other case the monitor ends the process.
    """

    def __init__(
        self,
        run: Run,
        attempt: Attempt,
        job: RunningJob,
        placement: Placement,
        trackers: TrackerProcesses,
    ) -> None:
        self.out_of_time = False
        """The stop was requested because the time limit is near."""
        self._run = run
        self._attempt = attempt
        self._job = job
        self._placement = placement
        self._trackers = trackers
        self._watchdog = Watchdog(run, attempt, placement.rank)
        self._thread = threading.Thread(target=self._watch, name="orch-monitor", daemon=True)
        self._finished = threading.Event()
        self._asks_scheduler = placement.rank == 0 or job.is_asked_by_all
        self._supervisor = json.loads(os.environ.get(SUPERVISOR, "null"))
        self._stop_time = math.inf
        self._stop_deadline: float | None = None
        self._last_poll = -math.inf
        self._flags_at_last_poll = (False, run.hang_seconds)
        self._last_report: dict[str, object] | None = None
        self._heartbeat = Heartbeat(
            process=processes.identify(),
            job_id=placement.job_id,
            hosts=placement.hosts,
            ranks=placement.ranks,
            started=time.time(),
            heartbeat=0,
            gpus=placement.gpus,
        )

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Stop watching, and write the last heartbeat."""
        self._finished.set()
        self._thread.join()
        self._watchdog.close()
        self._beat()

    def _watch(self) -> None:
        self._beat()
        if self._asks_scheduler:
            self._ask_stop_time()
        for tick in itertools.count(1):
            if self._finished.wait(TICK_SECONDS):
                return
            try:
                self._tick(tick)
            except Exception:  # Without this thread the job would neither beat nor stop.
                logger.exception("orch's monitor has met an error, and goes on.")
                self._finished.wait(POLL_SECONDS)

    def _tick(self, tick: int) -> None:
        if self._supervisor and tick % 10 == 0 and not processes.is_alive(self._supervisor):
            self._abort("The command that started this rank was killed.")
        if self._asks_scheduler:
            self._check_time_limit()
        is_stopping = self._run.stop.requested
        flags = (is_stopping, self._run.hang_seconds)
        if time.monotonic() - self._last_poll > POLL_SECONDS or flags != self._flags_at_last_poll:
            self._last_poll = time.monotonic()
            self._flags_at_last_poll = flags
            with suppress(OSError, RecordError):  # A passing fault must not end the run.
                self._poll()
        if is_stopping and not self._run.stops_itself and not self._leaves_time_to_stop():
            self._end_stopped_rank()
        self._check_progress()

    def _leaves_time_to_stop(self) -> bool:
        """Whether the code is about to act on the stop by itself, and still has time to."""
        if not (self._run.stopper and self._run.stopper.is_held):
            return False
        if self._stop_deadline is None:
            self._stop_deadline = time.monotonic() + seconds_to_stop(self._attempt, self._run.stop)
        if time.monotonic() < self._stop_deadline:
            return True
        logger.error(
            "The code has not stopped in time, and is ended. "
            "If it needs longer to save, raise slurm.signal_delay_s."
        )
        return False

    def _beat(self) -> None:
        if self._placement.rank != 0:
            return
        self._last_report = dict(self._run.report)
        vars(self._heartbeat).update(self._last_report, heartbeat=time.time())
        with suppress(OSError):
            if not self._attempt.is_superseded():
                self._attempt.beat(self._heartbeat)

    def _poll(self) -> None:
        """Act on what other processes have written, and renew the heartbeat if it is due."""
        attempt = self._attempt
        self._trackers.report_failures()
        if attempt.is_superseded():
            self._abort(SUPERSEDED)
        exit_record = attempt.exit_record()
        if exit_record and exit_record.reason is Reason.HANG:
            self._watchdog.dump_stacks()
        if exit_record and exit_record.state == State.FAILED:
            self._abort(f"Stopping, since another rank failed: {exit_record.message}")
        self._watchdog.renew_sentinel(grace_seconds=5 * POLL_SECONDS)
        is_told = not self._asks_scheduler and STOPPING in records.names_in(attempt.folder)
        if is_told or attempt.cancellation():
            self._run.stop.requested = True
        is_old = self._heartbeat.age_seconds > HEARTBEAT_SECONDS
        if is_old or self._run.report != self._last_report:
            self._beat()

    def _ask_stop_time(self) -> None:
        if self._placement.rank != 0 and not self._run.stop.warned:
            return
        try:
            self._stop_time = self._job.stop_time()
        except BackendError as error:
            logger.debug(
                "The time limit is unknown, so only the scheduler's warning will announce it: %s",
                error,
            )

    def _check_time_limit(self) -> None:
        """Request a stop when time is up, or on a warning that can't be about the time limit."""
        stop = self._run.stop
        if stop.requested or not (stop.warned or time.time() >= self._stop_time):
            return
        self._ask_stop_time()  # The limit may have been extended.
        seconds_left = self._stop_time - time.time()
        self.out_of_time = seconds_left <= 1
        stop.requested = self.out_of_time or (stop.warned and seconds_left > EARLY_WARNING_SECONDS)
        stop.warned = False
        if stop.requested and not self._job.is_asked_by_all and self._placement.ranks > 1:
            with suppress(OSError):
                (self._attempt.folder / STOPPING).touch()

    def _check_progress(self) -> None:
        """End the attempt if the code hangs."""
        limit = self._run.hang_seconds
        if not (limit and self._watchdog.is_overdue()):
            return
        # After a suspension, the sentinel needs a moment to tell of it.
        if self._finished.wait(2 * BEAT_SECONDS) or not self._watchdog.is_overdue():
            return
        message = (
            f"No progress for {limit / 60:.3g} minutes. Every rank's stack is in "
            f"{self._attempt.stacks}. If the work is just slow, raise watchdog.hang_minutes."
        )
        logger.error("%s", message)
        self._watchdog.dump_stacks()
        self._drain_metrics()
        with suppress(OSError):
            self._attempt.end(ExitRecord(State.FAILED, Reason.HANG, message))
        if self._placement.ranks > 1:
            # Once this rank exits the others are killed, so let them print their stacks.
            time.sleep(2 * POLL_SECONDS)
        self._abort("Ending the attempt.")

    def _end_stopped_rank(self) -> NoReturn:
        """End a rank whose code doesn't watch for a request to stop."""
        self._beat()
        if callbacks := self._run.stop_callbacks:
            callbacks.run(self._beat, seconds_to_stop(self._attempt, self._run.stop))
        self._drain_metrics()
        status = 1
        if not self._asks_scheduler:
            # Rank 0 records why the job stopped, unless it has died. Any other status than 0 has
            # the scheduler kill it, which must not be before it has requeued the job.
            with suppress(OSError, RecordError):
                await_exit_record(self._attempt, RANK_0_SECONDS)
                status = 0 if self._attempt.exit_record() else 1
        elif not self._has_lost_a_rank():
            with suppress(OSError):  # The job must stop even on a full disk.
                end_stopped(self._run, self._attempt, self._job, self.out_of_time)
            status = status_of_stopped(self._attempt)
        self._abort("Stopped by a signal.", status)

    def _drain_metrics(self) -> None:
        if self._run.follower:
            self._run.follower.drain()

    def _has_lost_a_rank(self) -> bool:
        if self._placement.ranks > 1 and self._run.stop.signal == SIGTERM:
            with suppress(BackendError):
                return self._job.has_lost_a_rank()
        return False

    def _abort(self, why: str, status: int = 1) -> NoReturn:
        """End the process from this thread, whatever the user's code is doing."""
        logger.error("%s", why)
        self._drain_metrics()
        self._beat()
        with suppress(OSError, ValueError):
            sys.stdout.flush()
        self._trackers.finish(hurried=True)
        remove_scratch()
        processes.kill_children()
        drain()
        os._exit(status)
