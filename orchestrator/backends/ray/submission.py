"""What the launcher, a job's driver and its workers tell each other through the submission's folder."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import RecordError
from ...util import records
from .shape import STARTING

PLAN, SCRIPT = "ray.json", "job.sh"
SHARE = "All nodes must see it at that path: set ORCH_DIR, or the cluster profile's dir, to a shared file system."


@dataclass
class Plan:
    place: str
    name: str
    project: str
    arguments: list[str]
    """Of a rank's Python, but for the job's index."""
    resources: dict[str, Any]
    variables: list[str]
    """The names of those that came from the launcher."""


@dataclass
class _Waiting:
    restart: int
    reason: str


def job_id_of(token: str, index: int) -> str:
    """Ray refuses an id that it has, so a job can't be submitted twice."""
    return f"orch_{token}_{index}"


def environment_file(submission: Path, index: int) -> Path:
    return submission / f"{index}.env"


@dataclass
class Start:
    """One start of a job's ranks. Ray calls a job running as soon as its driver is, with or without workers."""

    submission: Path
    index: int
    restart: int

    @property
    def _mark(self) -> Path:
        return self.submission / f"{self.index}.{self.restart}.placed"

    @property
    def _note(self) -> Path:
        return self.submission / f"{self.index}.waiting.json"

    def mark_placed(self) -> None:
        self._mark.touch()

    def is_placed(self) -> bool:
        return self._mark.exists()

    def has_asked(self) -> bool:
        """Whether the driver came as far as asking for workers."""
        return self._note.exists() or self.is_placed()

    def note_waiting(self, reason: str) -> None:
        records.write(self._note, _Waiting(self.restart, reason))

    def why_waiting(self) -> str:
        with suppress(RecordError):
            if (note := records.read(self._note, _Waiting)) and note.restart == self.restart:
                return note.reason
        return STARTING
