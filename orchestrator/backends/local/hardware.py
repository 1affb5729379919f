"""What this machine has, found without torch."""

import functools
import os
import subprocess

from ... import processes
from ...errors import UsageError


@functools.cache
def _installed_gpus() -> list[str]:
    try:
        query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, timeout=60, check=True).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def gpus() -> list[str]:
    """The GPUs that jobs may use, as CUDA_VISIBLE_DEVICES names them."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return _installed_gpus()
    return [name.strip() for name in visible.split(",") if name.strip() not in ("", "-1", "NoDevFiles")]


def cpus() -> int:
    given = os.environ.get("ORCH_LOCAL_CPUS")
    if given and not (given.isdecimal() and int(given) > 0):
        raise UsageError(f"ORCH_LOCAL_CPUS is {given!r}, but must be the number of cores that local jobs may use.")
    return int(given) if given else processes.cpu_count()
