"""Running one rank of an attempt, and recording how it ended."""

import multiprocessing.util
import shutil
import time
from contextlib import ExitStack, chdir
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from ..backends.registry import capabilities_of, container_of, get_running_job
from ..errors import UsageError
from ..experiment.attempt import TRAIN, Attempt, ExitRecord, has_completed
from ..experiment.config import Config, from_yaml, resolved, to_dictconfig, value_at
from ..experiment.entries import Entry, SolverEntry
from ..experiment.files import RESUME
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.xp import XP
from ..project.project import import_modules
from ..secrets import envfile
from ..snapshot.provenance import record_image_packages
from ..snapshot.workspace import Workspace
from ..util import records
from ..util.memory import importing_torch
from . import environment
from .context import Run
from .exits import end_stopped, status_of_stopped
from .failures import record_failure
from .follower import Follower, export_metrics_file
from .input_log import InputLog
from .masking import drain
from .monitor import Monitor
from .output import capture
from .pruner import Pruner, start_over_if_needed
from .reads import ReadTracker
from .recorder import Recorder
from .results_watch import ResultsWatch
from .signals import StopFlag, Stopped
from .snapshot_checks import require_snapshot
from .tracker_processes import TrackerProcesses
from .workspaces import enter_workspace, leave_workspace

if TYPE_CHECKING:
    from .runners import EntryRunner


def _load_runner(entry: Entry, config: Config) -> "EntryRunner":
    """Import the user's code. Here a launcher turns into a worker, and may import torch."""
    return resolve_name(entry.runner).load(entry, config)


def _configured_threads(config: Config, entry: Entry) -> int | None:
    """The config's `num_threads`, if that is a positive number."""
    threads = config.get("num_threads")
    if isinstance(threads, str):
        from omegaconf.errors import OmegaConfBaseException

        try:
            threads = resolved(to_dictconfig(config), "num_threads")
        except (UsageError, OmegaConfBaseException):
            if entry.runs_solver:  # A `main` may have resolvers that its module registers later.
                raise
    return threads if isinstance(threads, int) and threads > 0 else None


def _require_parents(attempt: Attempt) -> None:
    """Refuse to read from a parent that was cleared or started again while this job was queued."""
    for edge in attempt.spec.parents:
        if edge["key"]:
            continue
        parent = XP(attempt.xp_folder.with_name(edge["source"]))
        parent.look_again()
        latest = parent.latest(edge["kind"] or parent.main_kind())
        is_ready = parent.folder.is_dir()  # Of results that orch didn't make, no more is known.
        if latest and latest.number:
            is_ready = has_completed(latest.folder)
        if not is_ready:
            raise UsageError(
                f"Its parent {parent.sig} was cleared or started again after this job was "
                "submitted. Add --retry to the grid, and it waits for that again."
            )


