"""This machine's GPUs and cores, found without torch."""

import functools
import os
import subprocess

from ..errors import UsageError
from ..util import processes


@functools.cache
def installed_gpus() -> dict[str, str]:
    """The UUID of each of the machine's GPUs, by its index."""
    query = ["nvidia-smi", "--query-gpu=index,uuid", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=True)
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = [line.replace(",", " ").split() for line in answer.stdout.splitlines()]
    return {row[0]: row[-1] for row in rows if row}


def gpu_id(name: str) -> str:
    """A GPU's UUID. CUDA_VISIBLE_DEVICES may call it by its index, or by the start of that."""
    installed = installed_gpus()
    if name.startswith("GPU-"):
        return next((uuid for uuid in installed.values() if uuid.startswith(name)), name)
    return installed.get(name, name)


def gpus() -> list[str]:
    """The GPUs that jobs may use, as CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return list(installed_gpus())
    names = [name.strip() for name in visible.split(",")]
    return [name for name in names if name not in ("", "-1", "NoDevFiles")]


def cores() -> list[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def pin(pid: int, allowed_cores: list[int]) -> None:
    """Keep a process to these cores, where the system can."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(pid, allowed_cores)


def cpus() -> int:
    """How many cores local jobs may use in all."""
    limit = os.environ.get("ORCH_LOCAL_CPUS")
    if not limit:
        return processes.cpu_count()
    if not (limit.isdecimal() and int(limit) > 0):
        raise UsageError(
            f"ORCH_LOCAL_CPUS is {limit!r}, but must be the number of cores "
            "that local jobs may use."
        )
    return int(limit)
