"""How far a run is: the part of a checkpoint that isn't weights."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import torch

from ..worker.endings import RunFailure
from .data import Position


class Progress:
    def __init__(self) -> None:
        self.step = 0
        self.epoch_step = 0
        """Steps taken in the current epoch."""
        self.updates_per_epoch = 0
        self.position = Position()
        self.pending: dict[str, Any] = {}
        """The metrics of the current epoch's finished stages."""
        self.restored: set[str] = set()
        self.lineage = os.urandom(4).hex()
        self._finite: Any = True
        self._streak: Any = 0

    def note_loss(self, finite: Any) -> None:
        """`finite` may be a tensor on a GPU, and is not waited for."""
        self._finite = finite if self._finite is True else self._finite & finite

    def advance(self, position: Position) -> None:
        self.step, self.epoch_step, self.position = self.step + 1, self.epoch_step + 1, position
        if isinstance(self._finite, torch.Tensor):
            self._streak = (self._streak + 1) * ~self._finite
        else:
            self._streak = 0 if self._finite else self._streak + 1
        self._finite = True

    def non_finite_steps(self) -> int:
        """How many of the latest steps in a row had a loss that wasn't finite. This waits for the GPU."""
        return int(self._streak)

    def check_divergence(self, patience: int) -> None:
        if (streak := self.non_finite_steps()) >= patience:
            raise RunFailure(
                "diverged",
                f"The loss has not been finite since step {self.step - streak + 1}, for {streak} steps. "
                "The checkpoints from before are intact.",
            )

    def state_dict(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("step", "epoch_step", "updates_per_epoch", "pending", "lineage")}
        position = {field.name: getattr(self.position, field.name) for field in dataclasses.fields(Position)}
        return plain | {"position": position, "non_finite_steps": self.non_finite_steps()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.epoch_step, self.pending = state["step"], state["epoch_step"], dict(state["pending"])
        self.restored = set(self.pending)
        self.position, self.lineage = Position(**state["position"]), state["lineage"]
        self.updates_per_epoch, self._streak = state["updates_per_epoch"], state["non_finite_steps"]
