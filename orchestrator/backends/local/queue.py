"""The local queue: one file per job, in `waiting/` and then in `started/`."""

import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ... import processes, records
from ...errors import RecordError
from ...processes import Process
from ..base import job_environment


@dataclass
class Entry:
    token: str
    index: int
    command: list[str]
    cwd: str
    log: str
    ranks: int
    gpus: int
    cpus: int
    all_gpus: list[str]
    all_cpus: int
    process: Process
    """While the job waits, the runner that is to start it. Once started, the job."""
    given_gpus: list[str] = field(default_factory=list)
    parent: Process | None = None
    """The runner that started it. The job has ended only once that has seen how."""

    def is_alive(self) -> bool:
        return bool(processes.is_alive(self.process) or (self.parent and processes.is_alive(self.parent)))


@dataclass
class _Runner:
    process: Process


@dataclass(frozen=True)
class Queue:
    folder: Path

    def names(self, stage: str) -> list[str]:
        """File names start with the time of submission, so this is the queue's order."""
        return sorted(records.names_in(self.folder / stage))

    def read(self, stage: str, name: str) -> Entry | None:
        try:
            return records.read(self.folder / stage / name, Entry)
        except RecordError:
            self.remove(stage, name)  # Its attempt then shows as never started, and the queue goes on.
            return None

    def remove(self, stage: str, name: str) -> bool:
        try:
            (self.folder / stage / name).unlink()
        except FileNotFoundError:
            return False
        return True

    def started(self) -> dict[str, Entry]:
        """The jobs that still run."""
        entries = {name: self.read("started", name) for name in self.names("started")}
        return {name: entry for name, entry in entries.items() if entry and entry.is_alive()}

    def has_runner(self) -> bool:
        for name in self.names("runners"):
            with suppress(RecordError):
                runner = records.read(self.folder / "runners" / name, _Runner)
                if runner and processes.is_alive(runner.process):
                    return True
            self.remove("runners", name)
        return False

    def start_runner(self) -> "tuple[subprocess.Popen[bytes], Process]":
        """Start a runner with this process's environment, which is never written down: it may hold secrets.

        The runner outlives this process. It stays at least until its standard input is closed.
        """
        for stage in ("waiting", "started", "runners"):
            (self.folder / stage).mkdir(parents=True, exist_ok=True)
        with open(self.folder / "runner.log", "ab") as log:
            runner = subprocess.Popen(
                [sys.executable, "-P", "-m", "orchestrator.backends.local.runner", str(self.folder)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=job_environment(),
                start_new_session=True,
            )
        process = processes.identify(runner.pid)
        records.write(self.folder / "runners" / str(runner.pid), _Runner(process))
        return runner, process
