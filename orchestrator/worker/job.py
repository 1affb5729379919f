"""From a job's arguments to its attempt: which one this start is, and whether it may run."""

import dataclasses
import os
import socket
import time
from pathlib import Path

from ..backends.base import scheduler_log
from ..backends.job_spec import JobManifest
from ..backends.registry import get_running_job
from ..backends.running import RANKS, SUBMISSION
from ..errors import OrchError
from ..experiment.attempt import Attempt, Start
from ..experiment.xp import XP
from ..project.notify import hide_urls
from ..secrets import envfile
from ..text import say
from ..util import records
from .execute import execute
from .exits import cancel_dependents
from .fence import require_claim
from .ranks import run_ranks
from .restarts import await_predecessors, goes_on_after_restart
from .signals import StopFlag


def _begin_attempt(submitted: Attempt, token: str) -> Attempt | None:
    """This start's attempt, which after a requeue is a new one. None if the XP has moved on."""
    xp = XP(submitted.xp_folder)
    job = get_running_job(submitted.spec)
    placement = job.placement()
    log = records.current_stat(scheduler_log(submitted))
    start = Start(placement.job_id, log.st_size if log else 0, job.launch_id())
    while True:
        latest = xp.latest(submitted.spec.kind)
        if latest is None or latest.spec.token != token or latest.spec.restart > placement.restart:
            return None
        exit_record = latest.exit_record()
        if exit_record and exit_record.is_final:
            return None
        if latest.spec.restart == placement.restart:
            first_start = latest.begin(start)
            if first_start.job_id != start.job_id:
                raise OrchError(
                    f"Another job has started XP {xp.sig} from this script, so this one ends."
                )
            if first_start.launch == start.launch:
                return latest
            # Or else a crashed controller has forgotten that start, which may still be running.
        if latest.cancellation():
            return None
        # Every rank tries. One succeeds, and the others find its attempt on their next turn.
        job_id = placement.job_id or latest.spec.job_id
        spec = dataclasses.replace(
            latest.spec, restart=placement.restart, job_id=job_id, created=time.time()
        )
        xp.claim(spec, after=latest)


def _find_attempt(submission: Path, index: int) -> Attempt:
    """The attempt to run, once earlier ones have stopped. Raises if there is none."""
    manifest = JobManifest.read(submission)
    submitted = Attempt.read(Path(manifest.attempts[index])) if manifest else None
    if manifest is None or submitted is None:
        node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        raise OrchError(
            f"{node} doesn't see the XP folder {submission.parent.parent}, or the XP was cleared. "
            "All nodes must see the same folder: set ORCH_DIR, or the cluster profile's dir, to a "
            "shared file system."
        )
    envfile.load_for_job(Path(submitted.spec.project))
    hide_urls(Path(submitted.spec.project))
    attempt = _begin_attempt(submitted, manifest.token)
    if attempt is None:
        sig = submitted.xp_folder.name
        raise OrchError(f"XP {sig} has ended or has a newer job, so this one does nothing.")
    await_predecessors(attempt)
    require_claim(attempt)
    return attempt


def _run_attempt(attempt: Attempt, submission: Path, stop: StopFlag) -> int:
    """Be one rank of the attempt, or start its ranks if the back end leaves that to orch."""
    ranks = int(os.environ.pop(RANKS, 1))
    if ranks > 1:
        return run_ranks(attempt, submission, [f"--nproc-per-node={ranks}"], stop)
    return execute(attempt, stop)


def run_job(submission: Path, index: int, stop: StopFlag) -> int:
    """Run the job with this index in a submission, and return the process's exit status."""
    os.environ[SUBMISSION] = str(submission)
    try:
        attempt = _find_attempt(submission, index)
    except OrchError as error:
        say(f"error: {error}")
        return error.exit_status
    job = get_running_job(attempt.spec)
    is_restart = attempt.spec.restart and job.placement().job_id
    if is_restart and not goes_on_after_restart(attempt, job):
        exit_status = 1
    else:
        exit_status = _run_attempt(attempt, submission, stop)
    if attempt.spec.resources.get("dependents") and job.placement().rank == 0:
        cancel_dependents(attempt, job)
    return exit_status
