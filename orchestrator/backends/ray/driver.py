"""A job's process on the head node: python -m orchestrator.backends.ray.driver SUBMISSION INDEX

It starts the ranks, and starts them again after a requeue or the loss of a worker. It exits with 0
only if the attempt has completed.
"""

import dataclasses
import os
import re
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from ...config.resources import Resources
from ...errors import OrchError
from ...experiment.attempt import Attempt, ExitRecord
from ...experiment.reasons import Reason
from ...experiment.state import State
from ...experiment.xp import XP
from ...secrets import envfile, revealed
from ...text import masked, say
from ...util import records
from ...util.extras import need, require
from ...util.memory import collecting_seldom
from ..base import job_log
from ..job_spec import JobManifest
from ..log_causes import tail_of
from .endings import RanksOutcome, ending_of, with_retry
from .shape import shape_of
from .submission import PLAN, RayPlan, WorkOrder
from .variables import take_for_ranks

LOOK_SECONDS = 2.0


class Driver:
    """Runs job number `index` of a submission, through all of its starts."""

    def __init__(self, submission: Path, index: int) -> None:
        self.submission = submission
        self.index = index
        self._is_stopped = False
        self._last_look = 0.0
        self._listen_for_stop()
        plan = records.read(submission / PLAN, RayPlan)
        if plan is None:
            raise OrchError(f"{submission / PLAN} is gone, so this job does nothing.")
        self.name = plan.name
        self.resources = Resources(**plan.resources)
        self.variables = take_for_ranks(plan.variables)
        envfile.load_for_job(Path(plan.project))
        self.attempt = self._first_attempt()

    def run(self) -> int:
        """Start the ranks until they need no other start. Returns the job's exit status."""
        if self._gives_up():
            self._conclude(None)
            return 1
        # Ray puts this folder on its workers' path, where the project's files could shadow any.
        os.chdir("/")
        require("ray", "ray", "The Python of a job on Ray")
        with collecting_seldom():
            need("ray.train", "ray", "The Python of a job on Ray")
            from .trainer import connect, run_ranks
        connect(self.variables)
        self._listen_for_stop()  # Ray has set a handler of its own.
        shape = shape_of(self.resources)
        while True:
            outcome = run_ranks(self._order(), shape, self._run_name(), self._gives_up)
            exit_record = self._conclude(outcome)
            reason = f" ({exit_record.reason})" if exit_record.reason else ""
            say(f"orch: {exit_record.state}{reason}. {exit_record.message or ''}".strip())
            if exit_record.state != State.REQUEUED or not self._claim_next():
                return 0 if exit_record.state == State.COMPLETED else 1

    def _first_attempt(self) -> Attempt | None:
        """The attempt that was submitted. The test job of `orch doctor` has none."""
        manifest = JobManifest.read(self.submission)
        if manifest is None:
            return None
        attempt = Attempt.read(Path(manifest.attempts[self.index]))
        if not attempt or attempt.spec.token != manifest.token or attempt.exit_record():
            raise OrchError(
                "The XP has ended, was cleared or has a newer job, so this one does nothing."
            )
        return attempt

    def _listen_for_stop(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_stopped", True))

    def _order(self) -> WorkOrder:
        folder = str(self.attempt.folder) if self.attempt else None
        restart = self.attempt.spec.restart if self.attempt else 0
        return WorkOrder(str(self.submission), self.index, restart, folder, self.variables)

    def _run_name(self) -> str:
        """The name of the run in Ray Train, which shows it and makes a folder of it."""
        default = self.name
        if self.attempt and self.attempt.xp_folder.name != self.name:
            default += f"-{self.attempt.xp_folder.name}"
        name = masked(revealed(self.resources.ray_run_name) or default)
        return re.sub(r"[^\w.=+-]|^\.", "_", name, flags=re.ASCII)[-200:]

    def _pass_on_stop(self) -> None:
        """Turn a stop through Ray into a cancellation, which the ranks will find."""
        if self.attempt and self._is_stopped and not self.attempt.is_cancelled():
            with suppress(OSError):
                if not self.attempt.is_superseded():
                    self.attempt.request_cancel(Reason.STOPPED_THROUGH_RAY)

    def _gives_up(self) -> bool:
        """Whether to end without waiting for the ranks. Those that have started get to save."""
        if self.attempt is None:
            return self._is_stopped
        if not self._is_stopped and time.monotonic() - self._last_look < LOOK_SECONDS:
            return False
        self._last_look = time.monotonic()
        self._pass_on_stop()
        if self.attempt.is_superseded() or self.attempt.is_overdue():
            return True
        return self.attempt.is_cancelled() and not self._order().files.is_placed()

    def _conclude(self, outcome: RanksOutcome | None) -> ExitRecord:
        """Record how this start ended, unless its ranks have. `outcome` is None if given up."""
        attempt = self.attempt
        if attempt is None:
            if outcome is None:
                return ExitRecord(State.CANCELLED)
            if outcome.blind or outcome.lost or outcome.exits:
                return ending_of(outcome, self._store, has_started=False)
            return ExitRecord(State.COMPLETED)
        self._pass_on_stop()
        if attempt.is_superseded():
            raise OrchError("The XP was cleared or has a newer job, so this one ends.")
        if recorded := attempt.exit_record():
            return recorded
        if cancellation := attempt.cancellation():
            exit_record = ExitRecord(State.CANCELLED, cancellation.reason)
        elif outcome is None:
            exit_record = ExitRecord(State.CANCELLED)
        else:
            exit_record = self._failure(attempt, outcome)
        attempt.end(exit_record)
        return attempt.exit_record() or exit_record

    @property
    def _store(self) -> str:
        return str(self.submission.parent.parent)

    def _failure(self, attempt: Attempt, outcome: RanksOutcome) -> ExitRecord:
        has_started = attempt.heartbeat() is not None
        exit_record = with_retry(attempt, ending_of(outcome, self._store, has_started))
        message = exit_record.message or ""
        if exit_record.reason is Reason.NEVER_STARTED:
            last_lines = tail_of(job_log(self.submission, self.index)).splitlines()[-15:]
            message = "\n".join([f"{message} The job's output ends:", *last_lines])
        exit_record.message = masked(message)
        return exit_record

    def _claim_next(self) -> bool:
        """Claim the attempt of the next start at once, so that the XP shows why it waits."""
        earlier = self.attempt
        assert earlier
        if earlier.is_cancelled():
            return False
        restart = earlier.spec.restart + 1
        spec = dataclasses.replace(earlier.spec, restart=restart, created=time.time())
        self.attempt = XP(earlier.xp_folder).claim(spec, after=earlier)
        if self.attempt and (cancellation := earlier.cancellation()):  # It came in between.
            self.attempt.request_cancel(cancellation.reason)
        return self.attempt is not None


def main() -> int:
    try:
        return Driver(Path(sys.argv[1]), int(sys.argv[2])).run()
    except OrchError as error:
        say(f"error: {error}")
        return 1


if __name__ == "__main__":
    # Ray Train's thread may still be waiting for workers. Ray ends what a job has left.
    os._exit(main())
