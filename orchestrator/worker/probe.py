"""The test job of `orch doctor --job`: python -m orchestrator.worker.probe BACKEND SUBMISSION INDEX

Each rank prints what it finds as soon as it knows it, in lines of the submission's token and a JSON
object. Nothing depends on seeing the XP folder, and a rank that finds a fault still exits with 0,
so that the others get to report.
"""

import json
import os
import platform
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from ..backends.ranks import RankProcesses, is_free, single_machine_environments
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


def _interpreter_facts() -> dict[str, Any]:
    try:
        release = version("orch")
    except PackageNotFoundError:
        release = None
    return {
        "host": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        "python": sys.executable,
        "python_version": platform.python_version(),
        "orch": release,
    }


def _folder_facts(submission: Path, rank: int) -> dict[str, Any]:
    """What this rank sees of the XP folder, the project, and the profile's paths and scratch."""
    try:
        plan = records.read_json(submission / "probe.json")
    except RecordError:
        plan = None
    if plan is None:
        return {"sees_folder": False, "writes_folder": False}
    facts: dict[str, Any] = {"sees_folder": True, "sees_project": os.path.isdir(plan["project"])}
    try:  # In the way that an attempt is claimed.
        facts["writes_folder"] = records.create_text(submission / f"rank{rank}.{os.getpid()}", "")
    except OSError as error:
        facts |= {"writes_folder": False, "write_error": error.strerror}
    paths = [data_path(prefix, Path(plan["project"]), plan["paths"]) for prefix in plan["paths"]]
    facts["missing_paths"] = [str(path) for path in paths if not os.path.exists(path)][:5]
    scratch = os.path.expandvars(plan["scratch"] or "")
    facts["bad_scratch"] = scratch if scratch and not os.access(scratch, os.W_OK) else None
    return facts


def _meeting_port(submission: Path, rank: int, sees_folder: bool) -> int:
    """The port of rank 0. The token gives one without a shared folder, unless that one is taken."""
    default = 20000 + int(submission.name, 16) % 12000
    path = submission / "port.json"
    if rank == 0:
        port = next(filter(is_free, range(default, default + 100)), default)
        with suppress(OSError):
            records.write_text(path, str(port))
        return port
    deadline = time.monotonic() + 10
    while sees_folder and time.monotonic() < deadline:
        if records.exists(path):
            return int(records.read_json(path))
        time.sleep(0.05)
    return default


def _all_reduce(placement: Placement, port: int, gpus: int) -> list[str]:
    """Add up a number of each rank over gloo, and NCCL if all have a GPU. Returns those used."""
    import torch
    import torch.distributed as dist

    timeout = timedelta(seconds=MEETING_SECONDS)
    os.environ.update(MASTER_ADDR=placement.address, MASTER_PORT=str(port))
    dist.init_process_group(
        "gloo", rank=placement.rank, world_size=placement.ranks, timeout=timeout
    )
    sees_only_its_gpu = gpus == 1 and "SLURM_PROCID" in os.environ
    has_gpu = sees_only_its_gpu or gpus >= placement.local_ranks
    sums = torch.tensor([placement.rank + 1, has_gpu], dtype=torch.int64)
    dist.all_reduce(sums)
    totals = {"gloo": int(sums[0])}
    if sums[1] == placement.ranks:
        device = torch.device("cuda", 0 if sees_only_its_gpu else placement.local_rank)
        torch.cuda.set_device(device)
        number = torch.tensor([placement.rank + 1], device=device)
        dist.all_reduce(number, group=dist.new_group(backend="nccl", timeout=timeout))
        totals["nccl"] = int(number)
    dist.barrier()
    dist.destroy_process_group()
    expected = sum(range(1, placement.ranks + 1))
    if set(totals.values()) != {expected}:
        raise ArithmeticError(f"the sum should be {expected}, and is {totals}")
    return list(totals)


def _try_torch(placement: Placement, port: int, report: Callable[..., None]) -> None:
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


def _run_rank(backend: str, submission: Path) -> None:
    job = running_job_class(backend)(Resources())
    placement = job.placement()

    def report(**facts: Any) -> None:
        line = f"\n{submission.name} {json.dumps({'rank': placement.rank, **facts})}\n"
        os.write(1, line.encode())  # In one write, so that ranks don't cut into each other's lines.

    report(**_interpreter_facts())
    folder_facts = _folder_facts(submission, placement.rank)
    report(gpus_granted=job.granted_gpus(), **folder_facts)
    if placement.rank == 0 and not job.is_asked_by_all:
        report(slurm_error=job.scheduler_error())
    port = _meeting_port(submission, placement.rank, folder_facts["sees_folder"])
    _try_torch(placement, port, report)


def main() -> None:
    count = os.environ.pop(RANKS, None)
    if not count:
        _run_rank(sys.argv[1], Path(sys.argv[2]))
        return
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    environments = single_machine_environments(max(2, int(count)), os.environ)
    with RankProcesses([sys.executable, *sys.orig_argv[1:]], environments) as ranks:
        ranks.wait(should_stop=lambda: False)


if __name__ == "__main__":
    main()
