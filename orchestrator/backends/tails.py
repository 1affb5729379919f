"""A job's tail: what runs after its worker has ended, and carries on the grids that wait for that.

A tail is a shell function, which a job's script defines and calls. It starts Python, with the
module `grid.tail`, only if the worker didn't complete or one of the user's launches is awaited.
"""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..experiment.attempt import Attempt, has_completed
from ..experiment.store import Store
from ..util import records
from .base import submission_of
from .job_spec import Packing
from .packs import Pack

MODULE = "orchestrator.grid.tail"
CALL = "orch_tail"
"""Runs the tail, once the variable `status` has the worker's exit status."""
MEMBER_SECONDS = 1.0
"""The shortest pause between two tails of a pack's members."""


def awaited_folder(store: Store) -> Path:
    """The folder with a file for each launch of this user's that waits for jobs to end."""
    return store.launches() / ".awaited"


def error_file(store: Store) -> Path:
    """Where a script says that it couldn't run orch."""
    return store.launches() / ".error"


def over_mark(attempt: Attempt) -> Path:
    """The file by which a tail says that its job no longer holds the XP, although it still runs."""
    return submission_of(attempt) / f"{attempt.spec.index}.{attempt.spec.restart}.over"


def python_lines(store: Store, arguments: str, python: str | None = None) -> list[str]:
    """Shell lines that run `MODULE`, and again if it is killed. A failure is put on record.

    Args:
        store: The XP folder.
        arguments: Shell words.
        python: The shell words for the Python to use where this one is missing.
    """
    own, error = shlex.quote(sys.executable), shlex.quote(str(error_file(store)))
    run = f"{own} -P -m {MODULE} {arguments} </dev/null"
    if python:
        run = f"if [ -x {own} ]; then {run}; else {python} -P -m {MODULE} {arguments}; fi"
    return [
        "for _ in 1 2 3; do",
        f"    {run}",
        "    ended=$?; [ $ended -gt 128 ] || break",
        "done",
        f'[ $ended = 0 ] || echo "on $(uname -n), "{own}" ended with status $ended" >{error}',
    ]


def definition(
    submission: Path, indices: str, has_setup: bool = False, python: str | None = None
) -> list[str]:
    """The lines that define the function `CALL`. They go before any set-up lines.

    Args:
        submission: The submission's folder.
        indices: Shell words for the indices of the job's attempts.
        has_setup: Whether lines follow that may change the environment.
        python: The shell words for the job's own Python, if it has another than this.
    """
    store = Store(submission.parent.parent)
    awaited = shlex.quote(str(awaited_folder(store)))
    body = ["set +eux", f'[ "$status" != 0 ] || [ -n "$(ls {awaited} 2>/dev/null)" ] || exit 0']
    lines = []
    if has_setup:
        lines.append("orch_environment=$(export -p)")
        restore = 'unset $(compgen -e) 2>/dev/null; eval "$orch_environment" 2>/dev/null'
        body.append(f"[ ! -x {shlex.quote(sys.executable)} ] || {{ {restore}; }}")
    body += python_lines(store, f"{shlex.quote(str(submission))} {indices}", python)
    return [*lines, f"{CALL}() (", *(f"    {line}" for line in body), ")"]


class PipedTail:
    """The tail of a process that is about to start, for what has no script to put it in.

    It is a shell that waits on a pipe. If the process inherits `pipe`, the tail runs after that has
    ended even if its parent has been killed.
    """

    def __init__(self, submission: Path, indices: Sequence[int], log: Path | str) -> None:
        lines = definition(submission, " ".join(map(str, indices)))
        script = "\n".join([*lines, "read -r status", CALL])
        source, self.pipe = os.pipe()
        try:
            with open(log, "ab") as output:
                self.shell = subprocess.Popen(
                    ["bash", "-c", script],
                    stdin=source,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
        except OSError:
            os.close(self.pipe)
            raise
        finally:
            os.close(source)

    def run(self, has_completed: bool) -> None:
        """Have the tail run now, and return at once."""
        with suppress(BrokenPipeError):
            os.write(self.pipe, b"0\n" if has_completed else b"1\n")
        os.close(self.pipe)


class MemberTails:
    """The tails of a pack's members, which run as those end, while the job goes on.

    One runs at a time, for all that have ended since the last, and they take at most half the time.
    """

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        packing = Packing.read(pack.submission)
        self._left = set(packing.members(pack.number) if packing and packing.has_tail else ())
        self._tail: subprocess.Popen[bytes] | None = None
        self._began = self._not_before = 0.0

    def poll(self) -> None:
        """Start a tail if one is due."""
        now = time.monotonic()
        if self._tail and self._tail.poll() is not None:
            self._tail, self._not_before = None, now + (now - self._began)
        if not self._tail and now >= self._not_before:
            self._began, self._not_before = now, now + MEMBER_SECONDS
            self.start()

    def start(self, is_job_over: bool = False) -> None:
        """Start the tail of the members that have ended, unless it would have nothing to do.

        Args:
            is_job_over: It is for all the members, even those that never had their turn.
        """
        submission, listing = self._pack.submission, self._pack.look()
        ended = sorted(self._left if is_job_over else self._left - listing.members - listing.taken)
        attempts = filter(None, map(self._pack.attempt, ended))
        is_awaited = ended and records.names_in(awaited_folder(Store(submission.parent.parent)))
        if is_awaited or not all(has_completed(attempt.folder) for attempt in attempts):
            lines = definition(submission, " ".join(map(str, ended)))
            script = "\n".join([*lines, "status=1", CALL])
            self._tail = subprocess.Popen(["bash", "-c", script], stdin=subprocess.DEVNULL)
        self._left.difference_update(ended)

    def wait(self) -> None:
        if self._tail:
            self._tail.wait()
