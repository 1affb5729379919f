"""Processes: naming one in a record, telling whether it lives, and ending it."""

import functools
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from signal import SIGKILL
from typing import TYPE_CHECKING, TypedDict

if TYPE_CHECKING:  # It is slow to import, and most commands that only read do without it.
    import psutil

_PR_SET_PDEATHSIG = 1


class Process(TypedDict):
    """Names a process. The start time keeps a reused pid from being taken for it."""

    host: str
    pid: int
    started: float


def _started(process: "psutil.Process") -> float:
    import psutil

    # On Linux the creation time moves when the clock is set; its distance from boot doesn't.
    return process.create_time() - (psutil.boot_time() if sys.platform == "linux" else 0)


@functools.cache
def _own_start(pid: int) -> float:
    """Return when this process started. It is cached by `pid`, which tells a fork apart."""
    import psutil

    return _started(psutil.Process(pid))


def identify(pid: int | None = None) -> Process:
    """Name a process of this host, by default the caller."""
    import psutil

    started = _started(psutil.Process(pid)) if pid else _own_start(os.getpid())
    return {"host": socket.gethostname(), "pid": pid or os.getpid(), "started": started}


def is_alive(process: Process) -> bool | None:
    """Whether the process still runs, or None if it is on another host."""
    if process["host"] != socket.gethostname():
        return None
    import psutil

    try:
        with_pid = psutil.Process(process["pid"])
        is_same = abs(_started(with_pid) - process["started"]) < 1.5
        return is_same and with_pid.status() != psutil.STATUS_ZOMBIE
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
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def oom_kills() -> int:
    """Return how many processes the kernel has killed for lack of memory, or 0 if not known."""
    with suppress(OSError), open("/proc/vmstat") as counters:
        return next((int(line.split()[1]) for line in counters if line.startswith("oom_kill ")), 0)
    return 0


def kill_group(leader: "subprocess.Popen[bytes]") -> None:
    """End a child that leads a session of its own, and all that it has started."""
    if leader.poll() is None:
        with suppress(ProcessLookupError):
            os.killpg(leader.pid, SIGKILL)
        leader.wait()


def has_children() -> bool:
    """Whether this process may have children. To list them takes a look at every process."""
    try:
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def kill_children(pid: int | None = None) -> None:
    """End what this process or another has started, such as a data loader's workers."""
    if pid is None and not has_children():
        return
    import psutil

    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def kill(process: Process) -> None:
    """End a process that runs on this host, and what it started."""
    import psutil

    if is_alive(process):
        with suppress(psutil.Error):
            kill_children(process["pid"])
        send(process, SIGKILL)


def kill_tree(child: "subprocess.Popen[bytes]") -> None:
    """End a child and its descendants, without waiting long for one stuck in the kernel."""
    import psutil

    if child.poll() is None:
        with suppress(psutil.Error):
            kill_children(child.pid)
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(1)


def be_killed_with_parent() -> None:
    """On Linux, have the kernel kill this process when its parent ends, even after an `exec`."""
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(SIGKILL))


def die_with(parent: int) -> None:
    """Have this process end when its parent does, whatever either is doing."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    be_killed_with_parent()  # The kernel can end it even while a library holds the GIL.
    threading.Thread(target=watch, name="orch-parent", daemon=True).start()
