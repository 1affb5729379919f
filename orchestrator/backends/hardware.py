"""What this machine has, found without torch."""

import functools
import os
import subprocess

from ..errors import UsageError
from ..util import processes


@functools.cache
def installed_gpus() -> dict[str, str]:
    """The UUID of each of the machine's GPUs, by its index."""
    try:
        query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
        lines = subprocess.run(
            query, capture_output=True, text=True, timeout=60, check=True
        ).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = [line.replace(",", " ").split() for line in lines]
    return {row[0]: row[-1] for row in rows if row}


def gpu_id(name: str) -> str:
    """One name for a GPU that CUDA_VISIBLE_DEVICES may call by its index, its UUID or the start of that."""
    installed = installed_gpus()
    if name.startswith("GPU-"):
        return next((uuid for uuid in installed.values() if uuid.startswith(name)), name)
    return installed.get(name, name)


def gpus() -> list[str]:
    """The GPUs that jobs may use, as CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(installed_gpus())
    return [
        name.strip() for name in visible.split(",") if name.strip() not in ("", "-1", "NoDevFiles")
    ]


def cores() -> list[int]:
    """The cores that this process may run on."""
    return sorted(
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )


def pin(pid: int, allowed_cores: list[int]) -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(pid, allowed_cores)


def cpus() -> int:
    given = os.environ.get("ORCH_LOCAL_CPUS")
    if given and not (given.isdecimal() and int(given) > 0):
        raise UsageError(
            f"ORCH_LOCAL_CPUS is {given!r}, but must be the number of cores that local jobs may use."
        )
    return int(given) if given else processes.cpu_count()
