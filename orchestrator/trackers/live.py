"""The process that sends one attempt to one tracker while it runs.

    python -m orchestrator.trackers.live ATTEMPT_FOLDER TRACKER PARENT_PID

`worker/tracker_processes.py` starts it, and closes its stdin when the attempt has ended. Its stdout
has the cause of its first failure, for the attempt's log.
"""

import os
import select
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ..experiment.attempt import Attempt, as_shown
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..secrets import envfile
from ..states.status import Status, read_records
from ..util import processes
from .base import cause_of, connect, quiet_libraries
from .export import Export
from .ledger import Busy
from .source import RunSource, grids_by_sig

PAUSE_SECONDS, MAX_PAUSE_SECONDS = 5.0, 120.0
BUSY_PAUSE_SECONDS = 0.5
REST = 10
"""It rests this many times as long as it has worked, and so takes a small share of one core."""


def _status(attempt: Attempt, is_over: bool) -> Status:
    """Return the attempt's status from its own records, without asking the scheduler."""
    status = Status(XP(attempt.xp_folder), attempt.spec.kind)
    read_records(status)
    exit_record = attempt.exit_record() if is_over else None
    if exit_record is None:
        status.state = State.UNKNOWN if is_over else State.RUNNING
    elif exit_record.state == State.REQUEUED:
        status.state, status.reason = State.PENDING, Reason.requeued(exit_record.reason)
    else:
        status.state, status.reason = as_shown(exit_record.state, exit_record.reason)
    return status


class _Sender:
    """The connection to the tracker, which is made when needed and dropped when it fails."""

    def __init__(self, attempt: Attempt, tracker: str) -> None:
        self._attempt, self._tracker = attempt, tracker
        self._source = RunSource(XP(attempt.xp_folder))
        self._export: Export | None = None
        self._grid: str | None = None

    def send(self, is_over: bool) -> None:
        """Send what is new, trying twice: Slurm's SIGTERM ends the process that W&B keeps."""
        export = self._connect(is_over)
        try:
            self._send_once(export, is_over)
        except Busy:
            raise
        except Exception:
            self._send_once(self._connect(is_over), is_over)

    def close(self) -> None:
        if self._export:
            self._export.close()

    def _connect(self, is_over: bool) -> Export:
        store = Store.of(self._source.xp)
        if self._export is None or is_over:
            self._grid = grids_by_sig(store).get(self._source.xp.sig)
        if self._export is None:
            tracker = connect(self._tracker, store, Path(self._attempt.spec.project))
            self._export = Export(self._source, tracker)
        return self._export

    def _send_once(self, export: Export, is_over: bool) -> None:
        try:
            if info := self._source.info(_status(self._attempt, is_over), self._grid):
                export.send(info)
            if is_over:
                export.close()
        except Busy:
            raise
        except Exception:
            self._export = None
            for undo in (export.close, export.tracker.reset):
                with suppress(Exception):
                    undo()
            raise


def _wait_for_end(seconds: float) -> bool:
    """Wait so long at most for the worker to say that the attempt has ended, and say if it has."""
    readable, _, _ = select.select([sys.stdin], [], [], seconds)
    return bool(readable)


def follow(attempt: Attempt, tracker: str, complaints: TextIO) -> None:
    """Send until the attempt ends. After a failure it waits longer: a network may come back."""
    sender, failures, last_cause = _Sender(attempt, tracker), 0, None
    is_over = _wait_for_end(0)
    while not attempt.is_superseded():
        started, pause = time.process_time(), PAUSE_SECONDS
        try:
            sender.send(is_over)
            failures = 0
            pause = max(pause, REST * (time.process_time() - started))
        except Busy as busy:
            if is_over and not busy.holder_follows:  # It may have read the XP before it ended.
                time.sleep(BUSY_PAUSE_SECONDS)
                continue
        except Exception as error:
            failures += 1
            pause *= 2 ** min(failures, 8)
            cause = cause_of(error)
            if last_cause is None:
                print(cause, file=complaints, flush=True)
            if cause != last_cause:
                traceback.print_exc()
            last_cause = cause
        if is_over:
            return
        is_over = _wait_for_end(min(pause, MAX_PAUSE_SECONDS))
    sender.close()


def main() -> None:
    folder, tracker, parent = sys.argv[1:]
    processes.die_with(int(parent))
    os.nice(5)
    with suppress(OSError):  # If the job runs out of memory, this process goes first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    complaints = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)  # What the libraries print is no complaint.
    with complaints, quiet_libraries():
        if attempt := Attempt.read(Path(folder)):
            envfile.load_for_job(Path(attempt.spec.project))  # So that causes are masked.
            follow(attempt, tracker, complaints)


if __name__ == "__main__":
    main()
