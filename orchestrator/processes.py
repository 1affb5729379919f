"""Naming a process in a record, so that a reused pid is never taken for it."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from signal import SIGKILL
from typing import TypedDict

import psutil


class Process(TypedDict):
    host: str
    pid: int
    started: float


def _started(process: psutil.Process) -> float:
    # On Linux the creation time moves when the clock is set; its distance from boot doesn't.
    return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)


def identify(pid: int | None = None) -> Process:
    process = psutil.Process(pid or os.getpid())
    return {"host": socket.gethostname(), "pid": process.pid, "started": _started(process)}


def is_alive(process: Process) -> bool | None:
    """Whether the process still runs, or None if it is on another host."""
    if process["host"] != socket.gethostname():
        return None
    try:
        found = psutil.Process(process["pid"])
        return abs(_started(found) - process["started"]) < 1.5 and found.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return None


def send(process: Process, signal: int) -> None:
    """Signal the process if it runs on this host."""
    if is_alive(process):
        with suppress(ProcessLookupError):
            os.kill(process["pid"], signal)


def cpu_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def oom_kills() -> int:
    """How many processes the kernel has killed for lack of memory since it booted. 0 where it doesn't say."""
    with suppress(OSError), open("/proc/vmstat") as counters:
        return next((int(line.split()[1]) for line in counters if line.startswith("oom_kill ")), 0)
    return 0


def kill_group(leader: "subprocess.Popen[bytes]") -> None:
    """End a child that leads a session of its own, with whatever it has started, unless it has ended."""
    if leader.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, SIGKILL)
        leader.wait()


def kill_children() -> None:
    """End what this process started. A loader's workers could otherwise keep a finished job alive."""
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
