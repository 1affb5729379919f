"""Live syncing: for each tracker, a process beside rank 0 that follows the XP's folder.

Training never waits for one, and shares nothing with it but files. A line on its standard input tells it to finish. It
answers on its standard output, with a line, only if something has gone wrong.
"""

import logging
import math
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

from ..config.trackers import require_trackers, wanted_trackers
from ..errors import OrchError
from ..experiment.attempt import TRAIN, Attempt
from ..experiment.config import Config
from ..experiment.xp import XP
from ..text import printable
from ..util import processes
from .masking import sieved
from .signals import STOP_SIGNALS, StopFlag

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 30.0
"""How long a job that has ended by itself waits for its trackers, unless ORCH_SYNC_SECONDS is set."""
HURRIED_SECONDS = 5.0
"""The most that it waits when it is being requeued, cancelled or aborted."""


def _flush_seconds() -> float:
    with suppress(KeyError, ValueError):
        if 0 <= (seconds := float(os.environ["ORCH_SYNC_SECONDS"])) < math.inf:
            return seconds
    return FLUSH_SECONDS


class Followers:
    def __init__(self, attempt: Attempt, stop: StopFlag) -> None:
        self._attempt, self._stop = attempt, stop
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
        """Call it from a thread that lasts as long as the attempt: Linux ends the followers with that thread."""
        attempt = self._attempt
        if attempt.spec.task:
            return
        try:
            names, given_by = wanted_trackers(config)
            if names and attempt.spec.kind != TRAIN and XP(attempt.xp_folder).latest():
                return  # The tracker's run is that of the training.
        except (
            Exception
        ) as error:  # The key may need a resolver that only the project's code registers.
            return self._warn("TRACKER", f"logging.trackers can't be read: {error}")
        for name in names:
            try:
                require_trackers([name], given_by)
                self._children[name] = self._spawn(name)
            except (OrchError, OSError) as error:
                self._warn(name, str(error))

    def _spawn(self, name: str) -> "subprocess.Popen[bytes]":
        folder = self._attempt.folder
        environment = os.environ | {
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
        }
        environment.pop(
            "WANDB_SERVICE", None
        )  # It would share the W&B process of a notebook that called `run`.
        # Slurm signals every process of a job. A follower inherits this mask, and leaves it to rank 0 when it ends.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, signal.SIGUSR1))
        try:
            with open(folder / f"sync-{name}.log", "ab") as file, sieved(file.fileno()) as log:
                child = subprocess.Popen(
                    [
                        sys.executable,
                        "-P",
                        "-m",
                        "orchestrator.trackers.live",
                        folder,
                        name,
                        str(self._pid),
                    ],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    env=environment,
                    start_new_session=True,
                )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert child.stdout
        os.set_blocking(child.stdout.fileno(), False)
        return child

    def _warn(self, name: str, cause: str) -> None:
        if name not in self._warned:
            self._warned.add(name)
            command = f"orch sync {self._attempt.xp_folder.name} --to {name}"
            text = f"Live syncing to {name} failed, which doesn't affect training. `{command}` sends what is missing."
            logger.warning("%s", printable(f"{text} The cause: {cause}"))

    def look(self) -> None:
        """Warn of each follower's first failure. It never blocks."""
        for name, child in list(self._children.items()):
            status = child.poll()
            if child.stdout and (said := child.stdout.read(4096)):
                self._warn(name, said.decode(errors="replace").partition("\n")[0])
            elif status:
                how = (
                    f"was killed by signal {-status}"
                    if status < 0
                    else f"exited with status {status}"
                )
                self._warn(
                    name, f"its process {how}. See {self._attempt.folder / f'sync-{name}.log'}"
                )

    def finish(self, hurried: bool = False) -> None:
        """Give the followers a bounded time to send the rest and the ending, then kill those that are left."""
        started, allowed = time.monotonic(), _flush_seconds()
        try:
            for child in self._children.values():
                if child.stdin and child.poll() is None:
                    with suppress(OSError):
                        child.stdin.write(b"\n")
            while late := [name for name, child in self._children.items() if child.poll() is None]:
                if hurried or self._stop.requested:
                    allowed = min(allowed, HURRIED_SECONDS)
                if time.monotonic() - started >= allowed:
                    break
                time.sleep(0.02)
            self.look()
            for name in late:
                self._warn(name, f"it hadn't finished {allowed:g} s after the attempt ended.")
        finally:
            children, self._children = self._children, {}
            for child in children.values():
                processes.kill_tree(child)
                for pipe in filter(None, (child.stdin, child.stdout)):
                    pipe.close()
