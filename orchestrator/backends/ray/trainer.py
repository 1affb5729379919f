"""One start of a job's ranks, as a run of Ray Train's TorchTrainer."""

import os
import shlex
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict
from typing import Any

import ray
from ray.train import FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.placement_group import PlacementGroup

from ...text import shorten, without_colours
from .endings import Outcome
from .shape import STARTING, Shape, shortfall
from .submission import Start
from .supervisor import WorkOrder, supervise

LOOK_SECONDS = 2.0
VERDICT_SECONDS = 40
RETRY_SECONDS = 30

_SETTINGS = {
    "RAY_TRAIN_V2_ENABLED": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # After its default minute, Ray Train would give up its place in the queue and ask again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "31536000",
}


class _OffTheGpu(TorchConfig):
    """Ray Train would have each worker select its GPU, which takes memory there that the ranks need."""

    @property
    def train_func_context(self) -> Any:
        return nullcontext


class _Trainer(TorchTrainer):
    UNWANTED = ("DatasetsCallback", "PlacementGroupCleanerCallback")
    """Each keeps a process of 100 MB on the head. The ranks load their own data, and the driver frees their places."""

    def _create_default_callbacks(self) -> list[Any]:
        return [
            one
            for one in super()._create_default_callbacks()
            if type(one).__name__ not in self.UNWANTED
        ]


def connect(variables: dict[str, str]) -> None:
    """Ray's own processes for this job get the driver's Python, and what that needs to find its packages."""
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


def _alive() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def _placement_groups() -> dict[str, str]:
    """This job's, with their states. A group's id ends with that of its job."""
    job = ray.get_runtime_context().get_job_id()
    return {
        name: group["state"]
        for name, group in ray.util.placement_group_table().items()
        if name.endswith(job)
    }


def _free_places() -> None:
    """Ray does so when the job ends, and Ray Train unless its controller is killed."""
    for name, state in _placement_groups().items():
        if state != "REMOVED":
            ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(name)))


def _why_waiting(shape: Shape) -> str:
    if cause := shortfall(shape, [node["Resources"] for node in _alive().values()]):
        return cause
    return f"waiting for {shape}" if "PENDING" in _placement_groups().values() else STARTING


def _fit(order: WorkOrder, shape: Shape, name: str) -> Outcome:
    needs = dict(shape.needs)
    scaling = ScalingConfig(
        num_workers=shape.workers,
        use_gpu="GPU" in needs,
        resources_per_worker=needs,
        placement_strategy="STRICT_SPREAD" if shape.is_spread else "PACK",
    )
    # Each start is an attempt with a record of its own, so the driver does the retrying.
    once = FailureConfig(max_failures=0, controller_failure_limit=0, max_preemption_failures=0)
    storage = os.path.join(order.submission, f"{order.index}.train")
    trainer = _Trainer(
        lambda: supervise(
            asdict(order)
        ),  # A `train_loop_config` would be shown on the dashboard, secrets and all.
        torch_config=_OffTheGpu(backend="gloo"),
        scaling_config=scaling,
        run_config=RunConfig(name=name, storage_path=storage, failure_config=once),
    )
    return Outcome(**trainer.fit().return_value)


def _cause(error: BaseException) -> str:
    failures = list(getattr(error, "worker_failures", {}).values()) or [error]
    texts = [
        " ".join(without_colours(str(getattr(one, "health_check_failure", one))).split())
        for one in failures
    ]
    return shorten(
        min(texts, key=lambda text: "gloo" in text), 600
    )  # Those only follow from the death of another.


def run_ranks(
    order: WorkOrder, start: Start, shape: Shape, name: str, gives_up: Callable[[], bool]
) -> Outcome | None:
    """None if it was given up. The workers then end with this process."""
    results: list[Outcome | BaseException] = []

    def fit() -> None:
        while not results:
            try:
                results.append(_fit(order, shape, name))
            except BaseException as error:
                if "Insufficient cluster resources" not in str(
                    error
                ):  # Beyond what the autoscaler may add today.
                    results.append(error)
                else:
                    time.sleep(RETRY_SECONDS)

    (thread := threading.Thread(target=fit, daemon=True)).start()
    nodes, noted, looked = _alive(), None, 0.0
    while thread.is_alive():
        if gives_up():
            return None
        if time.monotonic() - looked > LOOK_SECONDS and not start.is_placed():
            nodes, looked = _alive(), time.monotonic()
            if (reason := _why_waiting(shape)) != noted:
                start.note_waiting(noted := reason)
        thread.join(0.25)
    if isinstance(result := results[0], Outcome):
        return result
    _free_places()
    # A worker may miss its peer well before Ray misses that one's node.
    cause = _cause(result)
    deadline = time.monotonic() + VERDICT_SECONDS * ("gloo" in cause)
    while (
        not (dead := nodes.keys() - _alive().keys())
        and time.monotonic() < deadline
        and not gives_up()
    ):
        time.sleep(1)
    return Outcome(lost=cause, dead_nodes=sorted(nodes[key]["NodeManagerHostname"] for key in dead))
