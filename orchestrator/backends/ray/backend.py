"""Submitting to Ray."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from ...config.resources import Resources
from ...errors import BackendError, UsageError
from ...experiment.attempt import KILL_AFTER_SECONDS, Attempt
from ...experiment.store import Store
from ...text import count, printable
from ...util import records
from ...util.extras import require
from ..base import Backend, Job, JobSource, MaybeSubmitted, NoAnswer
from ..job_spec import JobSpec
from ..registry import register
from ..running import RunningJob
from . import script, variables
from .api import EXAMPLE, RayCluster, Unauthorized, address_from_environment, dashboard_of
from .inside import RayJob
from .jobs import RayJobs
from .shape import GB, shape_of, shortfall
from .submission import PLAN, SCRIPT, RayPlan, environment_file, job_id_of

HEAD_BYTES_PER_JOB = GB
MAX_JOBS = 1000
"""Ray counts a resource in ten-thousandths, and each driver takes a share of one."""

_HEAD = "node:__internal_head__"


@register
class RayBackend(Backend):
    """The Ray cluster that RAY_ADDRESS or the cluster profile names."""

    name = RayJobs.name
    capabilities = RayJobs.capabilities

    @classmethod
    def at(cls, store: Store, place: str) -> JobSource:
        return RayJobs(place)

    @classmethod
    def running_job_class(cls) -> type[RunningJob]:
        return RayJob

    @classmethod
    def place_of_submission(cls, submission: Path) -> str | None:
        plan = records.read(submission / PLAN, RayPlan)
        return plan.place if plan else None

    @cached_property
    def _cluster(self) -> RayCluster:
        address = address_from_environment() or self.profile.ray_address
        if not address:
            raise UsageError(
                "No Ray cluster is named. "
                f"Set RAY_ADDRESS, or the profile's ray_address, to {EXAMPLE}."
            )
        return RayCluster(dashboard_of(address))

    def place(self) -> str:
        cluster = self._cluster
        try:
            return f"{cluster.url} {cluster.session}"
        except Unauthorized:
            raise
        except BackendError as error:
            raise BackendError(
                f"{error}\nCheck that the cluster is up, and that this is {EXAMPLE}."
            ) from None

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        return RayJobs(self.place(), self._cluster).states(attempts)

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        RayJobs(self.place(), self._cluster).cancel(attempts)

    def why_jobs_cannot_submit(self, resources: Sequence[Resources]) -> str | None:
        return "Ray runs jobs as another user (ray_group)" if self.profile.ray_group else None

    def locating_variables(self) -> dict[str, str]:
        return {"RAY_API_SERVER_ADDRESS": self._cluster.url}

    def describe(self) -> str:
        self.place()
        nodes = self._cluster.node_resources()
        cpus = int(sum(node.get("CPU", 0) for node in nodes))
        gpus = int(sum(node.get("GPU", 0) for node in nodes))
        return (
            f"{self._cluster.url} answers, with {count(len(nodes), 'node')}, {count(cpus, 'CPU')} "
            f"and {count(gpus, 'GPU')}; its head takes {count(self._slots, 'job')} at a time"
        )

    def ranks(self, resources: Resources) -> int:
        if not resources.python:
            require("ray", "ray", "The back end ray")
        ranks = shape_of(resources).ranks
        # What else would refuse the job does so here, before anything is claimed.
        self.place()
        variables.readers(self.profile.ray_group)
        return ranks

    def render(self, spec: JobSpec) -> str:
        shape = shape_of(spec.resources)
        summary = (
            f"{count(spec.size, 'job')} for {self._cluster.url}, "
            f"each of {count(shape.ranks, 'rank')} on {shape}."
        )
        return script.render(spec, f"# {printable(summary)}")

    def submit(self, spec: JobSpec, request: str) -> list[str]:
        common = self._common_fields(spec)
        files = self._write_submission(spec, request)
        job_ids = [job_id_of(spec.token, index) for index in range(spec.size)]
        for index, job_id in enumerate(job_ids):
            with suppress(OSError):
                os.utime(spec.folder)  # Shows other launchers that this one is alive.
            fields = {"submission_id": job_id, "entrypoint": script.entrypoint(spec, index)}
            try:
                self._cluster.submit(common | fields)
            except BackendError as error:
                maybe_submitted = index + 1 if isinstance(error, NoAnswer) else index
                for file in files[maybe_submitted:]:
                    file.unlink(missing_ok=True)
                if not maybe_submitted:
                    raise
                raise MaybeSubmitted(
                    f"{error} Run the command again: it adopts the jobs that Ray took."
                ) from None
        return job_ids

    def _write_submission(self, spec: JobSpec, request: str) -> list[Path]:
        """Write all that the jobs read, so that a full disk leaves none submitted.

        Returns:
            The file of each job's environment.
        """
        environment = variables.of_launcher()
        plan = RayPlan(
            place=self.place(),
            name=spec.name,
            project=str(spec.project),
            arguments=spec.worker_command()[1:],
            resources=vars(spec.resources),
            variables=list(environment),
        )
        records.write(spec.folder / PLAN, plan)
        records.write_text(spec.folder / SCRIPT, request)
        readers = variables.readers(self.profile.ray_group)
        files = [environment_file(spec.folder, index) for index in range(spec.size)]
        for file in files:
            variables.write(file, environment, readers)
        return files

    def _common_fields(self, spec: JobSpec) -> dict[str, Any]:
        """What the Jobs API is told about every job of a submission."""
        environment = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_JOB_STOP_WAIT_TIME_S": str(int(KILL_AFTER_SECONDS)),  # Ray's 3 s allow no save.
        }
        return {
            "runtime_env": {"env_vars": environment},
            "entrypoint_resources": self._share_of_head(spec.resources),
            "metadata": {"job_name": spec.name},
        }

    @cached_property
    def _head(self) -> dict[str, float]:
        """The resources of the head node."""
        for node in self._cluster.nodes():
            if node["is_head_node"]:
                return node["resources_total"]
        raise BackendError(
            f"Ray at {self._cluster.url} lists no head node. Wait until the cluster is up."
        )

    @property
    def _slots(self) -> int:
        """How many drivers the head runs at a time."""
        slots = self.profile.ray_max_jobs
        if not slots:
            slots = max(2, int(self._head.get("memory", 0) / HEAD_BYTES_PER_JOB))
        return min(MAX_JOBS, slots)

    def _share_of_head(self, resources: Resources) -> dict[str, float]:
        """What a job's driver reserves, so that Ray queues those that the head has no memory for.

        It is a part of the resource that stands for the node, which no worker wants. With `memory`
        itself, the drivers on a cluster of one node could take all that their workers need.
        """
        if shortfall(shape_of(resources), self._cluster.node_resources()):
            # It may wait for ever. Such jobs get half as many slots, from 80% of another resource.
            ten_thousandths = 8000 // math.ceil(self._slots / 2)
            return {_HEAD: ten_thousandths / 10_000}
        node = next(name for name in self._head if name.startswith("node:") and name != _HEAD)
        return {node: round(1 / (self._slots + 0.5), 4), _HEAD: 0.0001}
