"""Running one rank of an attempt, and recording how it ended."""

import errno
import logging
import multiprocessing.util
import os
import time
from contextlib import chdir, suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ..backends.registry import capabilities_of, container_of, get_running_job
from ..backends.running import Placement
from ..errors import UsageError
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.config import Config, from_yaml, resolved, to_dictconfig
from ..experiment.entries import Entry, SolverEntry
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.xp import XP
from ..project.project import import_modules
from ..secrets import envfile
from ..snapshot.code.provenance import record_image_packages
from ..util import records
from ..util.memory import importing_torch
from . import environment
from .context import Run
from .exits import end_stopped, failure, lost_a_peer
from .input_log import InputLog
from .masking import drain
from .monitor import Monitor
from .output import capture
from .reads import Reads
from .signals import StopFlag, Stopped
from .snapshot_checks import left_out_advice, require_snapshot
from .tracker_processes import Followers

if TYPE_CHECKING:
    from .runners import Runner

logger = logging.getLogger(__name__)

PEER_GRACE_SECONDS = 5


def _threads(config: Config, entry: Entry) -> object:
    """The config of a Dora `main` may hold text that OmegaConf refuses, or need resolvers that its module registers."""
    threads = config.get("num_threads")
    if isinstance(threads, str):
        from omegaconf.errors import OmegaConfBaseException

        with suppress(*() if entry.runs_solver else (UsageError, OmegaConfBaseException)):
            return resolved(to_dictconfig(config), "num_threads")
    return threads


def _load_runner(entry: Entry, config: Config) -> "Runner":
    """Import the user's code. This is where a launcher turns into a worker, and may import torch."""
    return resolve_name(entry.runner).load(entry, config)


def _call(run: Run, attempt: Attempt, config: Config, placement: Placement) -> None:
    spec = attempt.spec
    require_snapshot(attempt, placement.rank)
    if placement.rank == 0 and container_of(spec):
        record_image_packages(attempt)
    environment.export_rank(attempt, placement)
    environment.export_allocator()
    environment.make_scratch(spec.scratch)
    if spec.imports:
        environment.export_threads(placement.cpus)
    import_modules(run.root, spec.imports)
    threads = _threads(config, spec.entry)
    run.threads = threads if isinstance(threads, int) and threads > 0 else placement.cpus
    environment.export_threads(run.threads)
    with importing_torch(), chdir(run.root):
        runner = _load_runner(spec.entry, config)
    try:
        with chdir(run.root):
            if run.inputs:
                run.inputs.begin(config)
            runner.run(config, run)
    except SystemExit as exit:
        if exit.code not in (None, 0):
            raise


def _await_other_ranks(attempt: Attempt, placement: Placement) -> None:
    """The attempt is complete only when every rank is. The monitor ends the wait if one fails."""
    if placement.rank:
        (attempt.folder / f"rank{placement.rank}.done").touch()
        return
    while (
        sum(name.endswith(".done") for name in records.names_in(attempt.folder))
        < placement.ranks - 1
    ):
        time.sleep(0.05)


def _container_advice(error: BaseException, attempt: Attempt) -> str | None:
    image = container_of(attempt.spec)
    if image and isinstance(error, OSError) and error.errno in (errno.ENOENT, errno.EROFS):
        return f"The job ran in {image}. If the path is in a folder outside it, add that to slurm.container_mounts."
    if image and "No module named" in str(error):
        return f"The job ran in {image}, which needs your packages. slurm.python names the Python to use there."
    return None


def _record_failure(attempt: Attempt, error: BaseException, rank: int, shown: bool) -> None:
    exit_record = failure(error, rank)
    if advice := left_out_advice(error) or _container_advice(error, attempt):
        exit_record.message = f"{exit_record.message}\n{advice}"
        exit_record.traceback = exit_record.traceback and f"{exit_record.traceback}{advice}\n"
    if lost_a_peer(error) and "ORCH_JOB_SUPERVISOR" in os.environ:
        logger.error("%s", exit_record.message)
        return  # The command that started the ranks knows which one died, and of what.
    if lost_a_peer(error):  # Leave the record to whoever knows the real cause.
        deadline = time.monotonic() + PEER_GRACE_SECONDS
        while time.monotonic() < deadline and attempt.exit_record() is None:
            time.sleep(0.05)
    try:
        if not attempt.is_superseded():
            attempt.end(exit_record)
    except OSError:
        logger.error("The failure can't be recorded in %s: %s", attempt.folder, exit_record.message)
    report = exit_record.traceback or f"error: {exit_record.message}\n"
    if shown:  # `orch run` prints the first failing rank's report itself, once.
        with (
            suppress(OSError),
            open(attempt.log(rank), "a", encoding="utf-8", errors="backslashreplace") as log,
        ):
            log.write(report)
    else:
        os.write(2, report.encode(errors="backslashreplace"))


def execute(attempt: Attempt, stop: StopFlag, own_process: bool = True) -> int:
    """Run this process's rank of the attempt, and return its exit status."""
    spec, config = attempt.spec, from_yaml(attempt.spec.config)
    job = get_running_job(spec)
    placement = job.placement()
    run = Run(XP(attempt.xp_folder), Path(spec.project), spec.paths, attempt, stop=stop)
    run.xp.look_again()
    run.stops_itself = spec.entry.stops_itself
    run.reads = reads = Reads(attempt, is_lead=placement.rank == 0)
    run.inputs = InputLog(attempt, reads, run.report) if placement.rank == 0 else None
    followers = Followers(attempt, stop)
    monitor = Monitor(run, attempt, job, placement, followers)
    shown = not capabilities_of(spec).is_queued and (placement.local_rank == 0 or not own_process)
    level = config["logging"].get("level") if isinstance(config.get("logging"), dict) else None
    log = capture(attempt.log(placement.rank), str(level), shown, own_process)
    with environment.restored(), envfile.keeping(), log, followers, reads.watching():
        if not own_process:
            multiprocessing.util.get_temp_dir()  # It is made once a process, so not in this run's scratch folder.
        if placement.rank == 0:
            followers.start(config)
        monitor.start()
        try:
            has_completed = False
            try:
                if attempt.cancellation() and placement.ranks == 1:
                    raise Stopped
                _call(run, attempt, config, placement)
                run.hang_seconds = run.last_calls = None
                # While it waits, rank 0 may be the only one that can have a stopped job requeued.
                run.stops_itself |= (
                    bool(placement.rank) or placement.ranks == 1 or job.is_asked_by_all
                )
                _await_other_ranks(attempt, placement)
                has_completed = True
            finally:
                if run.inputs:
                    run.inputs.finish(has_completed)
                drain()  # Whoever sees the ending finds the whole log.
                monitor.finish()
        except Stopped:
            if placement.rank:
                return 0  # Any other status would have the scheduler kill rank 0 before it has requeued the job.
            end_stopped(run, attempt, job, monitor.out_of_time)
            return 1
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "BdbQuit":
                attempt.end(ExitRecord(State.CANCELLED, Reason.INTERRUPTED))
            else:
                _record_failure(attempt, error, placement.rank, shown)
            return 1
        if placement.rank == 0:
            attempt.end(
                ExitRecord(State.COMPLETED, inputs=run.inputs.digest if run.inputs else None)
            )
        return 0


def show(run: Run, config: Config) -> None:
    """Build the solver for `show=true`, with no attempt and no folder."""
    with chdir(run.root):
        _load_runner(SolverEntry(), config).run(config, run)
