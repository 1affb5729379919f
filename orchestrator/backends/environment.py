"""The environment variables that a new job inherits from the command that submits it."""

import os

from ..secrets import envfile

_RANK_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
)
_SLURM_CLIENT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


def _describes_own_job(name: str) -> bool:
    """Whether a variable is about the job or rank that this process is part of."""
    if name.startswith(("SLURM_", "SLURMD_", "SRUN_")):
        return "SLURM_JOB_ID" in os.environ and name not in _SLURM_CLIENT_VARIABLES
    return name.startswith(("SUBMITIT_", "TORCHELASTIC_", "ORCH_JOB_")) or name in _RANK_VARIABLES


def job_environment() -> dict[str, str]:
    """This process's environment, less what it has from a job or rank of its own."""
    inherited = envfile.environment()
    environment = {name: inherited[name] for name in inherited if not _describes_own_job(name)}
    # Otherwise each rank and each attempt would iterate over a set in its own order.
    environment.setdefault("PYTHONHASHSEED", "0")
    if environment.get("GLOO_SOCKET_IFNAME") == os.environ.get("ORCH_JOB_INTERFACE"):
        environment.pop("GLOO_SOCKET_IFNAME", None)
    if environment.get("TMPDIR") == os.environ.get("ORCH_JOB_SCRATCH"):
        environment.pop("TMPDIR", None)
    return environment
