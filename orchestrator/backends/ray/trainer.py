"""One start of a job's ranks, as a run of Ray Train.

Only the ranks import torch. A `TorchTrainer` would import it in the driver, the controller and
every worker too.
"""

import os
import shlex
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend, BackendConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup

from ...text import shorten, without_colours
from .endings import RanksOutcome
from .exchange import Exchange
from .shape import WorkerShape, shortfall
from .submission import STARTING, WorkOrder
from .supervisor import supervise

LOOK_SECONDS = 2.0
NODE_TIMEOUT_SECONDS = 40
"""How long Ray may take to declare a node dead."""
RETRY_SECONDS = 30

_SETTINGS = {
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # After its default minute, Ray Train would give up its place in the queue and ask again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "31536000",
}


class _SharedGpus(Backend):
    """Shows a worker the job's other GPUs on its node, which NCCL needs to reach them."""

    share_cuda_visible_devices = True


class _SharedGpusConfig(BackendConfig):
    backend_cls = _SharedGpus


class _LeanTrainer(DataParallelTrainer):
    """Does without two of Ray Train's helpers, each of which keeps 100 MB on the head."""

    UNWANTED = ("DatasetsCallback", "PlacementGroupCleanerCallback")
    """The ranks load their own data, and the driver frees their places."""

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if type(callback).__name__ not in self.UNWANTED]


def connect(variables: dict[str, str]) -> None:
    """Join the cluster. Ray's processes for this job get the driver's Python and its paths."""
    os.environ.update(_SETTINGS)
    paths = {
        name: f"{variables[name]}:${{{name}}}"
        for name in ("PYTHONPATH", "LD_LIBRARY_PATH")
        if variables.get(name)
    }
    environment = {
        "py_executable": shlex.quote(sys.executable),
        "env_vars": _SETTINGS | paths,
    }
    ray.init(runtime_env=environment, log_to_driver=False, logging_level="WARNING")


def _placement_groups() -> dict[str, str]:
    """This job's, with their states. A group's id ends with that of its job."""
    job = ray.get_runtime_context().get_job_id()
    return {
        name: group["state"]
        for name, group in ray.util.placement_group_table().items()
        if name.endswith(job)
    }


def _live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def _free_places() -> None:
    """Remove this job's placement groups, which Ray Train leaves if its controller is killed."""
    for name, state in _placement_groups().items():
        if state != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))


def _why_waiting(shape: WorkerShape) -> str:
    if cause := shortfall(shape, [node["Resources"] for node in _live_nodes().values()]):
        return cause
    return f"waiting for {shape}" if "PENDING" in _placement_groups().values() else STARTING


def _fit(order: WorkOrder, shape: WorkerShape, name: str) -> RanksOutcome:
    """Have Ray Train place the workers, and run the supervisor on each."""
    scaling = ScalingConfig(
        num_workers=shape.workers,
        use_gpu="GPU" in shape.needs,
        resources_per_worker=dict(shape.needs),
        placement_strategy="STRICT_SPREAD" if shape.is_spread else "PACK",
    )
    # Each start is an attempt with a record of its own, so the driver does the retrying.
    once = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
    storage = os.path.join(order.submission, f"{order.index}.train")
    with closing(Exchange(shape.workers)) as exchange:
        trainer = _LeanTrainer(
            # A `train_loop_config` would be shown on the dashboard, secrets and all.
            lambda: supervise(asdict(order), exchange),
            backend_config=_SharedGpusConfig(),
            scaling_config=scaling,
            run_config=RunConfig(name=name, storage_path=storage, failure_config=once),
        )
        return RanksOutcome(**trainer.fit().return_value)


def _fit_when_possible(
    order: WorkOrder, shape: WorkerShape, name: str
) -> RanksOutcome | BaseException:
    """`_fit`, or its error. A job that is larger than the autoscaler allows today keeps asking."""
    while True:
        try:
            return _fit(order, shape, name)
        except BaseException as error:
            if "Insufficient cluster resources" not in str(error):
                return error
        time.sleep(RETRY_SECONDS)


def _root_cause(error: BaseException) -> str:
    """Ray's words on the worker that failed first."""
    failure = next(iter(getattr(error, "worker_failures", {}).values()), error)
    cause = getattr(failure, "health_check_failure", failure)
    return shorten(" ".join(without_colours(str(cause)).split()), 600)


def _lost_worker(
    error: BaseException, nodes_before: dict[str, dict[str, Any]], gives_up: Callable[[], bool]
) -> RanksOutcome:
    """The outcome of a run that Ray Train has failed, with the nodes that have died."""
    cause = _root_cause(error)
    # Ray may lose its connection to a worker well before it misses that one's node.
    deadline = time.monotonic() + (NODE_TIMEOUT_SECONDS if "unavailable" in cause else 0)
    while True:
        dead = nodes_before.keys() - _live_nodes().keys()
        if dead or time.monotonic() >= deadline or gives_up():
            hosts = sorted(nodes_before[node_id]["NodeManagerHostname"] for node_id in dead)
            return RanksOutcome(lost=cause, dead_nodes=hosts)
        time.sleep(1)


def run_ranks(
    order: WorkOrder, shape: WorkerShape, name: str, gives_up: Callable[[], bool]
) -> RanksOutcome | None:
    """Run one start to its end, and meanwhile note why it waits for workers.

    Returns:
        None as soon as `gives_up()` says so. The workers then end with this process.
    """
    results: list[RanksOutcome | BaseException] = []
    thread = threading.Thread(
        target=lambda: results.append(_fit_when_possible(order, shape, name)), daemon=True
    )
    thread.start()
    nodes = _live_nodes()
    last_reason, last_look = None, 0.0
    while thread.is_alive():
        if gives_up():
            return None
        if time.monotonic() - last_look > LOOK_SECONDS and not order.files.is_placed():
            nodes, last_look = _live_nodes(), time.monotonic()
            reason = _why_waiting(shape)
            if reason != last_reason:
                order.files.note_waiting(reason)
                last_reason = reason
        thread.join(0.25)
    [result] = results
    if isinstance(result, RanksOutcome):
        return result
    _free_places()
    return _lost_worker(result, nodes, gives_up)
