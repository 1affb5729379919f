"""What each tracker's module provides, and the few helpers that they share."""

import os
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from ..errors import OrchError
from ..experiment.store import Store
from ..secrets.audience import audience_for, own_audience
from ..text import shorten
from .source import About, Point, Track

Place = dict[str, Any]
"""Whatever a tracker needs to find a run again. It is kept in the ledger, as JSON."""

_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # Its own 7 take four minutes to find that a server is down.
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "WARNING",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_SILENT": "true",
}


class Run(ABC):
    """One XP's run in a tracker, open for writing."""

    place: Place
    """Up to date after every call."""
    is_empty = False
    """It had nothing when it was opened, whatever the ledger says."""
    can_rewind = False
    overwrites_media = False
    """A file that is sent again takes the place of the first."""

    def reached(self, track: Track, noted: float) -> float:
        """The track's last position that the run has. `noted` is the ledger's, for a tracker that can't be asked."""
        return noted

    def rewind(self, position: int) -> float:
        """Drop every track's points from this position on, or from an earlier one. Returns the one that it took."""
        raise NotImplementedError

    @abstractmethod
    def describe(self, about: About) -> None:
        """Set the config, name, tags, notes and group."""

    @abstractmethod
    def write(self, points: Sequence[Point]) -> None:
        """Add points of one kind of track, in the order of their positions."""

    @abstractmethod
    def set_state(self, about: About) -> None:
        """Called once the run has every point, so that it never shows as finished with some missing."""

    @abstractmethod
    def close(self) -> None:
        pass


class Tracker(ABC):
    destination: str
    """For people: a folder or a URL, without a password."""
    key: str
    """Differs for each destination, so that a new one gets everything."""

    def still_has(self, place: Place) -> bool:
        """False if the run is seen to be gone. It must be quick: it is asked of every unchanged XP."""
        return True

    def reset(self) -> None:  # noqa: B027
        """Put the library back as it was, after a failure. Only for a process in which nothing else uses it."""

    @abstractmethod
    def open(self, about: About, place: Place) -> Run:
        """`place` is empty if the ledger knows of no run."""


def connect(name: str, store: Store, project: Path) -> Tracker:
    return import_module(f".to_{name}", __package__).Destination(
        store.folder / "trackers" / name, project.name
    )


def keep_private(about: About, path: Path) -> None:
    """Close a tracker's file or folder to those who can't read the XP that goes into it."""
    audience, before = audience_for(path.parent, [about.folder]), own_audience(path)
    if before & audience != before:
        audience.limit_for_good(path)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Unless the user's environment says otherwise, the libraries print nothing and call nobody but the destination."""
    added = {name: value for name, value in _DEFAULTS.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)


def fitted(name: str, allowed: str, most: int) -> str:
    """A name that a tracker takes: `name` itself, or else what is `allowed` of it and a hash that keeps it apart."""
    if allowed == name and 0 < len(name) <= most:
        return name
    return f"{allowed[: most - 9]}-{zlib.crc32(name.encode()):08x}"


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def cause_of(error: Exception) -> str:
    text = str(error) if isinstance(error, OrchError) else f"{type(error).__name__}: {error}"
    return shorten(without_passwords(" ".join(text.split())), 500)
