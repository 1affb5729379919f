"""What each of Ray Train's workers runs: it starts its ranks, and ends them when the job must end.

A rank is a process of its own, as under `srun`. It needs the main thread for signals, and must switch to its snapshot
and set its threads before anything is imported. The workers agree on each turn, through Ray Train's process group.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch.distributed as dist

from ...config.resources import Resources
from ...errors import RecordError
from ...experiment.attempt import KILL_AFTER_SECONDS, Attempt
from ...experiment.state import State
from ...util import processes, records
from ..base import job_log
from ..running import Placement
from .endings import Outcome
from .inside import PLACEMENT, STARTED, limit_of
from .shape import shape_of
from .submission import PLAN, Plan, Start, job_id_of
from .variables import on_this_node

TURN_SECONDS = 1.0
DYING_SECONDS = 30
"""For the ranks to follow one that has failed and said why, and to end once the time limit is reached."""


@dataclass
class Order:
    """What the driver gives the workers, as plain data."""

    submission: str
    index: int
    restart: int
    attempt: str | None
    variables: dict[str, str]


def _gathered(own: Any) -> list[Any]:
    found: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(found, own)
    return found


def _read_plan(submission: Path) -> Plan | None:
    with suppress(RecordError):
        records.names_in(submission.parent)  # Listing makes NFS forget that the folder was missing.
        return records.read(submission / PLAN, Plan) if os.access(submission, os.W_OK) else None
    return None


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return probe.getsockname()[1]


def _environments(
    order: Order, resources: Resources, workers: list[dict[str, Any]]
) -> list[dict[str, str]]:
    """One for each of this worker's ranks."""
    shape, me = shape_of(resources), dist.get_rank()
    each, neighbours = (
        shape.ranks_each,
        [at for at, one in enumerate(workers) if one["node"] == workers[me]["node"]],
    )
    common = on_this_node(order.variables) | {
        "MASTER_ADDR": workers[0]["address"],
        "MASTER_PORT": str(workers[0]["port"]),
        "WORLD_SIZE": str(shape.ranks),
        "LOCAL_WORLD_SIZE": str(len(neighbours) * each),
        "ORCH_JOB_SUPERVISOR": json.dumps(processes.identify()),
        STARTED: str(time.time()),
    }
    if not resources.gpus:  # Ray hides GPUs only from a worker that has some.
        common["CUDA_VISIBLE_DEVICES"] = ""
    environments = []
    for own in range(each):
        place = Placement(
            rank=me * each + own,
            ranks=shape.ranks,
            local_rank=neighbours.index(me) * each + own,
            local_ranks=len(neighbours) * each,
            cpus=int(shape.needs["CPU"]) // each,
            hosts=list({one["node"]: one["host"] for one in workers}.values()),
            job_id=job_id_of(Path(order.submission).name, order.index),
            restart=order.restart,
            gpus=resources.gpus,
            address=workers[0]["address"],
        )
        numbers = {"RANK": str(place.rank), "LOCAL_RANK": str(place.local_rank)}
        environments.append(common | numbers | {PLACEMENT: json.dumps(vars(place))})
    return environments


def _grace(attempt: Attempt | None) -> float:
    """How long the other ranks get, once one has failed. Where it died unannounced they have nothing to save."""
    with suppress(RecordError):
        if attempt and (exit_record := attempt.exit_record()):
            return DYING_SECONDS if exit_record.state == State.FAILED else KILL_AFTER_SECONDS
    return 0


def _watch(
    ranks: list["subprocess.Popen[bytes]"], attempt: Attempt | None, outcome: Outcome, limit: float
) -> None:
    overdue = time.monotonic() + limit + DYING_SECONDS
    oom_kills, told, deadline = processes.oom_kills(), False, float("inf")
    while True:
        with suppress(subprocess.TimeoutExpired):
            next((rank for rank in ranks if rank.poll() is None), ranks[0]).wait(TURN_SECONDS)
        own = [rank.poll() for rank in ranks]
        is_oom = -signal.SIGKILL in own and processes.oom_kills() > oom_kills
        is_cancelled = bool(attempt and dist.get_rank() == 0 and attempt.is_cancelled())
        # Asked where a rank has just ended, since NFS may not yet show the other nodes what it wrote.
        reports = _gathered(
            (
                own,
                is_oom,
                is_cancelled,
                _grace(attempt) if any(own) else 0,
                time.monotonic() > overdue,
            )
        )
        statuses = [status for report in reports for status in report[0]]
        if any(statuses) and not outcome.exits:
            outcome.exits = {rank: status for rank, status in enumerate(statuses) if status}
            outcome.was_oom_kill = any(report[1] for report in reports)
            deadline = time.monotonic() + max(report[3] for report in reports)
        if None not in statuses:
            return
        is_preempted = ray.train.get_preemption_info() is not None
        outcome.is_overdue |= reports[0][4] and not outcome.exits
        if time.monotonic() >= deadline or outcome.is_overdue:
            for rank in ranks:
                processes.kill_tree(rank)
        elif (outcome.exits or reports[0][2] or is_preempted) and not told:
            told = True
            for rank in ranks:
                rank.terminate()


def supervise(given: dict[str, Any]) -> dict[str, Any]:
    """Returns an `Outcome`, the same on every worker."""
    order = Order(**given)
    plan = _read_plan(submission := Path(order.submission))
    me = {
        "node": ray.get_runtime_context().get_node_id(),
        "host": socket.gethostname(),
        "sees": plan is not None,
    }
    workers = _gathered(me | {"address": ray.util.get_node_ip_address(), "port": _free_port()})
    if blind := sorted({one["host"] for one in workers if not one["sees"]}):
        return asdict(Outcome(blind=blind))
    assert plan
    resources = Resources(**plan.resources)
    outcome = Outcome(
        [one["host"] for one in workers for _ in range(shape_of(resources).ranks_each)]
    )
    attempt = None
    with suppress(RecordError):
        attempt = Attempt.read(Path(order.attempt)) if order.attempt else None
    Start(submission, order.index, order.restart).mark_placed()
    with ExitStack() as stack:
        log, ranks = stack.enter_context(open(job_log(submission, order.index), "ab")), []
        for environment in _environments(order, resources, workers):
            command = [sys.executable, *plan.arguments, str(order.index)]
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            ranks.append(subprocess.Popen(command, cwd=plan.project, env=environment, **streams))
            stack.callback(processes.kill_tree, ranks[-1])
        _watch(ranks, attempt, outcome, limit_of(resources))
    return asdict(outcome)
