"""What a solver knows of the run that it is part of."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..experiment.attempt import Attempt
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.paths import data_path
from .reads import Reads
from .recorder import Recorder
from .signals import StopFlag
from .stop_callbacks import LastCalls

if TYPE_CHECKING:
    from .input_log import InputLog


@dataclass
class Run:
    xp: XP
    root: Path
    """The project, which relative data paths start from."""
    paths: dict[str, str] = field(default_factory=dict)
    attempt: Attempt | None = None
    """None when the solver is only looked at, as in a notebook. Nothing is written then."""
    threads: int | None = None
    stop: StopFlag = field(default_factory=StopFlag)
    stops_itself: bool = False
    """The code watches `stop` and saves first. Otherwise the worker ends the process on a signal."""
    report: dict[str, Any] = field(default_factory=dict)
    """Fields of the next heartbeat."""
    conclude: Callable[[bool], None] | None = None
    """Set while a solver has work left to do at the end. Its argument says whether the run was stopped."""
    afterwards: Callable[[], None] | None = None
    """What is left to do once a training has finished and its solver is gone."""
    last_calls: LastCalls | None = None
    """What to call before the worker ends the process on a signal."""
    recorder: Recorder | None = None
    """Of step metrics and media. Only rank 0 of an attempt has one."""
    reads: Reads | None = None
    """Of an attempt."""
    inputs: "InputLog | None" = None
    """Of an attempt, on rank 0."""
    hang_seconds: float | None = None
    last_progress: float = field(default_factory=time.monotonic)

    @property
    def store(self) -> Store:
        return Store.of(self.xp)

    def data_path(self, path: str | os.PathLike[str]) -> Path:
        """Where this data is on this machine. The attempt records that it was used."""
        if self.reads:
            self.reads.note_data(path)
        return data_path(path, self.root, self.paths)

    def progressed(self) -> None:
        self.last_progress = time.monotonic()


_runs: list[Run] = []


def current_run() -> Run | None:
    return _runs[-1] if _runs else None


@contextmanager
def entered(run: Run) -> Iterator[None]:
    _runs.append(run)
    try:
        yield
    finally:
        _runs.pop()
