"""What the launcher, a job's driver and its workers tell each other."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import RecordError
from ...util import records

PLAN = "ray.json"
SCRIPT = "job.sh"
STARTING = "starting"
SHARE_ADVICE = (
    "All nodes must see it at that path: set ORCH_DIR, or the cluster profile's dir, "
    "to a shared file system."
)


def job_id_of(token: str, index: int) -> str:
    """The job's id in Ray. Ray refuses an id that it has, so a job can't be submitted twice."""
    return f"orch_{token}_{index}"


def environment_file(submission: Path, index: int) -> Path:
    """The file that takes the launcher's environment to one job, which deletes it."""
    return submission / f"{index}.env"


@dataclass
class RayPlan:
    """What the launcher writes for all the jobs of a submission."""

    place: str
    name: str
    project: str
    arguments: list[str]
    """Of a rank's Python, but for the job's index."""
    resources: dict[str, Any]
    variables: list[str]
    """The names of those that came from the launcher."""


@dataclass
class _WaitingNote:
    restart: int
    reason: str


@dataclass
class StartFiles:
    """How far one start of a job has come.

    Ray calls a job running as soon as its driver is, with or without workers.
    """

    submission: Path
    index: int
    restart: int

    @property
    def _placed_mark(self) -> Path:
        return self.submission / f"{self.index}.{self.restart}.placed"

    @property
    def _waiting_note(self) -> Path:
        return self.submission / f"{self.index}.waiting.json"

    def mark_placed(self) -> None:
        self._placed_mark.touch()

    def is_placed(self) -> bool:
        """Whether the job has its workers."""
        return self._placed_mark.exists()

    def has_asked(self) -> bool:
        """Whether the driver came as far as asking for workers."""
        return self._waiting_note.exists() or self.is_placed()

    def note_waiting(self, reason: str) -> None:
        records.write(self._waiting_note, _WaitingNote(self.restart, reason))

    def why_waiting(self) -> str:
        with suppress(RecordError):
            note = records.read(self._waiting_note, _WaitingNote)
            if note and note.restart == self.restart:
                return note.reason
        return STARTING


@dataclass
class WorkOrder:
    """What the driver gives the workers for one start. It travels as plain data."""

    submission: str
    index: int
    restart: int
    attempt: str | None
    """Its folder. The test job of `orch doctor` has none."""
    variables: dict[str, str]

    @property
    def files(self) -> StartFiles:
        return StartFiles(Path(self.submission), self.index, self.restart)
