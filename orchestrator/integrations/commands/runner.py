"""Running a command in a job, and telling how it ended."""

import logging
import os
import re
import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from ...backends.log_causes import reason_for, signal_name
from ...backends.registry import capabilities_of, get_running_job
from ...experiment.config import Config
from ...experiment.edges import XP_PATH, with_real_paths
from ...experiment.entries import Entry, ProgramEntry
from ...experiment.reasons import Reason
from ...snapshot.workspace import APPENDED
from ...text import masked, printable, shorten, without_colours
from ...util import records
from ...worker.context import Run
from ...worker.exits import RunFailure
from ...worker.runners import EntryRunner
from ...worker.signals import Stopped
from ...worker.stopping import ATTEMPT, seconds_to_stop
from .nodes import Copies
from .processes import CommandProcesses
from .scripts import Scripts
from .template import Template, search_path
from .values import words_in

logger = logging.getLogger("orchestrator.worker")

TICK_SECONDS = 0.1
SIGNAL_SECONDS = 0.25
"""A scheduler signals each of a job's processes. The command may end before the worker's turn."""
TAIL_LINES = 15
_STAND_INS = Path(__file__).with_name("bin")
_COMPLETED, _STOPPED = "completed", "stopped"
_EXCEPTION = re.compile(r"^(?:\[\w+\]: *)?(?:\w+\.)*(\w*(?:Error|Exception))\b:?(.*)", re.MULTILINE)


def _reason_in(output: str) -> Reason | None:
    """The reason that an exception in a Python's output means, such as a GPU out of memory."""
    for name, message in reversed(_EXCEPTION.findall(output)):
        reason = Reason.of_exception(type(name, (Exception,), {})(message))
        if reason is not Reason.EXCEPTION:
            return reason
    return None


def failure_of(status: int, output: str, has_run_out_of_memory: bool) -> RunFailure:
    """Why a command failed.

    Args:
        status: Its exit status, or minus the signal that killed it.
        output: The end of what it printed.
        has_run_out_of_memory: Whether the kernel has killed any process for that meanwhile.
    """
    how = f"exited with status {status}"
    if status < 0:
        how = f"was killed by {signal_name(-status)}"
    elif status - 128 in range(1, signal.SIGSYS + 1):
        status = 128 - status
        how += f", as a shell does when {signal_name(-status)} has killed a program"
    elif status in (126, 127):
        how += ", as a shell does when it can't find or start a program"
    output = masked(without_colours(output))
    lines = [line.rpartition("\r")[2] for line in output.replace("\r\n", "\n").split("\n")]
    lines = [line for line in lines if line.strip()][-TAIL_LINES:]
    if status == -signal.SIGKILL and has_run_out_of_memory:
        reason = Reason.HOST_OUT_OF_MEMORY
    elif status < 0 and status != -signal.SIGPIPE:
        reason = reason_for(status)
    else:
        reason = _reason_in(output) or Reason.EXIT_STATUS
    shown = [shorten(printable(line, keep="\t"), 300) for line in lines]
    message = f"The command {how}: {shown[-1].strip()}" if shown else f"The command {how}."
    if len(shown) > 1:  # A table has only the first line.
        message += "\n  ".join(["\nIts output ends:", *shown])
    return RunFailure(reason, message)


class CommandRunner(EntryRunner):
    """Runs the template that it holds as its `function`."""

    @classmethod
    def load(cls, entry: Entry, config: Config) -> EntryRunner:
        assert isinstance(entry, ProgramEntry)
        return cls(entry.program.text)

    def prepare(self, stack: ExitStack, config: Config, run: Run) -> Callable[[], object]:
        return _Copy(self.function, run).run


