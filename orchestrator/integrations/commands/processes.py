"""A command's processes: starting them, passing on what they print, and ending them all.

They are known by a variable in their environment, since torchrun's ranks leave the process group,
and the children of a shell that has died are nobody's descendants.
"""

import codecs
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from ...util import processes
from ...worker.signals import STOP_SIGNALS, blocking

MARK = "ORCH_JOB_COMMAND"
TAIL_CHARS = 16_000
OUTPUT_SECONDS = 5

_SHELL = ["bash", "-c", 'trap "" USR2; exec bash -o pipefail -c "$0" bash']
"""Slurm warns every process of the time limit with USR2, which is for the worker to act on."""
_GUARD = r"""trap "" TERM INT HUP USR2; exec 3<&0; (
    read -r _ <&3
    kill -KILL -- "-$1"
    for file in $(grep -lsz "^$0" /proc/[0-9]*/environ); do kill -KILL "${file//[^0-9]/}"; done
) &"""
"""Waits for the end of its input, which comes when the worker is killed, and then kills them."""


def _is_shell(process: psutil.Process) -> bool:
    return os.path.basename(process.exe()).endswith("sh")


def _serves_parent(process: psutil.Process) -> bool:
    """Whether it is a fork or a worker of `multiprocessing`, as a data loader's are."""
    arguments, parent = process.cmdline(), process.parent()
    if any(argument.startswith("from multiprocessing") for argument in arguments):
        return True
    return parent is not None and parent.cmdline() == arguments and not _is_shell(process)


def _is_needed_for_saving(process: psutil.Process) -> bool:
    """Whether a signal to this process would keep another from saving."""
    names = set(map(os.path.basename, process.cmdline()[:4]))
    # torchrun would kill its ranks 30 s after a signal, in the middle of a long save.
    is_torchrun = not names.isdisjoint(("torchrun", "torch.distributed.run", "accelerate"))
    if is_torchrun and not _is_shell(process) and process.children():
        return True
    return process.name() == "tee" or _serves_parent(process)


class CommandProcesses:
    """Runs a script in bash. Leaving the `with` block kills whatever is left of it.

    Args:
        script: What bash runs.
        folder: Its working directory.
        environment: All its variables.
    """

    def __init__(self, script: str, folder: Path, environment: Mapping[str, str]) -> None:
        self.tail = ""
        """The end of what it has printed."""
        self._token = os.urandom(8).hex()
        self._oom_kills = processes.oom_kills()
        self._known: list[psutil.Process] = []
        self._spared: list[psutil.Process] = []
        self._shell = subprocess.Popen(
            [*_SHELL, script],
            cwd=folder,
            env={**environment, MARK: self._token},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with blocking(STOP_SIGNALS):
            self._guard = subprocess.Popen(
                ["bash", "-c", _GUARD, f"{MARK}={self._token}", str(self._shell.pid)],
                env={"PATH": os.environ.get("PATH", os.defpath)},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._guard.wait()
        self._output = threading.Thread(target=self._pass_on, name="orch-command", daemon=True)
        self._output.start()

    def __enter__(self) -> "CommandProcesses":
        return self

    def __exit__(self, *exception: object) -> None:
        self._output.join(0.2)  # A `tee` in the background may have a last line to write.
        for process in self._find():
            with suppress(psutil.Error):
                process.kill()
        assert self._guard.stdin
        self._guard.stdin.close()
        self.wait(1)
        self._output.join(OUTPUT_SECONDS)

    def _pass_on(self) -> None:
        """Copy the output to this process's, which is logged and masked."""
        assert self._shell.stdout
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        with self._shell.stdout as pipe:
            while chunk := os.read(pipe.fileno(), 1 << 16):
                text = decoder.decode(chunk)
                self.tail = (self.tail + text)[-TAIL_CHARS:]
                with suppress(OSError, ValueError):  # A full disk must not block the command.
                    sys.stdout.write(text)
                    sys.stdout.flush()

    def _find(self) -> list[psutil.Process]:
        """All of the command's processes that live."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error, OSError):
                is_in_session = os.getsid(process.pid) == self._shell.pid
                is_ours = is_in_session or process.environ().get(MARK) == self._token
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait(self, seconds: float) -> int | None:
        """The shell's exit status, or minus its signal. None if it still runs after so long."""
        with suppress(subprocess.TimeoutExpired):
            return self._shell.wait(seconds)
        return None

    @property
    def has_run_out_of_memory(self) -> bool:
        """Whether the kernel has killed any process for lack of memory since the start."""
        return processes.oom_kills() > self._oom_kills

    def terminate(self) -> None:
        """Send SIGTERM, but not yet to the processes that others need in order to save."""
        self._known, self._spared = self._find(), []
        for process in self._known:
            with suppress(psutil.Error):
                self._spared += [process] if _is_needed_for_saving(process) else []
        _terminate([process for process in self._known if process not in self._spared])

    def has_ended(self) -> bool:
        """After `terminate`: whether every process is gone, also those that have started since."""
        self._shell.poll()
        self._known = [process for process in self._known if _lives(process)] or self._find()
        if set(self._known) <= set(self._spared):
            _terminate(self._spared)
            self._spared = []
        return not self._known


def _lives(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _terminate(targets: list[psutil.Process]) -> None:
    """Signal the oldest first, or a shell would go on to its next line as its child ends."""
    for process in sorted(targets, key=lambda process: (process.create_time(), process.pid)):
        with suppress(psutil.Error):
            process.send_signal(signal.SIGTERM)
