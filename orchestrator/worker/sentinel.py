"""A small process that ends a rank which hangs while it holds the GIL, and so stops the monitor.

faulthandler's own timer needs no GIL either, but goes by the clock, and would run out while a job
is suspended. This process counts the seconds in which it runs, and tells the rank of the others.
It is run as a file, with nothing but the standard library.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any, TextIO

BEAT_SECONDS = 0.5
DUMP = getattr(signal, "SIGRTMAX", signal.SIGVTALRM)
"""The signal on which the rank prints its stacks. Training code has no use for it."""


class Sentinel:
    """The rank's handle on its sentinel process. A hung rank's stacks go to `stacks`."""

    def __init__(self, stacks: TextIO) -> None:
        faulthandler.register(DUMP, stacks)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
        process: Any = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        os.set_blocking(process.stdout.fileno(), False)
        self._process = process

    def new_pauses(self) -> float:
        """For how many seconds the rank was suspended since this was last asked."""
        return sum(map(float, (self._process.stdout.read() or b"").split()))

    def allow(self, seconds: float) -> None:
        """Have the rank ended unless this is called again within so many seconds."""
        with suppress(OSError):
            self._process.stdin.write(f"{seconds}\n".encode())

    def close(self) -> None:
        self._process.kill()
        with self._process:  # It closes the pipes and waits.
            faulthandler.unregister(DUMP)


def _is_stopped(pid: int) -> bool:
    """Whether a process is stopped, as by Ctrl-Z or a debugger, which leave this one running."""
    with suppress(OSError), open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] in "Tt"
    return False


def _kill(rank_pid: int) -> None:
    os.kill(rank_pid, DUMP)
    with suppress(OSError):
        os.write(2, b"error: This rank hangs and holds the GIL, so it is killed. See stacks.txt.\n")
    time.sleep(1)
    os.kill(rank_pid, signal.SIGKILL)


def _watch(rank_pid: int) -> None:
    """Count down the seconds that standard input allows, and write pauses to standard output."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.set_blocking(1, False)  # A rank that is stopped for long reads nothing.
    seconds_left = float("inf")
    last_beat = time.monotonic()
    while os.getppid() == rank_pid:
        has_news = select.select([0], [], [], BEAT_SECONDS)[0]
        elapsed = time.monotonic() - last_beat
        last_beat += elapsed
        if elapsed > 4 * BEAT_SECONDS or _is_stopped(rank_pid):
            with suppress(OSError):
                os.write(1, f"{elapsed:.1f}\n".encode())
        else:
            seconds_left -= elapsed
        if has_news:
            allowances = os.read(0, 4096).split()
            if not allowances:
                return
            seconds_left = float(allowances[-1])
        if seconds_left <= 0:
            _kill(rank_pid)
            return


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
