"""`JobSpec`: what to run and with which resources, in terms that every back end understands."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..config.resources import Resources
from ..experiment.attempt import Attempt
from ..util import records

_MANIFEST = "manifest.json"
PACKING = "packing.json"


@dataclass
class JobManifest:
    """What a job reads to find its attempt: the attempt's folder for each index."""

    token: str
    attempts: list[str]

    @classmethod
    def read(cls, submission: Path) -> "JobManifest | None":
        """The manifest in a submission's folder. The test job of `orch doctor` has none."""
        return records.read(submission / _MANIFEST, cls)


@dataclass
class Packing:
    """How a submission's attempts are divided among its jobs, by a back end that runs packs."""

    size: int
    xps_per_job: int
    xps_at_once: int
    share_gpus: bool
    has_tail: bool = False

    @classmethod
    def read(cls, submission: Path) -> "Packing | None":
        """The record in a submission's folder. One whose jobs each run one attempt has none."""
        return records.read(submission / PACKING, cls)

    @property
    def jobs(self) -> int:
        return math.ceil(self.size / self.xps_per_job)

    def members(self, job: int) -> range:
        """The indices of a job's attempts."""
        return range(self.size)[job * self.xps_per_job :][: self.xps_per_job]

    def slots(self, job: int) -> int:
        """How many times a job needs the GPUs of one XP."""
        return 1 if self.share_gpus else min(self.xps_at_once, len(self.members(job)))

    def sharers(self, job: int) -> int:
        """How many XPs each of those slots runs at a time."""
        return min(self.xps_at_once, len(self.members(job))) if self.share_gpus else 1


@dataclass
class JobSpec:
    """One submission: `size` attempts with equal resources, each in a job of its own or in a pack.

    A back end turns it into a printable request with `render`, and sends that with `submit`. Job
    number `index` must run `[*worker_command(), str(index)]` in `project`, and append its output
    to `job_log(folder, index)`. A slot of a pack gets the index of the pack's first attempt, and
    then its own number.
    """

    token: str
    """Names the submission. A back end knows a job by its token and index."""
    name: str
    """For people, as in `squeue`. It is usually the grid's name."""
    folder: Path
    """For the manifest, the script, and whatever a job prints before its worker starts."""
    project: Path
    resources: Resources
    size: int
    data: list[Path] = field(default_factory=list)
    """What the jobs are known to use outside the project and the XP folder, for a container."""
    scratch: str | None = None
    program: Sequence[str] = ("orchestrator.worker",)
    """The module that each job runs, and its first arguments."""
    has_tail: bool = False
    """Whether each job is to run its tail once its worker has ended. See `tails`."""

    @property
    def packing(self) -> Packing:
        asked = self.resources
        return Packing(
            self.size, asked.pack_size, asked.most_at_once, asked.share_gpus, self.has_tail
        )

    def write_manifest(self, attempts: Sequence[Attempt]) -> None:
        """Record which attempt each job is to run."""
        self.folder.mkdir(parents=True, exist_ok=True)
        folders = [str(attempt.folder) for attempt in attempts]
        records.write(self.folder / _MANIFEST, JobManifest(self.token, folders))

    def worker_command(self) -> list[str]:
        """The command of a job, which takes the job's index as one more argument."""
        # -P keeps the project's files from shadowing orch's imports.
        return [sys.executable, "-u", "-P", "-m", *self.program, str(self.folder)]
