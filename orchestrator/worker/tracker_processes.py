"""Live syncing: for each tracker, a process beside rank 0 that follows the XP's folder.

Training never waits for one, and shares nothing with it but files. A line on its standard input
tells it to finish. It writes a line to its standard output only if something has gone wrong.
"""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ..config.trackers import require_trackers, wanted_trackers
from ..errors import OrchError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.config import Config
from ..experiment.xp import XP
from ..text import printable
from ..util import processes
from .masking import filtered
from .signals import STOP_SIGNALS, StopFlag, blocking

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 30.0
"""How long a job that has ended by itself waits for trackers, unless ORCH_SYNC_SECONDS is set."""
HURRIED_SECONDS = 5.0
"""The most that it waits when it is being requeued, cancelled or aborted."""
_SMALL_FOOTPRINT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def _flush_seconds() -> float:
    with suppress(KeyError, ValueError):
        seconds = float(os.environ["ORCH_SYNC_SECONDS"])
        if 0 <= seconds < math.inf:
            return seconds
    return FLUSH_SECONDS


class TrackerProcesses:
    """The processes that sync an attempt. As a context manager, it finishes them at the end."""

    def __init__(self, attempt: Attempt, stop: StopFlag) -> None:
        self._attempt = attempt
        self._stop = stop
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._warned: set[str] = set()
        self._pid = os.getpid()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        if os.getpid() == self._pid:  # The user's code may have forked.
            with suppress(KeyboardInterrupt):
                self.finish()

    def start(self, config: Config) -> None:
        """Start a process for each tracker. Linux ends them with the thread that calls this."""
        attempt = self._attempt
        if attempt.spec.task:
            return
        try:
            names, given_by = wanted_trackers(config)
            if names and attempt.spec.kind != TRAIN and XP(attempt.xp_folder).latest():
                return  # The tracker's run is that of the training.
        except Exception as error:  # The key may need a resolver that the project's code registers.
            self._warn("TRACKER", f"logging.trackers can't be read: {error}")
            return
        for name in names:
            try:
                require_trackers([name], given_by)
                self._children[name] = self._spawn(name)
            except (OrchError, OSError) as error:
                self._warn(name, str(error))

    def _log_of(self, name: str) -> Path:
        return self._attempt.folder / f"sync-{name}.log"

    def _spawn(self, name: str) -> "subprocess.Popen[bytes]":
        module = [sys.executable, "-P", "-m", "orchestrator.trackers.live"]
        environment = os.environ | _SMALL_FOOTPRINT
        environment.pop("WANDB_SERVICE", None)  # Or it would share a notebook's W&B process.
        with (
            blocking((*STOP_SIGNALS, signal.SIGUSR1)),  # Rank 0 tells it when to end.
            open(self._log_of(name), "ab") as file,
            filtered(file.fileno()) as log,
        ):
            child = subprocess.Popen(
                [*module, self._attempt.folder, name, str(self._pid)],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        assert child.stdout
        os.set_blocking(child.stdout.fileno(), False)
        return child

    def _warn(self, name: str, cause: str) -> None:
        if name in self._warned:
            return
        self._warned.add(name)
        message = (
            f"Live syncing to {name} failed, which doesn't affect training. "
            f"`orch sync {self._attempt.xp_folder.name} --to {name}` sends what is missing. "
            f"The cause: {cause}"
        )
        logger.warning("%s", printable(message))

    def report_failures(self) -> None:
        """Warn of each process's first failure. It never blocks."""
        for name, child in list(self._children.items()):
            status = child.poll()
            if child.stdout and (complaint := child.stdout.read(4096)):
                self._warn(name, complaint.decode(errors="replace").partition("\n")[0])
            elif status:
                how = f"exited with status {status}"
                if status < 0:
                    how = f"was killed by signal {-status}"
                self._warn(name, f"its process {how}. See {self._log_of(name)}")

    def _running(self) -> list[str]:
        return [name for name, child in self._children.items() if child.poll() is None]

    def finish(self, hurried: bool = False) -> None:
        """Give the processes a limited time to send the rest, and kill those that are left."""
        started, allowed = time.monotonic(), _flush_seconds()
        try:
            for child in self._children.values():
                if child.stdin and child.poll() is None:
                    with suppress(OSError):
                        child.stdin.write(b"\n")
            while late := self._running():
                if hurried or self._stop.requested:
                    allowed = min(allowed, HURRIED_SECONDS)
                if time.monotonic() - started >= allowed:
                    break
                time.sleep(0.02)
            self.report_failures()
            for name in late:
                self._warn(name, f"it hadn't finished {allowed:g} s after the attempt ended.")
        finally:
            children, self._children = self._children, {}
            for child in children.values():
                processes.kill_tree(child)
                for pipe in filter(None, (child.stdin, child.stdout)):
                    pipe.close()
