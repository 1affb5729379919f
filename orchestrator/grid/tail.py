"""What a job runs once its worker has ended, and what a keeper runs.

    python -m orchestrator.grid.tail SUBMISSION INDEX...
    python -m orchestrator.grid.tail --keeper XP_FOLDER NAME

It finds the launches that are concerned, and has `advance` run for each in a process like that of
its launcher, with that one's Python and environment.
"""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..backends.base import Job, JobSource
from ..backends.job_spec import JobManifest
from ..backends.packs import Pack, is_member
from ..backends.registry import capabilities_of, get_source
from ..backends.tails import over_mark
from ..errors import BackendError, OrchError, RecordError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.xp import XP
from ..scheduling.agenda import Agenda
from ..scheduling.launches import Launch, label_of, launches_in
from ..secrets.audience import NOBODY
from ..states.derivation import derive_status
from ..states.observation import observe_attempt
from ..util import processes

TIMEOUT_SECONDS = 1800
DYING_SECONDS = 10
"""How long a rank may outlast the process that started it."""
KEEPER, TAIL, BYSTANDER = "keeper", "tail", "bystander"
"""Who has called `advance`. A bystander is no job of the launch."""
_TRIES = 3


def run_advance(launch: Launch, caller: str, ended: Sequence[str] = ()) -> None:
    """Carry a launch on in a process of its own. A failure is put on the launch's record.

    Args:
        launch: The launch.
        caller: KEEPER, TAIL or BYSTANDER.
        ended: The labels of the XPs whose jobs have ended.
    """
    try:
        failure = _why_advance_fails(launch, [caller, *ended])
    except (OSError, OrchError, subprocess.TimeoutExpired) as error:
        failure = str(error)
    if failure and launch.is_current():
        launch.note_problem(failure)


