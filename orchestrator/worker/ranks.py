"""Running all of an attempt's ranks on this machine, and recording how they ended.

orch starts the ranks itself, unless the user has given options that only torchrun has, such as
those for several machines or for restarts.
"""

import os
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ..backends.ranks import RankProcesses, first_failure, single_machine_environments
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.xp import XP
from ..util import processes
from .masking import drain, filtered
from .signals import StopFlag

_RENDEZVOUS_OPTIONS = (
    "--rdzv-endpoint",
    "--master-addr",
    "--master-port",
    "--node-rank",
    "--standalone",
)


def run_ranks(attempt: Attempt, submission: Path, options: list[str], stop: StopFlag) -> int:
    """Run a worker for each rank, and return an exit status for them all.

    Args:
        options: As torchrun takes them. They include `--nproc-per-node=N`.
    """
    module = ["-m", "orchestrator.worker", str(submission), str(attempt.spec.index)]
    worker = [sys.executable, "-u", "-P", *module]
    environment = {
        "OMP_NUM_THREADS": "1",  # Each rank sets its own later.
        "PYTHONHASHSEED": "0",  # Or each rank would iterate over a set in its own order.
        **os.environ,
    }
    log = attempt.folder / "torchrun.log"
    failure = None
    # At a second Ctrl-C, the ranks are killed.
    with open(log, "ab") as file, filtered(file.fileno()) as errors, suppress(KeyboardInterrupt):
        if only_count := re.fullmatch(r"--nproc-per-node=(\d+)", " ".join(options)):
            environments = single_machine_environments(int(only_count[1]), environment)
            failure = _run_directly(worker, environments, errors, stop)
        else:
            failure = _run_under_torchrun(worker, options, environment, errors, log, stop)
    return _record_exit(attempt, failure, stop)


def _is_stopping(stop: StopFlag) -> bool:
    return stop.requested or stop.warned


def _run_directly(
    worker: list[str], environments: list[dict[str, str]], errors: int, stop: StopFlag
) -> ExitRecord | None:
    """Run the ranks to their end. Returns a record of the first that failed, if any did."""
    with RankProcesses(worker, environments, stderr=errors, start_new_session=True) as ranks:
        failures = ranks.wait(lambda: _is_stopping(stop))
        return first_failure(failures, ranks.ran_out_of_memory()) if failures else None


def _run_under_torchrun(
    worker: list[str],
    options: list[str],
    environment: dict[str, str],
    errors: int,
    log: Path,
    stop: StopFlag,
) -> ExitRecord | None:
    """The same, through torchrun, whose report goes by way of `errors` to `log`."""
    if not any(option.partition("=")[0] in _RENDEZVOUS_OPTIONS for option in options):
        options = ["--standalone", "--local-addr=127.0.0.1", *options]  # On a free port.
    command = [
        sys.executable,
        "-P",
        "-m",
        "torch.distributed.run",
        *options,
        "--no-python",
        *worker,
    ]
    oom_kills = processes.oom_kills()
    with RankProcesses(command, [environment], stderr=errors, start_new_session=True) as torchrun:
        is_told = False
        while (statuses := torchrun.poll(0.1)) == [None]:
            if _is_stopping(stop) and not is_told:
                is_told = True
                # torchrun would kill its ranks 30 s after a signal, in the middle of a long save.
                if not _terminate_children(torchrun.pids[0]):
                    torchrun.terminate()
    if statuses == [0]:
        return None
    drain()
    report = log.read_text(errors="replace")
    return _ending_from_torchrun(report, log, processes.oom_kills() > oom_kills)


def _terminate_children(pid: int) -> bool:
    """Send SIGTERM to the children of a process. False if it has none."""
    children = []
    with suppress(psutil.NoSuchProcess):
        children = psutil.Process(pid).children()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.terminate()
    return bool(children)


def _ending_from_torchrun(report: str, log: Path, was_oom_kill: bool) -> ExitRecord:
    """The exit record that torchrun's report gives: a rank died, or none was ever started."""
    exits = re.findall(r"rank +: (\d+).*\n +exitcode +: (-?\d+)", report)
    if not exits:
        last_line = (report.strip().splitlines() or ["it was killed"])[-1]
        message = f"torchrun failed: {last_line}\nIts output is in {log}."
        return ExitRecord(State.FAILED, Reason.NEVER_STARTED, message)
    failures: dict[int, int] = {}
    for rank, status in reversed(exits):  # The report ends with the earliest failure.
        failures.setdefault(int(rank), int(status))
    if "forcefully exiting" in report:  # torchrun has killed a rank that didn't end when told to.
        return first_failure(failures, was_oom_kill, follower_signal=signal.SIGKILL)
    return first_failure(failures, was_oom_kill)


def _record_exit(attempt: Attempt, failure: ExitRecord | None, stop: StopFlag) -> int:
    """Record how the attempt ended, unless its ranks have. Returns the exit status."""
    latest = XP(attempt.xp_folder).latest(attempt.spec.kind)  # A later one, after --max-restarts.
    if latest is None or latest.spec.token != attempt.spec.token:
        return 1
    if _is_stopping(stop):
        cancellation = latest.cancellation()
        reason = cancellation.reason if cancellation else Reason.INTERRUPTED
        latest.end(ExitRecord(State.CANCELLED, reason))
    elif failure and not latest.has_hung():
        latest.end(failure)
    exit_record = latest.exit_record()
    # On several machines, rank 0 may be elsewhere and still about to record the exit.
    has_completed = exit_record is None or exit_record.state == State.COMPLETED
    return 0 if has_completed and not failure else 1
