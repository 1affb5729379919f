"""Dora's explorers, with the sheep that they expect."""

import importlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ..experiment.state import State
from ..grid.explorer import Explorer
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
        self.current_job_id = status.job_id
        self.job = None
        if status.job_id:
            self.job = SimpleNamespace(job_id=status.job_id, state=self.state())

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
        return self._status.attempt.log() if self._status.attempt else None

    def state(self, mode: str = "standard") -> str | None:
        return None if self._status.state == State.NEW else self._status.state.upper()

    def is_done(self, mode: str = "standard") -> bool:
        return not self._status.live


class DoraExplorer(Explorer):
    """A `dora.Explorer` as one of orch's. It works in any project."""

    def __init__(self, explorer: Any) -> None:
        super().__init__(explorer)
        self._explorer = explorer

    def note_xps(self, project: Project, wanted: Sequence[WantedXP]) -> None:
        self._project = project
        self._wanted_by_sig = {xp.xp.sig: xp for xp in wanted}

    def get_grid_metrics(self) -> Sequence[Any]:
        return self._explorer.get_grid_metrics()

    def process_xp(self, xp: Status, history: History) -> dict[str, Any]:
        sheep = Sheep(self._project, self._wanted_by_sig[xp.sig], xp)
        if isinstance(self._project, DoraProject):
            get_history = self._project.dora_main.get_xp_history
            if get_history.__qualname__ != "DecoratedMain.get_xp_history":  # It has its own.
                is_trimmed = len(history) != xp.epoch
                history = get_history(sheep.xp)[: len(history) if is_trimmed else None]
        try:
            return self._explorer.process_sheep(sheep, history)
        except NotImplementedError:
            return self._explorer.process_history(history)
