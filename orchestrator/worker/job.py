"""From a job's arguments to its attempt."""

import atexit
import dataclasses
import os
import socket
import time
from pathlib import Path

from ..backends.base import job_log
from ..backends.job_spec import Manifest
from ..backends.registry import get_running_job
from ..backends.running import RANKS, SUBMISSION, Placement
from ..errors import OrchError
from ..experiment.attempt import Attempt, AttemptSpec, Start
from ..experiment.xp import XP
from ..secrets import envfile
from ..text import say
from ..util import processes, records
from .execute import execute
from .exits import call_off_dependents
from .fence import require_claim
from .ranks import run_ranks
from .restarts import await_predecessors, review_restart
from .signals import StopFlag


def _start(spec: AttemptSpec, submission: Path, placement: Placement) -> Start:
    log = records.current_stat(job_log(submission, spec.index))
    launch = get_running_job(spec).launch_id()
    return Start(placement.job_id, log.st_size if log else 0, launch)


def _begin_attempt(first: Attempt, token: str, submission: Path) -> Attempt | None:
    """This start's attempt: the submitted one, or after a requeue a new one. None if the XP has another holder."""
    xp, placement = XP(first.xp_folder), get_running_job(first.spec).placement()
    restart, start = placement.restart, _start(first.spec, submission, placement)
    while True:
        latest = xp.latest(first.spec.kind)
        if latest is None or latest.spec.token != token or latest.spec.restart > restart:
            return None
        if (exit_record := latest.exit_record()) and exit_record.is_final:
            return None
        if latest.spec.restart == restart:
            earliest = latest.begin(start)
            if earliest.job_id != start.job_id:
                raise OrchError(
                    f"Another job has started XP {xp.sig} from this script, so this one ends."
                )
            if earliest.launch == start.launch:
                return latest
            # Otherwise a controller that crashed has forgotten that start, which may still be running.
        if latest.cancellation():
            return None
        # Every rank tries. One succeeds, and the others find its attempt on their next turn.
        job_id = placement.job_id or latest.spec.job_id
        xp.claim(
            dataclasses.replace(latest.spec, restart=restart, job_id=job_id, created=time.time()),
            after=latest,
        )


def run_job(submission: Path, index: int, stop: StopFlag) -> int:
    os.environ[SUBMISSION] = str(submission)
    try:
        manifest = records.read(submission / "manifest.json", Manifest)
        first = Attempt.read(Path(manifest.attempts[index])) if manifest else None
        if manifest is None or first is None:
            node = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
            raise OrchError(
                f"{node} doesn't see the XP folder {submission.parent.parent}, or the XP was cleared. All nodes must "
                "see the same folder: set ORCH_DIR, or the cluster profile's dir, to a shared file system."
            )
        envfile.load_for_job(Path(first.spec.project))
        attempt = _begin_attempt(first, manifest.token, submission)
        if attempt is None:
            raise OrchError(
                f"XP {first.xp_folder.name} has ended or has a newer job, so this one does nothing."
            )
        await_predecessors(attempt)
        require_claim(attempt)
    except OrchError as error:
        say(f"error: {error}")
        return error.exit_status
    job = get_running_job(attempt.spec)
    goes_on = not (attempt.spec.restart and job.placement().job_id) or review_restart(attempt, job)
    exit_status = _run(attempt, submission, stop) if goes_on else 1
    if attempt.spec.resources.get("dependents") and job.placement().rank == 0:
        call_off_dependents(attempt, job)
    return exit_status


def _run(attempt: Attempt, submission: Path, stop: StopFlag) -> int:
    ranks = int(os.environ.pop(RANKS, 1))
    if ranks > 1:
        return run_ranks(attempt, submission, [f"--nproc-per-node={ranks}"], stop)
    atexit.register(
        processes.kill_children
    )  # Before the user's code registers its own, so that it runs after them.
    return execute(attempt, stop)
