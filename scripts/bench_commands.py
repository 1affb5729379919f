"""Running whole commands for bench_grid.py: their time, their memory, and their calls to Slurm and the file system."""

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


@dataclass
class Run:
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
    """Runs commands with none of the user's orch or Dora settings, and notes their calls of Slurm's commands."""

    def __init__(self, folder: Path, slurm_conf: Path | None, cpu_time: bool) -> None:
        self.folder, self.cpu_time, self.calls = folder, cpu_time, folder / "slurm-calls"
        unwanted = ("ORCH_", "DORA_", "SLURM_", "SBATCH_", "PYTHONDONTWRITEBYTECODE")
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith(unwanted)
        }
        self.environment |= {
            "PATH": f"{folder / 'bin'}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(folder / "no-config"),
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
        """The command's calls on the folders of its XPs, for each XP. None without strace."""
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
                if found := re.match(
                    r'\d+ +\w+\((?:AT_FDCWD(?:<[^>]*>)?, )?(?:(")|\d+<)[^">]*/xps/[0-9a-f]{8}', line
                ):
                    by_path, in_all = by_path + bool(found[1]), in_all + 1
        trace.unlink()
        return FileCalls(by_path / xps, in_all / xps)


def in_turns(rounds: int, *commands: Callable[[], Run]) -> list[Run]:
    """The median run of each. They take turns, so that all meet the same noise."""
    runs = [[command() for command in commands] for _ in range(rounds)]
    return [_median(own) for own in zip(*runs, strict=True)]


def _median(runs: Sequence[Run]) -> Run:
    seconds = statistics.median_low(run.seconds for run in runs)
    return next(run for run in runs if run.seconds == seconds)


def bytes_under(folder: Path) -> tuple[int, int]:
    """The size of the files, and the space that they and their folders take."""
    size = space = 0
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            stat = os.lstat(os.path.join(parent, name))
            size, space = size + stat.st_size * (name not in folders), space + stat.st_blocks * 512
    return size, space
