"""Starting a submission's runner as its submitter would, also when the first one has died.

A job inherits its environment from its runner. That may hold credentials, so the copy from which
another runner can be started lies in the user's private folder, and only while a job may need it.
"""

import dataclasses
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ...errors import OrchError
from ...util import processes, records
from ...util.processes import Process
from .. import hardware
from .private import private_folder
from .queue import Queue

MAX_REVIVALS = 5
"""A runner that keeps dying, as in a Python environment that is broken by now, is given up."""

_DETACH = """
import os, sys
if pid := os.fork():
    print(pid)
else:
    os.dup2(2, 1)
    os.execv(sys.argv[1], sys.argv[1:])
"""
"""Starts a process that is nobody's child. A job that submits others kills its children at exit."""


@dataclass
class SubmitterState:
    """What a runner inherits from the command that submitted its jobs."""

    queue: str
    project: str
    python: str
    variables: dict[str, str]
    umask: int
    cores: list[int]
    runner: Process | None = None
    revivals: int = 0

    @classmethod
    def of_this_process(
        cls, queue: Queue, project: Path, variables: dict[str, str]
    ) -> "SubmitterState":
        umask = os.umask(0o077)  # It can't be read without being set.
        os.umask(umask)
        folder = os.path.realpath(queue.folder)
        return cls(folder, str(project), sys.executable, variables, umask, hardware.cores())


def _path(token: str) -> Path:
    return private_folder("environments") / token


def forget(token: str) -> None:
    """Delete the stored environment of a submission."""
    with suppress(OSError, OrchError):
        _path(token).unlink()


@contextmanager
def starting_runner(token: str, state: SubmitterState) -> Iterator[Process]:
    """Start a runner that outlives this process. It begins when the block or the process ends."""
    queue, stored = Queue(Path(state.queue)), _path(token)
    command = [state.python, "-P", "-m", "orchestrator.backends.local.runner", state.queue, token]
    with open(queue.folder / "runner.log", "ab") as log:
        detacher = subprocess.Popen(
            [state.python, "-I", "-S", "-c", _DETACH, *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            cwd=state.project,
            env=state.variables,
            umask=state.umask,
            start_new_session=True,
        )
    with detacher:  # Leaving it closes the runner's input.
        assert detacher.stdout
        try:
            runner = processes.identify(int(detacher.stdout.readline()))
        except (ValueError, psutil.Error):
            raise OSError(f"its runner ended at once, and {log.name} may say why") from None
        if state.cores != hardware.cores():
            with suppress(OSError):
                hardware.pin(runner["pid"], state.cores)
        try:
            queue.add_runner(token, runner)
            records.write(stored, dataclasses.replace(state, runner=runner))
            stored.chmod(0o600)
        except OSError:
            processes.kill(runner)  # Or on a full disk, each look at the queue would add one.
            raise
        yield runner


def _revive_or_forget(stored: Path, queue: Queue) -> None:
    """If the runner of a stored environment is dead, start another or delete the file."""
    token, state = stored.name, records.read(stored, SubmitterState)
    if state is None or (state.runner and processes.is_alive(state.runner)):
        return
    is_needed = os.path.isdir(state.project) and Queue(Path(state.queue)).has_jobs_of(token)
    if not is_needed or state.revivals >= MAX_REVIVALS:
        forget(token)
    elif state.queue == os.path.realpath(queue.folder) and token not in queue.runners():
        with starting_runner(token, dataclasses.replace(state, revivals=state.revivals + 1)):
            pass


def revive_runners(queue: Queue) -> None:
    """Replace this user's dead runners of the queue, and delete environments that no job needs."""
    with suppress(OrchError):
        folder = private_folder("environments")
        for token in records.names_in(folder):
            with suppress(OSError, OrchError):  # The jobs wait on, and their state says why.
                _revive_or_forget(folder / token, queue)
