"""python -m orchestrator.trackers.live ATTEMPT_FOLDER TRACKER PARENT_PID

The process that follows one attempt for one tracker. `worker/followers.py` starts it and ends it.
"""

import os
import select
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from ..experiment.attempt import Attempt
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
from .source import Source, grids_by_sig

PAUSE_SECONDS, MAX_PAUSE_SECONDS = 5.0, 120.0
BUSY_PAUSE_SECONDS = 0.5
REST = 10
"""It rests this many times as long as it has worked, and so takes a small share of one core."""


def _status(attempt: Attempt, is_over: bool) -> Status:
    """The attempt knows its own state, so the scheduler isn't asked."""
    status = Status(XP(attempt.xp_folder), attempt.spec.kind)
    read_records(status)
    if (exit_record := attempt.exit_record() if is_over else None) is None:
        status.state = State.UNKNOWN if is_over else State.RUNNING
    elif exit_record.state == State.REQUEUED:
        status.state, status.reason = State.PENDING, Reason.requeued(exit_record.reason)
    else:
        status.state, status.reason = exit_record.state, exit_record.reason
    return status


class _Follower:
    def __init__(self, attempt: Attempt, tracker: str) -> None:
        self._attempt, self._tracker = attempt, tracker
        self._source = Source(XP(attempt.xp_folder))
        self._export: Export | None = None
        self._grid: str | None = None

    def _connected(self, is_over: bool) -> Export:
        store = Store.of(self._source.xp)
        if self._export is None or is_over:
            self._grid = grids_by_sig(store).get(self._source.xp.sig)
        if self._export is None:
            self._export = Export(
                self._source, connect(self._tracker, store, Path(self._attempt.spec.project))
            )
        return self._export

    def _send(self, export: Export, is_over: bool) -> None:
        try:
            if about := self._source.about(_status(self._attempt, is_over), self._grid):
                export.send(about)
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

    def send(self, is_over: bool) -> None:
        """A connection that breaks is made anew at once: Slurm's SIGTERM ends the process that W&B keeps."""
        export = self._connected(is_over)
        try:
            self._send(export, is_over)
        except Busy:
            raise
        except Exception:
            self._send(self._connected(is_over), is_over)

    def close(self) -> None:
        if self._export:
            self._export.close()


def _is_told_to_finish(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def follow(attempt: Attempt, tracker: str, complaints: TextIO) -> None:
    """A failure is told once, and tried again at longer and longer intervals: a network may come back."""
    follower, failures, last_cause = _Follower(attempt, tracker), 0, None
    is_over = _is_told_to_finish(0)
    while not attempt.is_superseded():
        started = time.process_time()
        try:
            follower.send(is_over)
            if is_over:
                return
            failures = 0
            pause = max(PAUSE_SECONDS, REST * (time.process_time() - started))
        except Busy as busy:
            if is_over and busy.holder_follows:
                return
            if is_over:  # Whoever has the claim may have read the XP before it ended.
                time.sleep(BUSY_PAUSE_SECONDS)
                continue
            pause = PAUSE_SECONDS
        except Exception as error:
            failures += 1
            pause = PAUSE_SECONDS * 2 ** min(failures, 8)
            if last_cause is None:
                print(cause_of(error), file=complaints, flush=True)
            if last_cause != (last_cause := cause_of(error)):
                traceback.print_exc()
            if is_over:
                return
        is_over = _is_told_to_finish(min(pause, MAX_PAUSE_SECONDS))
    follower.close()


def main() -> None:
    folder, tracker, parent = sys.argv[1:]
    processes.die_with(int(parent))
    os.nice(5)
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(
            "1000"
        )  # If the job runs out of memory, this goes first.
    with (
        open(os.dup(1), "w", encoding="utf-8", errors="backslashreplace") as complaints,
        quiet_libraries(),
    ):
        os.dup2(2, 1)
        if attempt := Attempt.read(Path(folder)):
            envfile.load_for_job(
                Path(attempt.spec.project)
            )  # A cause is masked before it is cut short.
            follow(attempt, tracker, complaints)


if __name__ == "__main__":
    main()
