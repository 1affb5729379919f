"""The rank launcher: it starts a job's ranks on this machine, and tells which of them failed first.

`orch run -d`, jobs of the local queue, Ray's workers and `orch doctor --job` all start their ranks
with it. On Slurm, `srun` does that.
"""

import json
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..experiment.attempt import ExitRecord
from ..experiment.reasons import Reason
from ..experiment.state import State
from ..util import processes
from .log_causes import reason_for, signal_name
from .running import SUPERVISOR

KILL_WAIT_SECONDS = 30
"""How long the other ranks get to end once one has failed. It is Slurm's and torchrun's default."""


def is_free(port: int) -> bool:
    """Whether a server could listen on this port."""
    with suppress(OSError), socket.socket() as trial:
        trial.bind(("", port))
        return True
    return False


def free_port() -> int:
    """A port for rank 0 to listen on, below the range that outgoing connections draw from."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        if is_free(port):
            return port


def single_machine_environments(ranks: int, common: Mapping[str, str]) -> list[dict[str, str]]:
    """An environment for each rank of a job on this machine, with what torchrun would set.

    Libraries such as Lightning go by these variables to tell that they needn't start ranks.
    """
    job = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "TORCHELASTIC_RUN_ID": os.urandom(8).hex(),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
    }
    return [
        {**common, **job, **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))}
        for rank in range(ranks)
    ]


class RankProcesses:
    """A process for each of `environments`. Leaving the `with` block kills those that still run.

    Args:
        options: For `subprocess.Popen`.
    """

    def __init__(
        self, command: Sequence[str], environments: Iterable[Mapping[str, str]], **options: Any
    ) -> None:
        self._oom_kills = processes.oom_kills()
        self._children: list[subprocess.Popen[bytes]] = []
        self._is_terminated = False
        supervisor = {SUPERVISOR: json.dumps(processes.identify())}
        try:
            for environment in environments:
                variables = {**environment, **supervisor}
                child = subprocess.Popen(
                    command, env=variables, stdin=subprocess.DEVNULL, **options
                )
                self._children.append(child)
        except BaseException:
            self.kill()
            raise

    def __enter__(self) -> "RankProcesses":
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()

    @property
    def pids(self) -> list[int]:
        return [child.pid for child in self._children]

    def poll(self, seconds: float) -> list[int | None]:
        """Each rank's exit status, or None while it runs. Waits up to `seconds` for one to end."""
        running = [child for child in self._children if child.poll() is None]
        if running:
            with suppress(subprocess.TimeoutExpired):
                running[0].wait(seconds)
        return [child.poll() for child in self._children]

    def terminate(self) -> None:
        """Ask the ranks to save and stop. Only the first call sends a signal."""
        if not self._is_terminated:
            self._is_terminated = True
            for child in self._children:
                child.terminate()

    def kill(self) -> None:
        """End the ranks, and whatever they have started."""
        for child in self._children:
            processes.kill_tree(child)

    def ran_out_of_memory(self) -> bool:
        """Whether the kernel has killed a rank for lack of memory."""
        was_killed = any(child.returncode == -signal.SIGKILL for child in self._children)
        return was_killed and processes.oom_kills() > self._oom_kills

    def wait(self, should_stop: Callable[[], bool]) -> dict[int, int]:
        """Wait for the ranks to end. When one fails, the others are stopped.

        Args:
            should_stop: Asked several times a second. Ranks that are stopped this way get as long
                as they need to save.

        Returns:
            The exit status of each rank that failed by itself, in the order that they did.
        """
        failures: dict[int, int] = {}
        deadline = float("inf")
        while time.monotonic() < deadline:
            statuses = self.poll(0.1)
            failures |= {rank: status for rank, status in enumerate(statuses) if status}
            if None not in statuses:
                break
            if failures:
                deadline = min(deadline, time.monotonic() + KILL_WAIT_SECONDS)
            if failures or should_stop():
                self.terminate()
        return failures


def first_failure(
    failures: Mapping[int, int],
    was_oom_kill: bool,
    hosts: Sequence[str] = (),
    follower_signal: int = signal.SIGABRT,
) -> ExitRecord:
    """The exit record for ranks that left none. It names the rank whose death the others followed.

    A rank that has merely lost its peer may be noticed first. It exits with 1, is ended with
    SIGTERM, or is aborted by NCCL.

    Args:
        failures: Exit statuses by rank, earliest first. That of a signal is minus its number.
        hosts: Of each rank, if the job has several.
        follower_signal: The signal that is blamed only if no rank died of another.
    """

    def is_follower(rank: int) -> tuple[bool, bool]:
        return failures[rank] in (1, -signal.SIGTERM), failures[rank] == -follower_signal

    rank = min(failures, key=is_follower)
    status = failures[rank]
    who = f"Rank {rank} on {hosts[rank]}" if hosts else f"Rank {rank}"
    how = f"was killed by {signal_name(-status)}" if status < 0 else f"exited with status {status}"
    is_out_of_memory = was_oom_kill and status == -signal.SIGKILL
    reason = Reason.HOST_OUT_OF_MEMORY if is_out_of_memory else reason_for(status)
    return ExitRecord(State.FAILED, reason, f"{who} {how}.", rank=rank)
