"""Starts the queue's jobs as room frees up, and exits when it has none left.

Each command that submits has a runner of its own, so that jobs get the environment they were submitted from. A
runner also starts the jobs of runners that died.
"""

import dataclasses
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from ... import processes, records
from ..last_words import LOCAL_OUT_OF_MEMORY
from .queue import Entry, Queue

POLL_SECONDS = 0.1


def _room_for(entry: Entry, others: list[Entry]) -> list[str] | None:
    """The GPUs to give the job, or None if it must wait."""
    busy = {gpu for other in others for gpu in other.given_gpus}
    free = [gpu for gpu in entry.all_gpus if gpu not in busy]
    if entry.gpus:
        return free[: entry.gpus] if len(free) >= entry.gpus else None
    return [] if sum(other.cpus for other in others) + entry.cpus <= entry.all_cpus else None


class Runner:
    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.me = processes.identify()
        self.children: dict[str, subprocess.Popen[bytes]] = {}
        self.owners: dict[str, int] = {}
        """The waiting jobs in order, each with its runner's process id."""
        self.oom_kills: dict[str, int] = {}
        """The kernel's count when each child started."""

    def run(self) -> None:
        submitting = True
        while True:
            is_next = self.children or next(iter(self.owners.values()), self.me["pid"]) == self.me["pid"]
            pause = (POLL_SECONDS if is_next else 5 * POLL_SECONDS) + len(self.owners) / 10_000
            # The end of input is seen first, so that a job written just before it is not missed.
            if select.select([sys.stdin] if submitting else [], [], [], pause)[0]:
                submitting = False
            self._reap()
            while self._start_next():
                pass
            if not (submitting or self.children or self._has_waiting_jobs()):
                break
        self.queue.remove("runners", str(os.getpid()))

    def _is_mine(self, entry: Entry | None) -> bool:
        return entry is not None and (entry.process["pid"] == self.me["pid"] or not processes.is_alive(entry.process))

    def _has_waiting_jobs(self) -> bool:
        """A dead runner's jobs further back are left to whoever owns the head of the queue, who outlasts this one."""
        if not self.owners:
            return False
        return self.me["pid"] in self.owners.values() or self._is_mine(
            self.queue.read("waiting", next(iter(self.owners)))
        )

    def _look_at_queue(self) -> None:
        """Each entry is read once, since there can be thousands, and dozens of runners that look."""
        known, self.owners = self.owners, {}
        for name in self.queue.names("waiting"):
            if pid := known.get(name) or ((entry := self.queue.read("waiting", name)) and entry.process["pid"]):
                self.owners[name] = pid

    def _reap(self) -> None:
        for name, child in list(self.children.items()):
            if child.poll() is None:
                continue
            del self.children[name]
            was_an_oom_kill = self.oom_kills.pop(name) < processes.oom_kills()
            if child.returncode == -signal.SIGKILL and was_an_oom_kill and (entry := self.queue.read("started", name)):
                with suppress(OSError), open(entry.log, "a") as log:
                    print(LOCAL_OUT_OF_MEMORY, file=log)
            self.queue.remove("started", name)

    def _start_next(self) -> bool:
        self._look_at_queue()
        waiting = list(self.owners)
        entry = self.queue.read("waiting", waiting[0]) if waiting else None
        if entry is None or not self._is_mine(entry):
            return False
        name, running = waiting[0], self.queue.started()
        gpus = _room_for(entry, list(running.values()))
        if gpus is None:
            return False
        entry = dataclasses.replace(entry, process=self.me, given_gpus=gpus)
        # Reserve, then look again: of two runners that go for the same room, at least one sees the other and yields.
        reserved = f"{name}@{self.me['pid']}"
        records.write(self.queue.folder / "started" / reserved, entry)
        others = [other for other_name, other in self.queue.started().items() if other_name != reserved]
        if _room_for(entry, others) != gpus or not self.queue.remove("waiting", name):
            self.queue.remove("started", reserved)
            return False
        self._spawn(reserved, entry)
        return True

    def _spawn(self, name: str, entry: Entry) -> None:
        environment = os.environ | {
            "CUDA_VISIBLE_DEVICES": ",".join(entry.given_gpus),
            "ORCH_JOB_RANKS": str(entry.ranks),
            "ORCH_JOB_CPUS": str(entry.cpus),
        }
        try:
            with open(entry.log, "ab") as log:
                child = subprocess.Popen(
                    entry.command,
                    cwd=entry.cwd,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            print(f"{name} can't start: {error}", flush=True)
            self.queue.remove("started", name)
            return
        self.children[name], self.oom_kills[name] = child, processes.oom_kills()
        entry = dataclasses.replace(entry, process=processes.identify(child.pid), parent=self.me)
        records.write(self.queue.folder / "started" / name, entry)


if __name__ == "__main__":
    Runner(Queue(Path(sys.argv[1]))).run()
