"""Submitting to Ray."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ...config.resources import Resources
from ...errors import BackendError, UsageError
from ...experiment.attempt import KILL_AFTER_SECONDS
from ...experiment.store import Store
from ...project.clusters import Profile
from ...text import count, printable
from ...util import records
from ...util.extras import require
from ..base import Backend, JobSource, MaybeSubmitted
from ..job_spec import JobSpec
from ..registry import register
from ..running import RunningJob
from . import script, variables
from .api import EXAMPLE, Cluster, NoAnswer, Refused, address_from_environment, dashboard_of
from .inside import RayJob
from .jobs import RayJobs, place_of
from .shape import GB, shape_of, shortfall
from .submission import PLAN, SCRIPT, Plan, environment_file, job_id_of

HEAD_BYTES_A_JOB = GB
MAX_JOBS = 1000
"""Ray counts a resource in ten-thousandths, and each driver takes a share of one."""

_HEAD = "node:__internal_head__"


@register
class RayBackend(RayJobs, Backend):
    def __init__(self, store: Store, profile: Profile | None = None) -> None:
        Backend.__init__(self, store, profile)

    @classmethod
    def at(cls, store: Store, place: str) -> JobSource:
        return RayJobs(place)

    @classmethod
    def running_job_class(cls) -> type[RunningJob]:
        return RayJob

    @classmethod
    def place_of_submission(cls, submission: Path) -> str | None:
        plan = records.read(submission / PLAN, Plan)
        return plan.place if plan else None

    @cached_property
    def _cluster(self) -> Cluster:
        if not (address := address_from_environment() or self.profile.ray_address):
            raise UsageError(
                f"No Ray cluster is named. Set RAY_ADDRESS, or the profile's ray_address, to {EXAMPLE}."
            )
        return Cluster(dashboard_of(address))

    def place(self) -> str:
        cluster = self._cluster
        try:
            return place_of(cluster)
        except Refused:
            raise
        except BackendError as error:
            raise BackendError(
                f"{error}\nCheck that the cluster is up, and that this is {EXAMPLE}."
            ) from None

    def _reach(self, is_own: bool) -> Cluster:
        return self._cluster

    def describe(self) -> str:
        self.place()
        totals = [node["resources_total"] for node in self._cluster.nodes()]
        cpus, gpus = (int(sum(node.get(name, 0) for node in totals)) for name in ("CPU", "GPU"))
        return (
            f"{self._cluster.url} answers, with {count(len(totals), 'node')}, {count(cpus, 'CPU')} and "
            f"{count(gpus, 'GPU')}; its head takes {count(self._slots, 'job')} at a time"
        )

    def ranks(self, resources: Resources) -> int:
        if not resources.python:
            require("ray", "ray", "The back end ray")
        ranks = shape_of(resources).ranks
        self.place()
        variables.readers(self.profile.ray_group)
        return ranks

    def render(self, spec: JobSpec) -> str:
        shape = shape_of(spec.resources)
        about = f"{count(spec.size, 'job')} for {self._cluster.url}, each of {count(shape.ranks, 'rank')} on {shape}."
        return script.render(spec, f"# {printable(about)}")

    @cached_property
    def _head(self) -> dict[str, float]:
        head = next(
            (node["resources_total"] for node in self._cluster.nodes() if node["is_head_node"]),
            None,
        )
        if head is None:
            raise BackendError(
                f"Ray at {self._cluster.url} lists no head node. Wait until the cluster is up."
            )
        return head

    @property
    def _slots(self) -> int:
        return min(
            MAX_JOBS,
            self.profile.ray_max_jobs
            or max(2, int(self._head.get("memory", 0) / HEAD_BYTES_A_JOB)),
        )

    def _share(self, resources: Resources) -> dict[str, float]:
        """What a job's driver reserves of the head, so that Ray queues those that the head has no memory for.

        It is a part of the resource that stands for the node, which no worker wants. With `memory` itself, the
        drivers on a cluster of one node could take all that their workers need. Jobs that the cluster can't meet may
        wait for ever, so they queue for another resource of the head, and leave some of that to the rest.
        """
        if shortfall(
            shape_of(resources), [node["resources_total"] for node in self._cluster.nodes()]
        ):
            return {_HEAD: 8000 // -(-self._slots // 2) / 10_000}
        own = next(name for name in self._head if name.startswith("node:") and name != _HEAD)
        return {own: round(1 / (self._slots + 0.5), 4), _HEAD: 0.0001}

    def submit(self, spec: JobSpec, request: str) -> list[str]:
        given = variables.launchers()
        arguments = spec.worker_command()[1:]
        plan = Plan(
            self.place(),
            spec.name,
            str(spec.project),
            arguments,
            vars(spec.resources),
            list(given),
        )
        records.write(spec.folder / PLAN, plan)
        records.write_text(spec.folder / SCRIPT, request)
        environment = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_JOB_STOP_WAIT_TIME_S": str(
                int(KILL_AFTER_SECONDS)
            ),  # Ray's 3 s are too few to save in.
        }
        common = {
            "runtime_env": {"env_vars": environment},
            "entrypoint_resources": self._share(spec.resources),
        }
        job_ids = [job_id_of(spec.token, index) for index in range(spec.size)]
        files = [environment_file(spec.folder, index) for index in range(spec.size)]
        readers = variables.readers(self.profile.ray_group)
        for file in files:  # All before the first job, so that a full disk leaves none submitted.
            variables.write(file, given, readers)
        for index, job_id in enumerate(job_ids):
            with suppress(OSError):
                os.utime(spec.folder)  # Shows other launchers that this one is alive.
            own = {"submission_id": job_id, "entrypoint": script.entrypoint(spec, index)}
            try:
                self._cluster.submit(common | own | {"metadata": {"job_name": spec.name}})
            except BackendError as error:
                for file in files[index + isinstance(error, NoAnswer) :]:
                    file.unlink(missing_ok=True)
                if index or isinstance(error, NoAnswer):
                    raise MaybeSubmitted(
                        f"{error} Run the command again: it adopts the jobs that Ray took."
                    ) from None
                raise
        return job_ids
