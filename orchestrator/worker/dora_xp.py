"""The running XP as `dora.get_xp()` gives it. Every solver needs that, since flashy's base does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import dora
import dora.distrib
from dora.utils import jsonable
from omegaconf import DictConfig

from ..errors import RecordError
from ..experiment.attempt import Attempt
from ..util import records
from . import fence
from .context import Run


class FencedLink(dora.Link):
    """A worker that was frozen, and given up for dead, must not overwrite its successor's history when it wakes."""

    def __init__(self, history_file: Path, attempt: Attempt | None) -> None:
        super().__init__(history_file)
        self.attempt = attempt
        self._held = self._unwritten = False

    def update_history(self, history: list[dict]) -> None:
        if not isinstance(plain := jsonable(history), list):
            raise ValueError(
                f"The history must be a list with an entry per epoch, not a {type(history).__name__}."
            )
        self.history[:] = plain
        self._write()

    def push_metrics(self, metrics: dict) -> None:
        self.history.append(jsonable(metrics))
        self._write()

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Write the changes of the block only once it has succeeded."""
        was_held, self._held = self._held, True
        try:
            yield
        finally:
            self._held = was_held
        if self._unwritten:
            self._write()

    def mend_file(self) -> None:
        """Make the file agree with a history that came from a checkpoint."""
        with suppress(RecordError):
            written = self.history_file and records.read_json(self.history_file)
            if json.dumps(written) == json.dumps(jsonable(self.history)):
                return
        self._write()

    def _write(self) -> None:
        if self.attempt:
            fence.require_claim(self.attempt)
        self._unwritten = self._held
        if self._held or self.history_file is None or not dora.distrib.is_master():
            return
        text = json.dumps(jsonable(self.history), indent=2)
        if self.attempt is None:
            return records.write_text(self.history_file, text)
        with fence.replacing(self.attempt, self.history_file, "w") as file:
            file.write(text)


def dora_xp(run: Run, cfg: DictConfig) -> dora.XP:
    """The run's XP as `dora.get_xp()` and flashy expect it."""
    overrides = run.attempt.spec.overrides if run.attempt else []
    settings = dora.conf.DoraConfig(dir=run.store.folder)
    xp = dora.XP(settings, cfg, list(overrides), delta=[], sig=run.xp.sig)
    xp.link = FencedLink(xp.history, run.attempt)
    return xp
