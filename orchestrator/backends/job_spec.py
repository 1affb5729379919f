"""`JobSpec`: what to run and with which resources, in terms that every back end understands."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..config.resources import Resources
from ..experiment.attempt import Attempt
from ..util import records

_MANIFEST = "manifest.json"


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
class JobSpec:
    """One submission: `size` jobs with equal resources, each of which runs one attempt.

    A back end turns it into a printable request with `render`, and sends that with `submit`. Job
    number `index` must run `[*worker_command(), str(index)]` in `project`, and append its output
    to `job_log(folder, index)`.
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

    def write_manifest(self, attempts: Sequence[Attempt]) -> None:
        """Record which attempt each job is to run."""
        self.folder.mkdir(parents=True, exist_ok=True)
        folders = [str(attempt.folder) for attempt in attempts]
        records.write(self.folder / _MANIFEST, JobManifest(self.token, folders))

    def worker_command(self) -> list[str]:
        """The command of a job, which takes the job's index as one more argument."""
        # -P keeps the project's files from shadowing orch's imports.
        return [sys.executable, "-u", "-P", "-m", *self.program, str(self.folder)]
