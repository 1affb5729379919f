"""Dora's link to an XP's history, for a worker that may have lost its claim."""

from pathlib import Path

import dora

from ..errors import OrchError
from ..experiment.attempt import Attempt


class FencedLink(dora.Link):
    """A worker that was frozen, and given up for dead, must not overwrite its successor's history when it wakes."""

    def __init__(self, history_file: Path, attempt: Attempt | None) -> None:
        super().__init__(history_file)
        self._attempt = attempt

    def _require_claim(self) -> None:
        if self._attempt and self._attempt.is_superseded():
            raise OrchError("The XP was cleared or has a newer attempt, so this one stops without writing.")

    def update_history(self, history: list[dict]) -> None:
        self._require_claim()
        super().update_history(history)

    def push_metrics(self, metrics: dict) -> None:
        self._require_claim()
        super().push_metrics(metrics)
