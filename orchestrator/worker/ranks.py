"""Running an attempt's ranks on this machine under torchrun."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ..backends.log_causes import reason_for, signal_name
from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..experiment.xp import XP
from ..util import processes
from .masking import sieved
from .signals import StopFlag

_RENDEZVOUS_OPTIONS = (
    "--rdzv-endpoint",
    "--master-addr",
    "--master-port",
    "--node-rank",
    "--standalone",
)


def has_rendezvous(options: list[str]) -> bool:
    return any(option.partition("=")[0] in _RENDEZVOUS_OPTIONS for option in options)


def _ranks_of(torchrun: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    try:
        return psutil.Process(torchrun.pid).children()
    except psutil.NoSuchProcess:
        return []


def _signal_all(ranks: list[psutil.Process], number: int) -> None:
    for rank in ranks:
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def _wait(torchrun: "subprocess.Popen[bytes]", stop: StopFlag) -> None:
    """Signals go straight to the ranks: torchrun would kill them 30 s after one, in the middle of a long save."""
    told = False
    try:
        while True:
            with suppress(subprocess.TimeoutExpired):
                torchrun.wait(0.1)
                return
            if (stop.requested or stop.warned) and not told:
                ranks = _ranks_of(torchrun)
                _signal_all(ranks, signal.SIGTERM)
                if not ranks:
                    torchrun.terminate()
                told = True
    finally:
        _signal_all(_ranks_of(torchrun), signal.SIGKILL)
        torchrun.kill()
        torchrun.wait()


def _ending_from_torchrun(report: str, log: Path, was_an_oom_kill: bool) -> ExitRecord:
    """For ranks that left no record of their own: one was killed, or torchrun never started them."""
    exits = [
        (int(rank), int(status))
        for rank, status in re.findall(r"rank +: (\d+).*\n +exitcode +: (-?\d+)", report)
    ]
    if not exits:
        last_line = (report.strip().splitlines() or ["it was killed"])[-1]
        return ExitRecord(
            State.FAILED,
            Reason.NEVER_STARTED,
            f"torchrun failed: {last_line}\nIts output is in {log}.",
        )
    # The report ends with the earliest failure. A rank that merely lost its peer may have been noticed first, though.
    # NCCL aborts such a rank, and torchrun kills one that doesn't end when told to.
    maybe_secondary = -signal.SIGKILL if "forcefully exiting" in report else -signal.SIGABRT
    rank, status = min(
        reversed(exits), key=lambda one: (one[1] in (1, -signal.SIGTERM), one[1] == maybe_secondary)
    )
    how = f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"
    reason = (
        Reason.HOST_OUT_OF_MEMORY
        if status == -signal.SIGKILL and was_an_oom_kill
        else reason_for(status)
    )
    return ExitRecord(State.FAILED, reason, f"Rank {rank} {how}.", rank=rank)


def run_ranks(attempt: Attempt, submission: Path, options: list[str], stop: StopFlag) -> int:
    if not has_rendezvous(options):
        options = [
            "--standalone",
            "--local-addr=127.0.0.1",
            *options,
        ]  # A free port, so runs don't collide.
    worker = [
        "--no-python",
        sys.executable,
        "-u",
        "-P",
        "-m",
        "orchestrator.worker",
        str(submission),
    ]
    environment = os.environ | {"ORCH_JOB_SUPERVISOR": json.dumps(processes.identify())}
    environment.setdefault("OMP_NUM_THREADS", "1")  # Or torchrun warns. Each rank sets its own.
    environment.setdefault("PYTHONHASHSEED", "0")  # Or each rank would have its own order of a set.
    log, oom_kills = attempt.folder / "torchrun.log", processes.oom_kills()
    with open(log, "ab") as file, sieved(file.fileno()) as errors:
        torchrun = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "torch.distributed.run",
                *options,
                *worker,
                str(attempt.spec.index),
            ],
            stdin=subprocess.DEVNULL,
            stderr=errors,
            env=environment,
            start_new_session=True,
        )
        with suppress(KeyboardInterrupt):
            _wait(torchrun, stop)
    latest = XP(attempt.xp_folder).latest(attempt.spec.kind)  # A later one, after --max-restarts.
    if latest is None or latest.spec.token != attempt.spec.token:
        return 1
    if stop.requested or stop.warned:
        cancellation = latest.cancellation()
        latest.end(
            ExitRecord(State.CANCELLED, cancellation.reason if cancellation else Reason.INTERRUPTED)
        )
    elif torchrun.returncode and not latest.has_hung():
        latest.end(
            _ending_from_torchrun(
                log.read_text(errors="replace"), log, processes.oom_kills() > oom_kills
            )
        )
    exit_record = latest.exit_record()
    # On several machines, rank 0 may be elsewhere and still about to record the ending.
    return (
        0
        if not torchrun.returncode and (exit_record is None or exit_record.state == State.COMPLETED)
        else 1
    )
