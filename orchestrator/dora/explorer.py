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
from ..reports.table import History
from ..scheduling.wanted import WantedXP
from ..states.status import Status
from .project import DoraProject


class Sheep:
    """What `process_sheep` reads of a `dora.Sheep`, whose own state would come from a pickled job."""

    def __init__(self, project: Project, wanted: WantedXP, status: Status) -> None:
        self._project, self._wanted, self._status = project, wanted, status
        self.current_job_id = status.job_id
        self.job = status.job_id and SimpleNamespace(job_id=status.job_id, state=self.state())

    @cached_property
    def xp(self) -> Any:
        dora, project, composed = (
            importlib.import_module("dora"),
            self._project,
            self._wanted.composed,
        )
        config = (
            project.dora_main.dora
            if isinstance(project, DoraProject)
            else dora.conf.DoraConfig(project.store.folder)
        )
        return dora.XP(config, composed.cfg, composed.overrides, composed.delta, self._status.sig)

    @property
    def log(self) -> Path | None:
        return self._status.attempt.log() if self._status.attempt else None

    def state(self, mode: str = "standard") -> str | None:
        return None if self._status.state == State.NEW else self._status.state.upper()

    def is_done(self, mode: str = "standard") -> bool:
        return not self._status.live


class DoraExplorer(Explorer):
    def __init__(self, theirs: Any) -> None:
        super().__init__(theirs)
        self._theirs = theirs

    def note_xps(self, project: Project, wanted: Sequence[WantedXP]) -> None:
        self._project, self._wanted = project, {one.xp.sig: one for one in wanted}

    def get_grid_metrics(self) -> Sequence[Any]:
        return self._theirs.get_grid_metrics()

    def _reads_its_own_history(self) -> bool:
        if not isinstance(self._project, DoraProject):
            return False
        return self._project.dora_main.get_xp_history.__qualname__ != "DecoratedMain.get_xp_history"

    def process_xp(self, xp: Status, history: History) -> dict[str, Any]:
        sheep = Sheep(self._project, self._wanted[xp.sig], xp)
        if self._reads_its_own_history():
            whole = self._project.dora_main.get_xp_history(sheep.xp)  # type: ignore[attr-defined]
            history = whole if len(history) == xp.epoch else whole[: len(history)]
        try:
            return self._theirs.process_sheep(sheep, history)
        except NotImplementedError:
            return self._theirs.process_history(history)
