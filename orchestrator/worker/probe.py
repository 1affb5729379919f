"""The test job of `orch doctor --job`: python -m orchestrator.worker.probe BACKEND SUBMISSION INDEX

Each rank prints what it finds as soon as it knows it, in lines of the submission's token and a JSON object. Nothing
depends on seeing the XP folder, and a rank that finds a fault still exits with 0, so that the others get to report.
"""

import json
import os
import platform
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ..backends.registry import running_job_class
from ..backends.running import RANKS, Placement
from ..config.resources import Resources
from ..errors import RecordError
from ..project.paths import data_path
from ..text import shorten
from ..util import records
from ..util.memory import importing_torch
from .environment import export_threads

MEETING_SECONDS = 90
"""Importing torch from a cold shared disk can take one node a minute longer than another."""


def _describe(error: BaseException) -> str:
    return shorten(" ".join(f"{type(error).__name__}: {error}".split()), 400)


def _look_at_folder(submission: Path, rank: int) -> dict[str, Any]:
    try:
        plan = records.read_json(submission / "probe.json")
    except RecordError:
        plan = None
    if plan is None:
        return {"sees_folder": False, "writes_folder": False}
    facts: dict[str, Any] = {"sees_folder": True, "sees_project": os.path.isdir(plan["project"])}
    try:
        facts["writes_folder"] = records.create_text(
            submission / f"rank{rank}.{os.getpid()}", ""
        )  # As a claim is.
    except OSError as error:
        facts |= {"writes_folder": False, "write_error": error.strerror}
    paths = [data_path(prefix, Path(plan["project"]), plan["paths"]) for prefix in plan["paths"]]
    facts["missing_paths"] = [str(path) for path in paths if not os.path.exists(path)][:5]
    scratch = os.path.expandvars(plan["scratch"] or "")
    return facts | {"bad_scratch": scratch if scratch and not os.access(scratch, os.W_OK) else None}


def _meeting_port(submission: Path, rank: int, sees_folder: bool) -> int:
    """The token gives a port that needs no shared folder. If that one is taken, rank 0 writes down another."""
    first, path = 20000 + int(submission.name, 16) % 12000, submission / "port.json"
    if rank == 0:
        port = next((port for port in range(first, first + 100) if _is_free(port)), first)
        with suppress(OSError):
            records.write_text(path, str(port))
        return port
    deadline = time.monotonic() + 10
    while sees_folder and time.monotonic() < deadline:
        if records.exists(path):
            return int(records.read_json(path))
        time.sleep(0.05)
    return first


def _is_free(port: int) -> bool:
    with suppress(OSError), socket.socket() as trial:
        trial.bind(("", port))
        return True
    return False


def _all_reduce(placement: Placement, port: int, gpus: int) -> list[str]:
    """Returns the libraries over which the ranks added up their numbers."""
    import torch
    import torch.distributed as dist

    timeout, expected = (
        timedelta(seconds=MEETING_SECONDS),
        placement.ranks * (placement.ranks + 1) // 2,
    )
    os.environ.update(MASTER_ADDR=placement.address, MASTER_PORT=str(port))
    dist.init_process_group(
        "gloo", rank=placement.rank, world_size=placement.ranks, timeout=timeout
    )
    is_bound = (
        gpus == 1 and "SLURM_PROCID" in os.environ
    )  # Each task sees its own GPU as the only one.
    sums = torch.tensor(
        [placement.rank + 1, is_bound or gpus >= placement.local_ranks], dtype=torch.int64
    )
    dist.all_reduce(sums)
    totals = {"gloo": int(sums[0])}
    if sums[1] == placement.ranks:
        torch.cuda.set_device(
            device := torch.device("cuda", 0 if is_bound else placement.local_rank)
        )
        number = torch.tensor([placement.rank + 1], device=device)
        dist.all_reduce(number, group=dist.new_group(backend="nccl", timeout=timeout))
        totals["nccl"] = int(number)
    dist.barrier()
    dist.destroy_process_group()
    if set(totals.values()) != {expected}:
        raise ArithmeticError(f"the sum should be {expected}, and is {totals}")
    return list(totals)


def _run_rank(backend: str, submission: Path) -> None:
    job = running_job_class(backend)(Resources())
    placement = job.placement()

    def report(
        **facts: Any,
    ) -> None:  # In one write, so that ranks don't cut into each other's lines.
        os.write(
            1, f"\n{submission.name} {json.dumps({'rank': placement.rank, **facts})}\n".encode()
        )

    try:
        release = version("orch")
    except PackageNotFoundError:
        release = None
    host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
    report(host=host, python=sys.executable, python_version=platform.python_version(), orch=release)
    report(gpus_granted=job.granted_gpus(), **(seen := _look_at_folder(submission, placement.rank)))
    if placement.rank == 0 and not job.is_asked_by_all:
        report(slurm_error=job.scheduler_error())
    port = _meeting_port(submission, placement.rank, seen["sees_folder"])
    export_threads(1)
    try:
        with importing_torch():
            import torch
        gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    except Exception as error:
        report(torch=None, torch_error=_describe(error))
        return
    report(torch=str(torch.__version__), cuda=torch.version.cuda, gpus_seen=gpus)
    try:
        report(collective=_all_reduce(placement, port, gpus))
    except Exception as error:
        report(collective=None, collective_error=_describe(error))


def _run_local_ranks(ranks: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    children = []
    try:
        for rank in range(ranks):
            place = {"RANK": str(rank), "WORLD_SIZE": str(ranks)}
            children.append(
                subprocess.Popen([sys.executable, *sys.orig_argv[1:]], env=os.environ | place)
            )
        for child in children:
            child.wait()
    finally:
        for child in children:
            child.kill()
            child.wait()


def main() -> None:
    backend, submission = sys.argv[1], Path(sys.argv[2])
    if ranks := os.environ.pop(RANKS, None):
        _run_local_ranks(max(2, int(ranks)))
    else:
        _run_rank(backend, submission)


if __name__ == "__main__":
    main()
