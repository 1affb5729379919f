"""From a job's arguments to its attempt."""

import atexit
import dataclasses
import os
import socket
import time
from pathlib import Path

from .. import processes, records
from ..backends import get_running_job
from ..backends.base import Manifest
from ..errors import OrchError
from ..experiment.attempt import Attempt, Ending
from ..experiment.xp import XP
from ..text import say
from .endings import is_final
from .execute import execute
from .ranks import run_ranks
from .signals import StopFlag


def _current_attempt(first: Attempt, token: str) -> Attempt | None:
    """This start's attempt: the submitted one, or after a requeue a new one. None if the XP has another holder."""
    xp, restart = XP(first.xp_folder), get_running_job(first.request).placement().restart
    while True:
        latest = xp.latest(first.request.kind)
        if latest is None or latest.request.token != token or latest.request.restart > restart:
            return None
        if latest.request.restart == restart:
            return latest
        if latest.cancellation() or is_final(latest.ending()):
            return None
        # Every rank tries. One succeeds, and the others find its attempt on their next turn.
        xp.claim(dataclasses.replace(latest.request, restart=restart, created=time.time()), after=latest)


def run_job(submission: Path, index: int, stop: StopFlag) -> int:
    try:
        manifest = records.read(submission / "manifest.json", Manifest)
        first = Attempt.read(Path(manifest.attempts[index])) if manifest else None
        if manifest is None or first is None:
            node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            raise OrchError(
                f"{node} doesn't see the XP folder {submission.parent.parent}, or the XP was cleared. All nodes must "
                "see the same folder: set ORCH_DIR, or the cluster profile's dir, to a shared file system."
            )
        attempt = _current_attempt(first, manifest.token)
        if attempt is None:
            raise OrchError(f"XP {first.xp_folder.name} has ended or has a newer job, so this one does nothing.")
    except OrchError as error:
        say(f"error: {error}")
        return error.exit_status
    limit = attempt.request.resources["max_num_timeout"]
    if attempt.request.job_id and attempt.request.restart > limit:  # The scheduler requeues on its own too.
        attempt.end(
            Ending("failed", "too many requeues", f"The job has used its slurm.max_num_timeout={limit} requeues.")
        )
        return 1
    ranks = int(os.environ.pop("ORCH_JOB_RANKS", 1))
    if ranks > 1:
        return run_ranks(attempt, submission, [f"--nproc-per-node={ranks}"], stop)
    atexit.register(processes.kill_children)  # Before the user's code registers its own, so that it runs after them.
    return execute(attempt, stop)
