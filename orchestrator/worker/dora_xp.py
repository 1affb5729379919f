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
from .context import Run, current_run


class FencedLink(dora.Link):
    """Dora's link to an XP's history, which only the newest attempt can write through.

    A worker that was frozen, and given up for dead, must not overwrite its successor's history.
    `history` starts empty, as in Dora. If the code only pushes to it, and never loads or restores
    it, the file keeps the epochs that the attempt resumed after.
    """

    def __init__(self, history_file: Path, attempt: Attempt | None) -> None:
        super().__init__(history_file)
        self.attempt = attempt
        self._is_held_back = False
        self._has_unwritten = False
        self._is_whole = False
        """The code has loaded or set the history, so that no earlier epochs go before it."""
        self._has_pushed = False

    def load(self) -> None:
        super().load()
        self._is_whole = True

    def update_history(self, history: list[dict]) -> None:
        plain = jsonable(history)
        if not isinstance(plain, list):
            raise ValueError(
                "The history must be a list with an entry per epoch, "
                f"not a {type(history).__name__}."
            )
        self.history[:] = plain
        self._is_whole = True
        self._write()

    def push_metrics(self, metrics: dict) -> None:
        is_restored = bool(self.history) and not self._has_pushed
        # flashy's commit holds back, and its solver takes the epoch from `history`.
        self._is_whole |= is_restored or self._is_held_back
        self._has_pushed = True
        self.history.append(jsonable(metrics))
        self._write()

    @contextmanager
    def held_back(self) -> Iterator[None]:
        """Write the changes of the block only once it has succeeded."""
        was_held_back = self._is_held_back
        self._is_held_back = True
        try:
            yield
        finally:
            self._is_held_back = was_held_back
        if self._has_unwritten:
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
        self._has_unwritten = self._is_held_back
        if self._is_held_back or self.history_file is None or not dora.distrib.is_master():
            return
        run, history = current_run(), jsonable(self.history)
        recorder = run.recorder if run and self.attempt else None
        if recorder:
            history = recorder.linked_history(history, self._has_pushed and not self._is_whole)
        text = json.dumps(history, indent=2)
        if self.attempt is None:
            records.write_text(self.history_file, text)
        else:
            with fence.replacing(self.attempt, self.history_file, "w") as file:
                file.write(text)
        if recorder:
            recorder.note_epochs(len(history))
        if recorder and run and run.pruner:
            run.pruner.after_epoch()


def dora_xp(run: Run, cfg: DictConfig) -> dora.XP:
    """The run's XP as `dora.get_xp()` and flashy expect it."""
    overrides = run.attempt.spec.overrides if run.attempt else []
    settings = dora.conf.DoraConfig(dir=run.store.folder)
    xp = dora.XP(settings, cfg, list(overrides), delta=[], sig=run.xp.sig)
    xp.link = FencedLink(xp.history, run.attempt)
    return xp
