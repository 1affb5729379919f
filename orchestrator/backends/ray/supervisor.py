"""What each of Ray Train's workers runs: it starts its ranks, and ends them when the job must end.

A rank is a process of its own, as under `srun`. It needs the main thread for signals, and must
switch to its snapshot and set its threads before anything is imported. The workers agree on each
turn, through an `Exchange`.
"""

import json
import math
import os
import socket
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import ray
import ray.train

from ...config.resources import Resources
from ...errors import RecordError
from ...experiment.attempt import KILL_AFTER_SECONDS, Attempt
from ...experiment.state import State
from ...util import records
from ..base import job_log
from ..ranks import KILL_WAIT_SECONDS, RankProcesses, free_port
from ..running import Placement
from .endings import RanksOutcome
from .exchange import Exchange
from .inside import PLACEMENT, STARTED, limit_of
from .shape import shape_of
from .submission import PLAN, RayPlan, WorkOrder, job_id_of
from .variables import on_this_node

TURN_SECONDS = 1.0


class _Worker(NamedTuple):
    """What a worker tells the others as it starts."""

    node_id: str
    host: str
    address: str
    port: int
    sees_folder: bool


class _Turn(NamedTuple):
    """What a worker tells the others on each turn."""

    statuses: list[int | None]
    was_oom_kill: bool
    is_cancelled: bool
    is_overdue: bool
    grace_seconds: float


def _number() -> int:
    """This worker's number in the job."""
    return ray.train.get_context().get_world_rank()


def _read_plan(submission: Path) -> RayPlan | None:
    """The plan, or None if this node doesn't see the submission's folder or can't write there."""
    records.look_again(submission)
    with suppress(RecordError):
        if os.access(submission, os.W_OK):
            return records.read(submission / PLAN, RayPlan)
    return None


def _placements(order: WorkOrder, resources: Resources, workers: list[_Worker]) -> list[Placement]:
    """Where each of this worker's ranks stands in the job."""
    shape = shape_of(resources)
    me = _number()
    on_this_machine = [
        number for number, worker in enumerate(workers) if worker.node_id == workers[me].node_id
    ]
    return [
        Placement(
            rank=me * shape.ranks_each + offset,
            ranks=shape.ranks,
            local_rank=on_this_machine.index(me) * shape.ranks_each + offset,
            local_ranks=len(on_this_machine) * shape.ranks_each,
            cpus=int(shape.needs["CPU"]) // shape.ranks_each,
            hosts=list({worker.node_id: worker.host for worker in workers}.values()),
            job_id=job_id_of(Path(order.submission).name, order.index),
            restart=order.restart,
            gpus=resources.gpus,
            address=workers[0].address,
        )
        for offset in range(shape.ranks_each)
    ]


def _environment(order: WorkOrder, placement: Placement, port: int) -> dict[str, str]:
    environment = on_this_node(order.variables) | {
        "MASTER_ADDR": placement.address,
        "MASTER_PORT": str(port),
        "RANK": str(placement.rank),
        "WORLD_SIZE": str(placement.ranks),
        "LOCAL_RANK": str(placement.local_rank),
        "LOCAL_WORLD_SIZE": str(placement.local_ranks),
        "NODE_RANK": str(ray.train.get_context().get_node_rank()),
        PLACEMENT: json.dumps(vars(placement)),
        STARTED: str(time.time()),
    }
    if not placement.gpus:  # Ray hides GPUs only from a worker that has some.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _grace_seconds(attempt: Attempt | None) -> float:
    """How long the other ranks get once one has failed. If it died unannounced, they can't save."""
    with suppress(RecordError):
        if attempt and (exit_record := attempt.exit_record()):
            return KILL_WAIT_SECONDS if exit_record.state == State.FAILED else KILL_AFTER_SECONDS
    return 0


def _take_turn(ranks: RankProcesses, attempt: Attempt | None, overdue_at: float) -> _Turn:
    """Wait for a moment, and return this worker's news."""
    statuses = ranks.poll(TURN_SECONDS)
    return _Turn(
        statuses,
        was_oom_kill=ranks.ran_out_of_memory(),
        is_cancelled=bool(attempt and _number() == 0 and attempt.is_cancelled()),
        is_overdue=time.monotonic() > overdue_at,
        # Asked where a rank has just ended, since NFS may not yet show the others what it wrote.
        grace_seconds=_grace_seconds(attempt) if any(statuses) else 0,
    )


def _watch(
    ranks: RankProcesses,
    exchange: Exchange,
    attempt: Attempt | None,
    outcome: RanksOutcome,
    limit: float,
) -> None:
    """Wait until the ranks of all workers have ended, and note in `outcome` how they did."""
    overdue_at = time.monotonic() + limit + KILL_WAIT_SECONDS
    kill_at = math.inf
    while True:
        news = _take_turn(ranks, attempt, overdue_at)
        turns = [_Turn(*fields) for fields in exchange.gather(_number(), tuple(news))]
        statuses = [status for turn in turns for status in turn.statuses]
        if any(statuses) and not outcome.exits:
            outcome.exits = {rank: status for rank, status in enumerate(statuses) if status}
            outcome.was_oom_kill = any(turn.was_oom_kill for turn in turns)
            kill_at = time.monotonic() + max(turn.grace_seconds for turn in turns)
        if None not in statuses:
            return
        is_preempted = ray.train.get_preemption_info() is not None
        if turns[0].is_overdue and not outcome.exits:
            outcome.is_overdue = True
        if outcome.is_overdue or time.monotonic() >= kill_at:
            ranks.kill()
        elif outcome.exits or turns[0].is_cancelled or is_preempted:
            ranks.terminate()


def supervise(order_fields: dict[str, Any], exchange: Exchange) -> dict[str, Any]:
    """Run this worker's ranks. Returns the fields of a `RanksOutcome`, the same on all."""
    order = WorkOrder(**order_fields)
    submission = Path(order.submission)
    plan = _read_plan(submission)
    me = _Worker(
        node_id=ray.get_runtime_context().get_node_id(),
        host=socket.gethostname(),
        address=ray.util.get_node_ip_address(),
        port=free_port(),
        sees_folder=plan is not None,
    )
    workers = [_Worker(*fields) for fields in exchange.gather(_number(), tuple(me))]
    if blind := sorted({worker.host for worker in workers if not worker.sees_folder}):
        return asdict(RanksOutcome(blind=blind))
    assert plan
    resources = Resources(**plan.resources)
    placements = _placements(order, resources, workers)
    outcome = RanksOutcome(hosts=[worker.host for worker in workers for _ in placements])
    attempt = None
    with suppress(RecordError):
        attempt = Attempt.read(Path(order.attempt)) if order.attempt else None
    order.files.mark_placed()
    command = [sys.executable, *plan.arguments, str(order.index)]
    environments = [_environment(order, placement, workers[0].port) for placement in placements]
    with (
        open(job_log(submission, order.index), "ab") as log,
        RankProcesses(command, environments, cwd=plan.project, stdout=log, stderr=log) as ranks,
    ):
        _watch(ranks, exchange, attempt, outcome, limit_of(resources))
    return asdict(outcome)
