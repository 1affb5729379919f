"""Where attempts run."""

import os

from ..errors import UsageError, did_you_mean
from ..experiment.attempt import Request
from ..experiment.clusters import has_slurm
from ..experiment.from_dora.records import DORA
from ..experiment.project import Project
from ..experiment.resources import Resources
from ..experiment.store import Store
from .base import Backend, JobSource, RunningJob

NAMES = ("local", "slurm")


def default_backend(project: Project) -> str:
    return os.environ.get("ORCH_BACKEND") or project.profile.backend or ("slurm" if has_slurm() else "local")


def get_backend(name: str, store: Store) -> Backend:
    if name == "local":
        from .local.backend import LocalBackend

        return LocalBackend(store)
    if name == "slurm":
        from .slurm.backend import SlurmBackend

        return SlurmBackend()
    raise UsageError(f"There is no back end {name!r}.{did_you_mean(name, NAMES)} Choose from: {', '.join(NAMES)}.")


def get_source(name: str, store: Store) -> JobSource:
    """What to ask about an attempt that names this back end."""
    from .foreground import Foreground

    if name == DORA:
        from .slurm.dora_jobs import DoraJobs

        return DoraJobs()
    return Foreground() if name == Foreground.name else get_backend(name, store)


def get_running_job(request: Request) -> RunningJob:
    """The job that this process is a worker of."""
    if request.backend == "slurm":
        from .slurm.inside import SlurmJob

        return SlurmJob(Resources(**request.resources))
    from .local.inside import LocalJob

    return LocalJob()
