"""python -m orchestrator.backends.ray.driver SUBMISSION INDEX

A job's process on the head node. It starts the ranks, and starts them again after bad luck or a requeue. It exits
with 0 only if the attempt has completed.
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
from ...util.memory import importing_torch
from ..base import job_log
from ..job_spec import Manifest
from ..log_causes import tail_of
from .endings import Outcome, ending_of, with_retry
from .shape import shape_of
from .submission import PLAN, Plan, Start
from .variables import take_for_ranks

LOOK_SECONDS = 2.0


class Driver:
    def __init__(self, submission: Path, index: int) -> None:
        self.submission, self.index = submission, index
        self.is_stopped, self._looked = False, 0.0
        self.listen()
        if (plan := records.read(submission / PLAN, Plan)) is None:
            raise OrchError(f"{submission / PLAN} is gone, so this job does nothing.")
        self.plan, self.variables = plan, take_for_ranks(plan.variables)
        envfile.load_for_job(Path(plan.project))
        self.resources = Resources(**plan.resources)
        self.attempt: Attempt | None = None
        """The test job of `orch doctor` has none."""
        if manifest := records.read(submission / "manifest.json", Manifest):
            self.attempt = Attempt.read(Path(manifest.attempts[index]))
            if (
                not self.attempt
                or self.attempt.spec.token != manifest.token
                or self.attempt.exit_record()
            ):
                raise OrchError(
                    "The XP has ended, was cleared or has a newer job, so this one does nothing."
                )

    def listen(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "is_stopped", True))

    @property
    def start(self) -> Start:
        return Start(self.submission, self.index, self.attempt.spec.restart if self.attempt else 0)

    def _pass_on_stop(self) -> None:
        if self.attempt and self.is_stopped and not self.attempt.is_cancelled():
            with suppress(OSError):
                if not self.attempt.is_superseded():
                    self.attempt.request_cancel(Reason.STOPPED_THROUGH_RAY)

    def gives_up(self) -> bool:
        """Ranks that have started get to save: they find the cancellation, and end by themselves."""
        if self.attempt is None:
            return self.is_stopped
        if not self.is_stopped and time.monotonic() - self._looked < LOOK_SECONDS:
            return False
        self._looked = time.monotonic()
        self._pass_on_stop()
        if self.attempt.is_superseded() or self.attempt.is_overdue():
            return True
        return self.attempt.is_cancelled() and not self.start.is_placed()

    def _run_name(self) -> str:
        """Ray Train makes a folder of it."""
        default = "-".join(
            dict.fromkeys(
                [self.plan.name, *([self.attempt.xp_folder.name] if self.attempt else [])]
            )
        )
        name = masked(revealed(self.resources.ray_run_name) or default)  # The dashboard shows it.
        return re.sub(r"[^\w.=+-]|^\.", "_", name, flags=re.ASCII)[-200:]

    def _conclude(self, outcome: Outcome | None) -> ExitRecord:
        """How this start ended. What its ranks have recorded stands."""
        store, attempt = str(self.submission.parent.parent), self.attempt
        if attempt is None:
            if outcome is None or not (outcome.blind or outcome.lost or outcome.exits):
                return ExitRecord(State.COMPLETED if outcome else State.CANCELLED)
            return ending_of(outcome, store, has_started=False)
        self._pass_on_stop()
        if attempt.is_superseded():
            raise OrchError("The XP was cleared or has a newer job, so this one ends.")
        if recorded := attempt.exit_record():
            return recorded
        if (cancellation := attempt.cancellation()) or outcome is None:
            exit_record = ExitRecord(State.CANCELLED, cancellation.reason if cancellation else None)
        else:
            exit_record = with_retry(
                attempt, ending_of(outcome, store, has_started=attempt.heartbeat() is not None)
            )
            if exit_record.reason is Reason.NEVER_STARTED:
                output = tail_of(job_log(self.submission, self.index)).splitlines()[-15:]
                exit_record.message = "\n".join(
                    [f"{exit_record.message} The job's output ends:", *output]
                )
            exit_record.message = masked(exit_record.message or "")
        attempt.end(exit_record)
        return attempt.exit_record() or exit_record

    def _claim_next(self) -> bool:
        """At once, so that the XP shows why it waits."""
        earlier = self.attempt
        assert earlier
        spec = dataclasses.replace(
            earlier.spec, restart=earlier.spec.restart + 1, created=time.time()
        )
        self.attempt = (
            None if earlier.is_cancelled() else XP(earlier.xp_folder).claim(spec, after=earlier)
        )
        if self.attempt and (cancellation := earlier.cancellation()):
            self.attempt.request_cancel(cancellation.reason)
        return self.attempt is not None

    def run(self) -> int:
        if self.gives_up():
            self._conclude(None)
            return 1
        os.chdir(
            "/"
        )  # Ray puts the driver's folder on its workers' path, where the project's files could shadow any.
        require("ray", "ray", "The Python of a job on Ray")
        with importing_torch():
            need("ray.train.torch", "ray", "The Python of a job on Ray")
            from .supervisor import WorkOrder
            from .trainer import connect, run_ranks
        connect(self.variables)
        self.listen()  # Ray has set a handler of its own.
        while True:
            start, folder = self.start, str(self.attempt.folder) if self.attempt else None
            order = WorkOrder(
                str(self.submission), self.index, start.restart, folder, self.variables
            )
            exit_record = self._conclude(
                run_ranks(order, start, shape_of(self.resources), self._run_name(), self.gives_up)
            )
            say(
                f"orch: {exit_record.state}{f' ({exit_record.reason})' * bool(exit_record.reason)}. {exit_record.message or ''}".strip()
            )
            if exit_record.state != State.REQUEUED or not self._claim_next():
                return 0 if exit_record.state == State.COMPLETED else 1


def main() -> int:
    try:
        return Driver(Path(sys.argv[1]), int(sys.argv[2])).run()
    except OrchError as error:
        say(f"error: {error}")
        return 1


if __name__ == "__main__":
    os._exit(
        main()
    )  # Ray Train's thread may still be waiting for workers. Ray ends what a job has left.