class _Copy:
    """One worker's copy of the command."""

    def __init__(self, text: str, run: Run) -> None:
        assert run.attempt
        self._text, self._run, self._attempt = text, run, run.attempt
        self._spec = spec = run.attempt.spec
        placement = get_running_job(spec).placement()
        self._rank, self._copies = placement.rank, Copies(spec, placement)
        self._other_copies = len(self._copies.ranks) - 1

    def run(self) -> None:
        """Return once every node's copy has succeeded. Raises if one fails or is stopped."""
        if self._rank not in self._copies.ranks:
            return
        if self._run.stop.requested:
            self._end_stopped(self._stop_deadline())
        with self._start() as command:
            status = self._wait(command)
            deadline = self._stop(command) if self._run.stop.requested else None
        if deadline is not None:
            self._end_stopped(deadline)
        if status:
            raise failure_of(status, command.tail, command.has_run_out_of_memory)
        self._tell(_COMPLETED)
        while self._rank == 0 and self._endings().count(_COMPLETED) < self._other_copies:
            if self._run.stop.requested or _STOPPED in self._endings():
                self._end_stopped(self._stop_deadline())
            time.sleep(TICK_SECONDS)

    def _start(self) -> CommandProcesses:
        run, spec = self._run, self._spec
        values = with_real_paths(words_in(spec.overrides), run.store.folder)
        code = run.store.snapshot(spec.snapshot) if spec.snapshot else run.root
        scripts = Scripts(Template(self._text), values, code)
        if run.reads and run.inputs:
            for name in scripts.names:
                run.reads.note_code(code / name)
            run.inputs.check()
        if run.workspace and scripts.appended:
            with open(run.workspace / APPENDED, "ab") as file:
                file.write(os.fsencode("\0".join([*scripts.appended, ""])))
        folder, paths = run.root, {}
        if run.workspace and scripts.need_workspace:
            folder = run.workspace
        elif spec.snapshot and (script := scripts.lone_script):
            paths = {script: str(code / script)}
        template = Template(self._text, paths)
        paths |= {
            match[0]: str(run.store.xp(match[1]).folder) for match in XP_PATH.finditer(self._text)
        }
        words = values | {"folder": str(run.xp.folder), "sig": run.xp.sig}
        environment = self._environment(folder) | template.variables(words, paths)
        try:
            return CommandProcesses(template.script, folder, environment)
        except OSError as error:
            message = f"The command can't be started with bash: {error.strerror}."
            raise RunFailure(Reason.NEVER_STARTED, message) from None

    def _environment(self, folder: Path) -> dict[str, str]:
        is_in_step = "SLURM_STEP_ID" in os.environ and capabilities_of(self._spec).is_queued
        return {
            "PYTHONUNBUFFERED": "1",
            **self._copies.environment(),
            "PATH": f"{_STAND_INS}:{search_path()}" if is_in_step else search_path(),
            "PWD": str(folder),
            "ORCH_SIG": self._run.xp.sig,
            "ORCH_FOLDER": str(self._run.xp.folder),
            ATTEMPT: str(self._attempt.folder),
        }

    def _wait(self, command: CommandProcesses) -> int | None:
        """The command's exit status, or None once a stop is requested."""
        while not self._run.stop.requested:
            status = command.wait(TICK_SECONDS)
            if status is not None:
                time.sleep(SIGNAL_SECONDS)
                return status
        return None

    def _stop_deadline(self) -> float:
        """When to kill the command."""
        return time.monotonic() + seconds_to_stop(self._attempt, self._run.stop)

    def _stop(self, command: CommandProcesses) -> float:
        """Let the command save and end. Returns the time by which every copy must have."""
        deadline = self._stop_deadline()
        command.terminate()
        while not command.has_ended():
            if time.monotonic() > deadline:
                logger.error(
                    "The command has not ended in time after SIGTERM, and is killed. "
                    "If it needs longer to save, raise slurm.signal_delay_s."
                )
                break
            time.sleep(TICK_SECONDS)
        return deadline

    def _end_stopped(self, deadline: float) -> NoReturn:
        """Raise `Stopped`. Rank 0 first waits for the other copies, which its requeue would end."""
        self._tell(_STOPPED)
        self._run.stop.requested = True
        while self._rank == 0 and time.monotonic() < deadline:
            if len(self._endings()) >= self._other_copies:
                break
            time.sleep(TICK_SECONDS)
        raise Stopped

    def _tell(self, ending: str) -> None:
        """Leave word for rank 0 of how this copy has ended."""
        if self._rank:
            (self._attempt.folder / f"command{self._rank}.{ending}").touch()

    def _endings(self) -> list[str]:
        """How the other copies have ended, as far as they have."""
        names = records.names_in(self._attempt.folder)
        return [name.partition(".")[2] for name in names if re.match(r"command\d+\.", name)]
