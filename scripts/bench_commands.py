"""Measuring whole commands: their time, their memory, and their calls to Slurm and to files."""

import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

SLURM_COMMANDS = ("sbatch", "squeue", "sacct", "sinfo", "scontrol", "scancel")
ORCH, DORA = (str(Path(sys.executable).with_name(name)) for name in ("orch", "dora"))
CALL_ON_AN_XP = re.compile(
    r'\d+ +\w+\((?:AT_FDCWD(?:<[^>]*>)?, )?(?:(")|\d+<)[^">]*/xps/[0-9a-f]{8}'
)
"""A line of strace. The group matches if the call names a path, and not an open file."""


@dataclass
class Run:
    """What one command took, and the end of what it printed."""

    seconds: float
    megabytes: float
    slurm_calls: Counter[str]
    output: str


@dataclass
class FileCalls:
    by_path: float
    """Calls that name a path, such as open, stat and rename. On NFS each may be a round trip."""
    in_all: float
    """With those on open files, such as read and close."""

    def __str__(self) -> str:
        return f"{self.by_path:.1f} by path, {self.in_all:.1f} in all"


class Shell:
    """Runs commands without the user's orch or Dora settings, and counts their calls to Slurm."""

    def __init__(self, folder: Path, slurm_conf: Path | None, cpu_time: bool) -> None:
        self.folder = folder
        self.cpu_time = cpu_time
        self.calls = folder / "slurm-calls"
        unwanted = ("ORCH_", "DORA_", "SLURM_", "SBATCH_", "PYTHONDONTWRITEBYTECODE")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(unwanted)
        }
        self.environment |= {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(folder / "no-config"),
            "XDG_CACHE_HOME": str(folder / "cache"),
            "ORCH_BACKEND": "slurm" if slurm_conf else "local",
            "SLURM_CONF": str(slurm_conf or folder / "no-slurm.conf"),
        }
        (folder / "bin").mkdir()
        for name in SLURM_COMMANDS if slurm_conf else ():
            wrapper = folder / "bin" / name
            wrapper.write_text(
                f"#!/bin/sh\necho {name} >>'{self.calls}'\nexec '{shutil.which(name)}' \"$@\"\n"
            )
            wrapper.chmod(0o755)

    def run(self, cwd: Path, *command: str, status: int = 0) -> Run:
        self.calls.write_text("")
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            started = time.perf_counter()
            with subprocess.Popen(
                command,
                cwd=cwd,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            ) as process:
                _, ended, usage = os.wait4(process.pid, 0)
                process.returncode = os.waitstatus_to_exitcode(ended)
            seconds = (
                usage.ru_utime + usage.ru_stime if self.cpu_time else time.perf_counter() - started
            )
            output.seek(max(0, os.fstat(output.fileno()).st_size - 4000))
            text = output.read()
        if process.returncode != status:
            raise SystemExit(
                f"`{' '.join(command)}` exited with {process.returncode} in {cwd}:\n{text}"
            )
        return Run(
            seconds, usage.ru_maxrss * 1024 / 1e6, Counter(self.calls.read_text().split()), text
        )

    def file_calls(self, cwd: Path, xps: int, *command: str) -> FileCalls | None:
        """Count the command's calls on XP folders, for each of `xps`. None without strace."""
        if not shutil.which("strace"):
            return None
        trace = self.folder / "trace"
        options = [
            "--follow-forks",
            "--decode-fds=path",
            "--trace=%file,%desc",
            f"--output={trace}",
        ]
        self.run(cwd, "strace", *options, *command)
        by_path = in_all = 0
        with open(trace, errors="replace") as lines:
            for line in lines:
                if call := CALL_ON_AN_XP.match(line):
                    in_all += 1
                    by_path += bool(call[1])
        trace.unlink()
        return FileCalls(by_path / xps, in_all / xps)


def in_turns(rounds: int, *commands: Callable[[], Run]) -> list[Run]:
    """Return the median run of each command. They take turns, so that all meet the same noise."""
    runs = [[command() for command in commands] for _ in range(rounds)]
    return [_median(repeats) for repeats in zip(*runs, strict=True)]


def _median(runs: Sequence[Run]) -> Run:
    seconds = statistics.median_low(run.seconds for run in runs)
    return next(run for run in runs if run.seconds == seconds)


def bytes_under(folder: Path) -> tuple[int, int]:
    """Return the size of the files, and the space that they and their folders take."""
    size = space = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            stat = os.lstat(os.path.join(parent, name))
            size += 0 if name in folders else stat.st_size
            space += stat.st_blocks * 512
    return size, space