class _Execution:
    """This process's part in an attempt."""

    def __init__(self, attempt: Attempt, stop: StopFlag, own_process: bool) -> None:
        self.attempt = attempt
        self.spec = spec = attempt.spec
        self.own_process = own_process
        self.config = from_yaml(spec.config)
        self.job = get_running_job(spec)
        self.placement = placement = self.job.placement()
        is_first_here = placement.local_rank == 0 or not own_process
        self.is_shown = is_first_here and not capabilities_of(spec).is_queued

        self.run = run = Run(XP(attempt.xp_folder), Path(spec.project), spec.paths, attempt)
        run.xp.look_again()
        run.stop = stop
        run.stops_itself = spec.entry.stops_itself
        run.reads = self.reads = ReadTracker(attempt, is_rank_0=placement.rank == 0)
        if placement.rank == 0:
            run.inputs = InputLog(attempt, self.reads, run.report)
            self.results = ResultsWatch(attempt)
        self.workspace: Workspace | None = None
        self.trackers = TrackerProcesses(attempt, stop)
        self.monitor = Monitor(run, attempt, self.job, placement, self.trackers)

    def start(self, stack: ExitStack) -> None:
        """Start all that runs beside the user's code, until the stack closes."""
        log = self.attempt.log(self.placement.rank)
        level = str(value_at(self.config, "logging.level"))
        stack.enter_context(environment.restored())
        stack.enter_context(envfile.keeping())
        stack.enter_context(capture(log, level, self.is_shown, self.own_process))
        stack.enter_context(self.trackers)
        stack.enter_context(self.reads.watching())
        if not self.own_process:
            # It is made once for each process, so it mustn't be in this run's scratch folder.
            multiprocessing.util.get_temp_dir()
        if self.placement.rank == 0:
            self.trackers.start(self.config)
        stack.enter_context(self.run.cleanup)
        self.monitor.start()

    def run_and_record(self) -> int:
        """Do the work, record how it ended, and return the process's exit status."""
        attempt, run, rank = self.attempt, self.run, self.placement.rank
        try:
            self._work()
        except Stopped:
            if rank:
                return 0  # Or the scheduler would kill rank 0 before it has requeued the job.
            end_stopped(run, attempt, self.job, self.monitor.out_of_time)
            return status_of_stopped(attempt)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "BdbQuit":
                attempt.end(ExitRecord(State.CANCELLED, Reason.INTERRUPTED))
            else:
                record_failure(attempt, error, rank, self.is_shown)
            return 1
        if run.inputs:
            exit_record = self.results.exit_record(run.inputs.digest)
            if attempt.end(exit_record) and self.spec.kind == TRAIN and not exit_record.reason:
                shutil.rmtree(attempt.xp_folder / RESUME, ignore_errors=True)
        return 0

    def _work(self) -> None:
        has_completed = False
        recording = ExitStack()
        try:
            if self.attempt.cancellation() and self.placement.ranks == 1:
                raise Stopped
            self._start_recording(recording)
            if self.spec.kind == TRAIN:
                start_over_if_needed(self.attempt, self.placement.rank)
            self._set_up_process()
            self._call_user_code()
            self._await_other_ranks()
            has_completed = True
        except Stopped:
            if self.run.stopper and self.run.stopper.have_all_ranks_stopped:
                self._await_other_ranks()  # A requeue would end their saves.
            raise
        finally:
            recording.close()  # Whoever sees the exit record finds all the metrics.
            if self.run.inputs:
                self.run.inputs.finish(has_completed)
            if self.workspace and self.placement.rank == 0:
                leave_workspace(self.workspace, self.run.xp.sig, has_completed)
            drain()  # Whoever sees the exit record finds the whole log.
            self.monitor.finish()

    def _start_recording(self, stack: ExitStack) -> None:
        """Record metrics, from calls and from files, until the stack closes."""
        export_metrics_file(self.attempt, self.placement.rank)
        if self.placement.rank != 0:
            return
        self.run.recorder = Recorder(self.attempt)
        stack.callback(self.run.recorder.close)
        if self.spec.kind == TRAIN:
            if grid := self.spec.grid:
                self.run.pruner = Pruner(self.run, self.attempt, grid, self.placement.ranks)
            self.run.follower = Follower(self.run.recorder, self.run.pruner)
            self.run.follower.start(stack)
            self.run.recorder.watch_for_resume()

    def _set_up_process(self) -> None:
        attempt, spec, placement = self.attempt, self.spec, self.placement
        require_snapshot(attempt, placement.rank)
        _require_parents(attempt)
        self.workspace = enter_workspace(attempt, placement.rank)
        if self.workspace:
            self.run.workspace = self.workspace.root
            self.reads.follow_workspace(self.workspace.root)
        if placement.rank == 0 and container_of(spec):
            record_image_packages(attempt)
        environment.export_rank(attempt, placement)
        environment.export_allocator()
        environment.make_scratch(spec.scratch)
        if spec.imports:  # They may import torch, and `num_threads` may need their resolvers.
            environment.export_threads(placement.cpus)
        import_modules(self.run.root, spec.imports)
        self.run.threads = _configured_threads(self.config, spec.entry) or placement.cpus
        environment.export_threads(self.run.threads)

    def _call_user_code(self) -> None:
        from ..config.answers import with_fixed_answers  # It imports OmegaConf.

        with importing_torch(), chdir(self.run.root):
            runner = _load_runner(self.spec.entry, self.config)
        try:
            with chdir(self.run.root):
                config = self.run.with_real_paths(with_fixed_answers(self.config, self.run.xp))
                if self.run.inputs:
                    self.run.inputs.begin(config)
                runner.run(config, self.run)
        except SystemExit as error:
            if error.code not in (None, 0):
                raise

    def _await_other_ranks(self) -> None:
        """Wait, on rank 0, until every rank is done. The monitor ends the wait if one fails."""
        run, rank, ranks = self.run, self.placement.rank, self.placement.ranks
        run.hang_seconds = None
        run.stop_callbacks = None
        # A rank that is done ignores a stop, unless it waits as the only one that can requeue.
        if rank or ranks == 1 or self.job.is_asked_by_all:
            run.stops_itself = True
        folder = self.attempt.folder
        if rank:
            (folder / f"rank{rank}.done").touch()
            return
        while sum(name.endswith(".done") for name in records.names_in(folder)) < ranks - 1:
            time.sleep(0.05)


def execute(attempt: Attempt, stop: StopFlag, own_process: bool = True) -> int:
    """Run this process's rank of the attempt, and return its exit status.

    Args:
        attempt: An attempt that has been claimed.
        stop: The flag that the caller's signal handlers set.
        own_process: False in a process that goes on afterwards, such as a notebook.
    """
    execution = _Execution(attempt, stop, own_process)
    with ExitStack() as stack:
        execution.start(stack)
        return execution.run_and_record()


def show(run: Run, config: Config) -> None:
    """Build the solver for `show=true`, with no attempt and no folder."""
    with chdir(run.root):
        _load_runner(SolverEntry(), config).run(config, run)