def _why_advance_fails(launch: Launch, arguments: list[str]) -> str | None:
    context = launch.context()
    python = context.python if os.path.exists(context.python) else sys.executable
    command = [python, "-P", "-m", "orchestrator.grid.advance", launch.store, launch.name]
    own_job = {name: os.environ[name] for name in os.environ if name == "ORCH_JOB_KEEPER"}
    log = launch.folder / "log"
    with suppress(FileExistsError):
        NOBODY.create(log)
    with open(log, "a+b") as output:
        start = output.tell()
        for _ in range(_TRIES):
            status = subprocess.run(
                [*command, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=launch.project,
                env=context.restored_environment() | own_job,
                umask=context.umask,
                timeout=TIMEOUT_SECONDS,
            ).returncode
            if status >= 0:  # Otherwise it was killed.
                break
        output.seek(start)
        last_lines = output.read().decode(errors="replace").splitlines()[-3:]
    return (
        "\n".join([f"orch ended with status {status}. See {log}.", *last_lines]) if status else None
    )


def _ended_attempt(manifest: JobManifest, index: int) -> Attempt | None:
    """Return the attempt that a job has just run. None if its XP has gone on, or is about to."""
    submitted = Attempt.read(Path(manifest.attempts[index]))
    latest = submitted and XP(submitted.xp_folder).latest(submitted.spec.kind)
    if latest is None or latest.spec.token != manifest.token:
        return None
    cancellation = latest.cancellation()
    if cancellation and cancellation.reason in (Reason.REPLACED, Reason.CLEARED):
        return None  # A command waits for this job to end, and then submits the next.
    exit_record = latest.exit_record()
    return None if exit_record and exit_record.state is State.REQUEUED else latest


def _free_if_left_behind(member: Attempt) -> None:
    """Let a member go into another job, if its own has run others and ends without it."""
    pack = Pack.of(member)
    listing = pack.look()
    if member.spec.index in listing.members and listing.has_ever_begun:
        member.end(ExitRecord(State.UNSUBMITTED, Reason.TURN_NOT_REACHED))
        pack.withdraw(member.spec.index)


def _conclude(attempt: Attempt) -> ExitRecord | None:
    """Show all readers that an attempt is over, although its job runs on for this tail."""
    exit_record = attempt.exit_record()
    is_in_pack = is_member(attempt) and capabilities_of(attempt.spec).runs_packs
    if exit_record is None and is_in_pack and not attempt.start():
        _free_if_left_behind(attempt)
    elif exit_record is None:
        job = Job(State.FAILED) if attempt.has_heartbeat() else None
        derived = derive_status(observe_attempt(attempt, None, job, being_submitted=False))
        if derived.state is State.FAILED:
            attempt.end(
                ExitRecord(State.FAILED, derived.reason, derived.message, nodes=derived.nodes)
            )
            exit_record = attempt.exit_record()
    if exit_record and exit_record.state is not State.COMPLETED:
        over_mark(attempt).touch()
    return exit_record


def _runs_elsewhere(attempt: Attempt, job_id: str | None) -> bool:
    """Whether another job has the attempt, as when its script is submitted or started twice."""
    start = attempt.start()
    if start and start.job_id and job_id and start.job_id != job_id:
        return True
    deadline = time.monotonic() + DYING_SECONDS
    while not attempt.exit_record() and (heartbeat := attempt.heartbeat()):
        if not (heartbeat.is_beating() if job_id else processes.is_alive(heartbeat.process)):
            break
        if time.monotonic() > deadline:
            return True
        time.sleep(0.2)
    return False


def _is_being_stopped(source: JobSource) -> bool:
    with suppress(BackendError):
        return source.is_stopping_this_job()
    return False


def wake(store: Store, ended: Sequence[str], caller: str, may_need_retry: bool = False) -> None:
    """Carry on the launches that care about the end of these XPs' jobs, or about the room."""
    awaited = launches_in(store, only_awaited=True)
    stranded, concerned = [], []
    for launch in awaited:
        agenda = Agenda.of(launch)
        if caller == BYSTANDER and agenda.has_keeper:
            continue  # That sees to it, unless the user has stopped the grid through the scheduler.
        if launch.has_any_of(ended) or agenda.waits_for(ended):
            concerned.append(launch)
        elif agenda.is_stranded:
            stranded.append(launch)
    if may_need_retry and not any(launch.has_any_of(ended) for launch in concerned):
        launches = (launch for launch in launches_in(store) if launch.is_unattended)
        concerned += [launch for launch in launches if launch.has_any_of(ended)][:1]
    for launch in reversed(stranded):  # First, or the others would use up the room each time.
        run_advance(launch, BYSTANDER)
    for launch in concerned:
        run_advance(launch, caller, ended)


def after_job(submission: Path, indices: Sequence[int]) -> None:
    """Do what follows from the end of a job's attempts."""
    store, manifest = Store(submission.parent.parent), JobManifest.read(submission)
    if manifest is None:
        return
    attempts: list[Attempt] = []
    for index in indices:
        with suppress(RecordError, IndexError):
            attempts += filter(None, [_ended_attempt(manifest, index)])
    if not attempts:
        return
    source = get_source(attempts[0].spec.backend, store, attempts[0].spec.place)
    if _is_being_stopped(source):  # What `scancel` has stopped must not start anything.
        return
    may_need_retry = False
    for attempt in attempts:
        with suppress(RecordError, OSError):
            if _runs_elsewhere(attempt, source.this_job_id()):
                continue
            exit_record = _conclude(attempt)
            reason = exit_record and exit_record.reason
            may_need_retry |= exit_record is None or bool(reason and reason.is_retryable)
    labels = [label_of((attempt.xp_folder.name, attempt.spec.kind)) for attempt in attempts]
    wake(store, labels, TAIL, may_need_retry)


def main(first: str, *others: str) -> None:
    if first != "--keeper":
        after_job(Path(first), list(map(int, others)))
    elif launch := Launch.read(Store(Path(others[0])), others[1]):
        run_advance(launch, KEEPER)


if __name__ == "__main__":
    main(*sys.argv[1:])
