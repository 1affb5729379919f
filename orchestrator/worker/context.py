"""`Run`: what the user's code, or a solver, knows of the run that it is part of."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.overrides import literal
from ..experiment.attempt import Attempt
from ..experiment.config import Config
from ..experiment.edges import with_real_paths
from ..experiment.entries import Entry
from ..experiment.store import Store
from ..experiment.xp import XP
from ..project.paths import data_path
from .reads import ReadTracker
from .recorder import Recorder
from .signals import StopFlag
from .stop_callbacks import StopCallbacks

if TYPE_CHECKING:
    from .follower import Follower
    from .input_log import InputLog
    from .pruner import Pruner
    from .stopping import Stopper


@dataclass
class ConfigOrigin:
    """What Hydra composes a run's config from. The fields are those of `AttemptSpec`."""

    primary_config: str | None
    overrides: list[str]
    needs_hydra: bool
    entry: Entry


@dataclass
class Run:
    """One process's use of an XP. The worker and the code that it calls talk through it."""

    xp: XP
    root: Path
    """The project's folder, which relative data paths start from."""
    paths: dict[str, str] = field(default_factory=dict)
    """The cluster profile's mapping of data paths."""
    attempt: Attempt | None = None
    """None when the solver is only looked at, as in a notebook. Nothing is written then."""
    workspace: Path | None = None
    """What stands for `root` in a job: the submitted files, with links to all the others."""
    origin: ConfigOrigin | None = None
    """For an XP that need not have been trained. Otherwise its training attempt tells."""
    threads: int | None = None
    stop: StopFlag = field(default_factory=StopFlag)
    stops_itself: bool = False
    """The code watches `stop` and saves first. Otherwise the worker ends the process."""
    stopper: "Stopper | None" = None
    """Set once other code asks about a stop. While it is held, that code gets time to stop."""
    report: dict[str, Any] = field(default_factory=dict)
    """Fields of the next heartbeat."""
    conclude: Callable[[bool], None] | None = None
    """What a solver has left to do at the end. Its argument says whether the run was stopped."""
    afterwards: Callable[[], None] | None = None
    """What is left to do once a training has finished and its solver is gone."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Ends the threads of a solver, however its attempt ends. A notebook's process goes on."""
    stop_callbacks: StopCallbacks | None = None
    """What to call before the worker ends the process on a signal."""
    recorder: Recorder | None = None
    """Writes metrics and media. Only rank 0 of an attempt has one."""
    follower: "Follower | None" = None
    """Takes metrics from files to the recorder. Only rank 0 of a training attempt has one."""
    pruner: "Pruner | None" = None
    """Only rank 0 of a training attempt that a grid has submitted has one."""
    reads: ReadTracker | None = None
    """Every rank of an attempt has one."""
    inputs: "InputLog | None" = None
    """Only rank 0 of an attempt has one."""
    hang_seconds: float | None = None
    """How long the code may go without calling `progressed`. None is for ever."""
    last_progress: float = field(default_factory=time.monotonic)

    @property
    def store(self) -> Store:
        return Store.of(self.xp)

    def data_path(self, path: str | os.PathLike[str]) -> Path:
        """Where this data is on this machine. The attempt records that it was used."""
        if self.reads:
            self.reads.note_data(path)
        return data_path(path, self.root, self.paths)

    def with_real_paths(self, config: Config) -> Config:
        """The config with the real path in place of each that leads into a parent's folder."""
        return with_real_paths(config, self.store.folder, literal)

    def progressed(self) -> None:
        """Tell the watchdog that the code doesn't hang."""
        self.last_progress = time.monotonic()


_runs: list[Run] = []


def current_run() -> Run | None:
    """The innermost run that has been entered."""
    return _runs[-1] if _runs else None


@contextmanager
def entered(run: Run) -> Iterator[None]:
    """Make this the current run during the block."""
    _runs.append(run)
    try:
        yield
    finally:
        _runs.pop()
