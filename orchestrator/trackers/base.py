"""What each tracker's module provides, and the few helpers that they share."""

import os
import pkgutil
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..errors import OrchError
from ..experiment.store import Store
from ..secrets.audience import audience_for, own_audience
from ..text import shorten
from .source import Point, RunInfo, Track

Place = dict[str, Any]
"""Whatever a tracker needs to find a run again. It is kept in the ledger, as JSON."""

TRACKER_CLASSES = {
    "tensorboard": "orchestrator.trackers.to_tensorboard:TensorBoardTracker",
    "wandb": "orchestrator.trackers.to_wandb:WandbTracker",
    "mlflow": "orchestrator.trackers.to_mlflow:MlflowTracker",
}
"""Each is imported only when it is used, since it imports its library."""

_QUIET_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # Its own 7 take four minutes if the server is down.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
}


class TrackerRun(ABC):
    """One XP's run in a tracker, open for writing."""

    place: Place
    """Up to date after every call."""
    is_empty = False
    """It had nothing when it was opened, whatever the ledger says."""
    can_rewind = False
    overwrites_media = False
    """A file that is sent again takes the place of the first."""

    def reached(self, track: Track, noted: float) -> float:
        """Return the track's last position that the run has. `noted` is the ledger's account."""
        return noted

    def rewind(self, position: int) -> float:
        """Drop all points from this position on, or from an earlier one, and return that one."""
        raise NotImplementedError

    @abstractmethod
    def describe(self, info: RunInfo) -> None:
        """Set the config, name, tags, notes and group."""

    @abstractmethod
    def write(self, points: Sequence[Point]) -> None:
        """Add points of one kind of track, in the order of their positions."""

    @abstractmethod
    def set_state(self, info: RunInfo) -> None:
        """Set the state. It comes after the points, so that no finished run lacks some."""

    @abstractmethod
    def close(self) -> None:
        """Return once all that was written has arrived."""


class Tracker(ABC):
    """A connection to a tracker. It is made with its default folder and the project's name."""

    destination: str
    """For people: a folder or a URL, without a password."""
    key: str
    """Differs for each destination, so that a new one gets everything."""

    def still_has(self, place: Place) -> bool:
        """False if the run is seen to be gone. It must be quick: each unchanged XP asks it."""
        return True

    def reset(self) -> None:  # noqa: B027
        """Restart the library after a failure. Only for a process in which nothing else uses it."""

    @abstractmethod
    def open(self, info: RunInfo, place: Place) -> TrackerRun:
        """Open the XP's run, or make it. `place` is empty if the ledger knows of none."""


def connect(name: str, store: Store, project_root: Path) -> Tracker:
    tracker_class = pkgutil.resolve_name(TRACKER_CLASSES[name])
    return tracker_class(store.folder / "trackers" / name, project_root.name)


def keep_private(info: RunInfo, path: Path) -> None:
    """Close a tracker's file or folder to those who can't read the XP that goes into it."""
    audience, before = audience_for(path.parent, [info.folder]), own_audience(path)
    if before & audience != before:
        audience.limit_for_good(path)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Keep the libraries from printing and calling home, unless the user's variables say so."""
    added = {name: value for name, value in _QUIET_ENVIRONMENT.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def accepted_name(name: str, most: int, cleaned: str | None = None) -> str:
    """Return a name that a tracker takes: `name`, or else its start and a hash that keeps it apart.

    Args:
        name: The name as the XP has it.
        most: The tracker's limit on its length.
        cleaned: The name without the characters that the tracker refuses.
    """
    cleaned = name if cleaned is None else cleaned
    if cleaned == name and 0 < len(name) <= most:
        return name
    return f"{cleaned[: most - 9]}-{zlib.crc32(name.encode()):08x}"


def without_passwords(text: str) -> str:
    """Take the user and the password out of each URL."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def cause_of(error: Exception) -> str:
    """Return an error as one short line."""
    text = str(error) if isinstance(error, OrchError) else f"{type(error).__name__}: {error}"
    return shorten(without_passwords(" ".join(text.split())), 500)
