"""Dora's explorers, with the sheep that they expect."""

import importlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..experiment.state import State
from ..experiment.store import ONLY_PRINTED
from ..grid.explorer import Explorer
from ..grid.launcher import Launcher
from ..project.project import Project
from ..scheduling.wanted import WantedXP
from ..states.status import History, Status
from .project import DoraProject


class Sheep:
    """What `process_sheep` reads of a `dora.Sheep`, whose state would come from a pickled job."""

    def __init__(self, project: Project, wanted: WantedXP, status: Status) -> None:
        self._project = project
        self._composed = wanted.composed
        self._status = status
        self.was_asked_for_job = False

    @property
    def _job_status(self) -> Status:
        self.was_asked_for_job = True
        return self._status

    @property
    def current_job_id(self) -> str | None:
        return self._job_status.job_id

    @property
    def job(self) -> Any:
        job_id = self.current_job_id
        return SimpleNamespace(job_id=job_id, state=self.state()) if job_id else None

    @cached_property
    def xp(self) -> Any:
        dora = importlib.import_module("dora")  # The grid file has imported it for its explorer.
        if isinstance(self._project, DoraProject):
            settings = self._project.dora_main.dora
        else:
            settings = dora.conf.DoraConfig(self._project.store.folder)
        composed = self._composed
        return dora.XP(settings, composed.cfg, composed.overrides, composed.delta, self._status.sig)

    @property
    def log(self) -> Path | None:
        attempt = self._job_status.attempt
        return attempt.log() if attempt else None

    def state(self, mode: str = "standard") -> str | None:
        state = self._job_status.state
        return None if state in (State.NEW, State.WAITING) else state.upper()

    def is_done(self, mode: str = "standard") -> bool:
        return not self._job_status.live


def _has_own_history(project: Project) -> bool:
    """Whether the project's `main` has a `get_xp_history` of its own."""
    if not isinstance(project, DoraProject):
        return False
    return project.dora_main.get_xp_history.__qualname__ != "DecoratedMain.get_xp_history"


class DoraExplorer(Explorer):
    """A `dora.Explorer` as one of orch's. It works in any project."""

    def __init__(self, explorer: Any) -> None:
        super().__init__(explorer)
        self._explorer = explorer
        self.has_read_jobs = False
        """Whether any row has depended on the state or the job of its XP."""

    def __call__(self, launcher: Launcher) -> None:
        try:
            self._explorer(launcher)
        except RuntimeError as error:
            if str(error).startswith("Could not find experiment with signature"):
                error.args = (f"{error}. {ONLY_PRINTED}",)
            raise

    def has_default_table(self, project: Project) -> bool:
        """Whether its rows are just each stage's newest metrics, which takes no code of its own."""
        doras = importlib.import_module("dora").Explorer
        return not _has_own_history(project) and all(
            getattr(getattr(self._explorer, name, None), "__func__", None) is getattr(doras, name)
            for name in ("process_sheep", "process_history")
        )

    def note_xps(self, project: Project, wanted: Sequence[WantedXP]) -> None:
        self._project = project
        self._wanted_by_sig = {xp.xp.sig: xp for xp in wanted}

    def get_grid_metrics(self) -> Sequence[Any]:
        return self._explorer.get_grid_metrics()

    def process_xp(self, xp: Status, history: History) -> dict[str, Any]:
        sheep = Sheep(self._project, self._wanted_by_sig[xp.sig], xp)
        if isinstance(self._project, DoraProject) and _has_own_history(self._project):
            is_trimmed = len(history) != xp.epoch
            own_history = self._project.dora_main.get_xp_history(sheep.xp)
            history = own_history[: len(history) if is_trimmed else None]
        try:
            return self._explorer.process_sheep(sheep, history)
        except NotImplementedError:
            return self._explorer.process_history(history)
        finally:
            self.has_read_jobs |= sheep.was_asked_for_job
