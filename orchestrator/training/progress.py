"""How far a run is: the part of a checkpoint that isn't weights."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from ..experiment.reasons import Reason
from ..worker.exits import RunFailure
from .data import Position

_PLAIN = ("step", "epoch_step", "updates_per_epoch", "pending", "lineage")
_PLAIN_SINCE_FORMAT_2 = ("is_finishing", "worse_validations", "sources", "has_bare_loss")
_FEW_SKIPS = 2
"""So many skipped updates are no sign of divergence, however short the run."""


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
        self.is_finishing = False
        """Whether all ranks have agreed to end the run early."""
        self.worse_validations = 0
        """Those since the best."""
        self.sources: dict[str, dict[str, str]] = {}
        """For each stage, the split and the weights that its latest result is of."""
        self.has_bare_loss: bool | None = None
        self._is_sound: Any = True
        # On a GPU these are tensors, which only a report or a check waits for.
        self._streak: Any = 0
        self._skipped: Any = 0
        self._skipped_before_epoch = 0

    def note_update(self, is_sound: Any) -> None:
        """`is_sound` says that its loss and gradient were finite."""
        self._is_sound = is_sound if self._is_sound is True else self._is_sound & is_sound

    def advance(self, position: Position) -> None:
        self.step, self.epoch_step, self.position = self.step + 1, self.epoch_step + 1, position
        is_skipped = (
            ~self._is_sound if isinstance(self._is_sound, torch.Tensor) else not self._is_sound
        )
        self._streak, self._skipped = (self._streak + 1) * is_skipped, self._skipped + is_skipped
        self._is_sound = True

    def end_epoch(self) -> None:
        self.pending, self.epoch_step, self._skipped_before_epoch = {}, 0, int(self._skipped)

    def skipped_in_epoch(self) -> int:
        return int(self._skipped) - self._skipped_before_epoch

    def non_finite_steps(self) -> int:
        """How many of the latest steps in a row were skipped."""
        return int(self._streak)

    def check_streak(self, patience: int) -> None:
        if (streak := self.non_finite_steps()) >= patience:
            raise RunFailure(
                Reason.DIVERGED,
                f"The loss or its gradient has not been finite since step {self.step - streak + 1}, for {streak} "
                "steps. The checkpoints from before are intact.",
            )

    def check_skipped(self, max_share: float, at_least: int = 0) -> None:
        skipped = int(self._skipped)
        if skipped > max(_FEW_SKIPS, at_least - 1, max_share * self.step):
            raise RunFailure(
                Reason.DIVERGED,
                f"{skipped:,} of {self.step:,} updates were skipped, since the loss or its gradient was not finite. "
                f"That is more than watchdog.max_skipped={max_share:g} allows.",
            )

    def state_dict(self) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in (*_PLAIN, *_PLAIN_SINCE_FORMAT_2)}
        counts = {
            "non_finite_steps": self.non_finite_steps(),
            "skipped": [self._skipped_before_epoch, int(self._skipped)],
        }
        return plain | counts | {"position": dict(vars(self.position))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = state if "skipped" in state else _from_format_1(state)
        vars(self).update({key: state[key] for key in (*_PLAIN, *_PLAIN_SINCE_FORMAT_2)})
        self.pending, self.restored = dict(self.pending), set(self.pending)
        self.position, self._streak = Position(**state["position"]), state["non_finite_steps"]
        self._skipped_before_epoch, self._skipped = state["skipped"]


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """There a stream had one reader, whose state was the position's `stream`."""
    old = state["position"]
    position = old | {"stream": {"lanes": {"0.0": {"read": old["offset"], "state": old["stream"]}}}}
    added = {
        "is_finishing": False,
        "worse_validations": 0,
        "sources": {},
        "has_bare_loss": False,
        "skipped": [0, 0],
    }
    return {**state, **added, "position": position}
