"""Submitting to the local queue, and reading states from it."""

import os
import shlex
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ... import processes, records
from ...errors import BackendError
from ...experiment.attempt import Attempt
from ...experiment.resources import Resources
from ...experiment.store import Store
from ...text import count
from ..base import Batch, Job, State, job_log
from . import hardware
from .queue import Entry, Queue


@dataclass
class Share:
    ranks: int
    gpus: int
    cpus: int


def share_for(resources: Resources) -> Share:
    """A request for a cluster is scaled down to this machine; without GPUs, each one asked for is a CPU rank."""
    all_gpus, all_cpus = len(hardware.gpus()), hardware.cpus()
    gpus = min(resources.gpus, all_gpus)
    ranks = 1 if resources.one_task_per_node else gpus or resources.gpus or resources.cpu_ranks
    if gpus:
        return Share(ranks, gpus, max(1, all_cpus * gpus // all_gpus))
    return Share(ranks, 0, min(all_cpus, ranks * (resources.cpus_per_task or resources.cpus_per_gpu or 1)))


def _job_id(token: str, index: int) -> str:
    return f"{token[:6]}_{index}"


def _release(runner: "subprocess.Popen[bytes]") -> None:
    """Let the runner exit once it is idle, and collect it then if this process is still around."""
    assert runner.stdin
    runner.stdin.close()
    threading.Thread(target=runner.wait, daemon=True).start()


class LocalBackend:
    name = "local"

    def __init__(self, store: Store) -> None:
        self.queue = Queue(store.folder / "queue" / self.place())

    def place(self) -> str:
        return socket.gethostname()

    def describe(self) -> str:
        return f"{count(hardware.cpus(), 'core')} and {count(len(hardware.gpus()), 'GPU')} for jobs"

    def ranks(self, resources: Resources) -> int:
        return share_for(resources).ranks

    def max_batch_size(self) -> int:
        return 1_000_000

    def room(self, batch: Batch) -> int:
        return batch.size

    def avoiding(self, resources: Resources, earlier: Sequence[str], suspects: Sequence[str]) -> list[str]:
        return []

    def render(self, batch: Batch) -> str:
        share = share_for(batch.resources)
        return (
            f"# {count(batch.size, 'job')} in the local queue, each with {count(share.ranks, 'rank')} on "
            f"{count(share.gpus, 'GPU')} and {count(share.cpus, 'core')}. Set-up lines and time limits don't apply.\n"
            f"cd {shlex.quote(str(batch.project))}\n{shlex.join(batch.worker_command())} INDEX\n"
        )

    def submit(self, batch: Batch) -> list[str]:
        share = share_for(batch.resources)
        try:
            runner, process = self.queue.start_runner()
        except OSError as error:
            raise BackendError(f"The local queue in {self.queue.folder} can't be started: {error}") from None
        try:
            for index in range(batch.size):
                entry = Entry(
                    token=batch.token,
                    index=index,
                    command=[*batch.worker_command(), str(index)],
                    cwd=str(batch.project),
                    log=os.fspath(job_log(batch.folder, index)),
                    ranks=share.ranks,
                    gpus=share.gpus,
                    cpus=share.cpus,
                    all_gpus=hardware.gpus(),
                    all_cpus=hardware.cpus(),
                    process=process,
                )
                records.write(Path(self.queue.folder, "waiting", f"{time.time_ns()}-{batch.token}_{index}"), entry)
        finally:
            _release(runner)
        return [_job_id(batch.token, index) for index in range(batch.size)]

    def _waiting(self) -> dict[str, str]:
        return {name.partition("-")[2]: name for name in self.queue.names("waiting")}

    def _started(self) -> dict[str, Entry]:
        return {f"{entry.token}_{entry.index}": entry for entry in self.queue.started().values()}

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        # In this order: a job enters `started` before it leaves `waiting`.
        waiting, started = self._waiting(), self._started()
        if waiting and not self.queue.has_runner():
            _release(self.queue.start_runner()[0])
        jobs: list[Job | None] = []
        for request in (attempt.request for attempt in attempts):
            key, job_id = f"{request.token}_{request.index}", _job_id(request.token, request.index)
            if key in started:
                jobs.append(Job(State.RUNNING, None, job_id))
            else:
                jobs.append(Job(State.PENDING, "waiting for room", job_id) if key in waiting else None)
        return jobs

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        keys = {f"{attempt.request.token}_{attempt.request.index}": attempt for attempt in attempts}
        waiting = self._waiting()
        for key in keys:
            if key in waiting:
                self.queue.remove("waiting", waiting[key])
        for name, entry in self.queue.started().items():
            # A job that is only reserved still has its runner's process. It will see the request as it starts.
            if (attempt := keys.get(f"{entry.token}_{entry.index}")) and not name.endswith(f"@{entry.process['pid']}"):
                if attempt.is_overdue():
                    processes.kill(entry.process)
                else:
                    processes.send(entry.process, signal.SIGTERM)
