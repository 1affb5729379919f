"""Where attempts run."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.resources import Resources
from ..errors import UsageError, did_you_mean
from ..experiment.attempt import Attempt, AttemptSpec
from ..experiment.dora_format import DORA
from ..experiment.store import Store
from ..project.clusters import Profile, has_slurm
from ..project.project import Project
from ..util import records
from .base import Backend, JobSource, RunningJob
from .slurm import relay

NAMES = ("local", "slurm", "ray")


def is_cluster(name: str) -> bool:
    """Whether its jobs run on other machines, with the resources that they ask for."""
    return name in ("slurm", "ray")


def default_backend(project: Project) -> str:
    chosen = os.environ.get("ORCH_BACKEND") or project.profile.backend
    return chosen or ("slurm" if has_slurm() or relay.VARIABLE in os.environ else "local")


def get_backend(name: str, store: Store, project: Project | None = None) -> Backend:
    if name == "local":
        from .local.backend import LocalBackend

        return LocalBackend(store)
    if name == "slurm":
        from .slurm.backend import SlurmBackend

        return SlurmBackend()
    if name == "ray":
        from .ray.backend import RayBackend

        return RayBackend(project.profile if project else Profile())
    raise UsageError(
        f"There is no back end {name!r}.{did_you_mean(name, NAMES)} Choose from: {', '.join(NAMES)}."
    )


def get_source(name: str, store: Store, place: str = "") -> JobSource:
    """What to ask about an attempt that names this back end and place."""
    from .foreground import Foreground

    if name == DORA:
        from ..dora.jobs import DoraJobs

        return DoraJobs()
    if name == "ray":
        from .ray.jobs import RayJobs

        return RayJobs(place)
    return Foreground() if name == Foreground.name else get_backend(name, store)


def stranded_attempts(store: Store, attempts: Sequence[Attempt]) -> list[Attempt]:
    """Those of this user's attempts whose jobs wait in this machine's queue, and can no longer start as submitted."""
    local = [attempt for attempt in attempts if attempt.spec.backend == "local"]
    if not local:
        return []
    from .local.backend import LocalBackend

    return LocalBackend(store).stranded(local)


def sent_to(submission: Path) -> tuple[str, str]:
    """The back end of a submission, by the files in its folder, and the place if they tell that too."""
    from .ray.submission import PLAN, Plan

    if plan := records.read(submission / PLAN, Plan):
        return "ray", plan.place
    return "slurm" if (submission / "job.sbatch").exists() else "local", ""


def job_on(name: str, resources: Mapping[str, Any]) -> RunningJob:
    """The job that this process is a worker of."""
    if name == "slurm":
        from .slurm.inside import SlurmJob

        return SlurmJob(Resources(**resources))
    if name == "ray":
        from .ray.inside import RayJob

        return RayJob(Resources(**resources))
    from .local.inside import LocalJob

    return LocalJob(Resources(**resources), is_queued=name == "local")


def get_running_job(spec: AttemptSpec) -> RunningJob:
    return job_on(spec.backend, spec.resources)
