"""How far a run is, and whether it has diverged: the part of a checkpoint that isn't weights."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from ..config.settings import WatchdogLimits
from ..experiment.reasons import Reason
from ..worker.exits import RunFailure
from .data import Position

_STORED_AS_THEY_ARE = (
    *("step", "epoch_step", "updates_per_epoch", "pending", "lineage"),
    *("is_finishing", "worse_validations", "sources", "has_bare_loss"),  # Format 1 lacks these.
)
_FEW_SKIPS = 2
"""So many skipped updates are no sign of divergence, however short the run."""


class Progress:
    """The counters of a training, and its position in the data."""

    def __init__(self) -> None:
        self.step = 0
        self.epoch_step = 0
        """How many steps the current epoch has had."""
        self.updates_per_epoch = 0
        self.position = Position()
        self.pending: dict[str, Any] = {}
        """The metrics of the current epoch's finished stages."""
        self.restored: set[str] = set()
        """Those of these stages that an earlier attempt finished."""
        self.lineage = os.urandom(4).hex()
        """Tells this training from another of the same XP, as after --clear."""
        self.is_finishing = False
        """Whether all ranks have agreed to end the run early."""
        self.worse_validations = 0
        """How many validations have followed the best."""
        self.sources: dict[str, dict[str, str]] = {}
        """For each stage, the split and the weights that its latest result is of."""
        self.has_bare_loss: bool | None = None
        """Whether `step` returns just a loss. None before the first step."""
        # On a GPU the next three are tensors, which only a report or a check waits for.
        self._is_step_finite: Any = True
        self._skipped_in_a_row: Any = 0
        self._skipped: Any = 0
        self._skipped_before_epoch = 0

    def start_lineage(self, lineage: str) -> None:
        """Make this a training of its own, which may go on from the state of another."""
        self.lineage = lineage
        self.is_finishing = False
        self.worse_validations = 0
        if self.position.stream:
            self.position.stream["is_inherited"] = True

    def note_update(self, is_finite: Any) -> None:
        """Note whether the loss and gradient of one of the step's updates were finite."""
        earlier = self._is_step_finite
        self._is_step_finite = is_finite if earlier is True else earlier & is_finite

    def advance(self, position: Position) -> None:
        """Count a step, after which the data is at `position`."""
        self.step += 1
        self.epoch_step += 1
        self.position = position
        is_finite, self._is_step_finite = self._is_step_finite, True
        is_skipped = ~is_finite if isinstance(is_finite, torch.Tensor) else not is_finite
        self._skipped_in_a_row = (self._skipped_in_a_row + 1) * is_skipped
        self._skipped = self._skipped + is_skipped

    def end_epoch(self) -> None:
        self.pending = {}
        self.epoch_step = 0
        self._skipped_before_epoch = int(self._skipped)

    def skipped_in_epoch(self) -> int:
        return int(self._skipped) - self._skipped_before_epoch

    def non_finite_steps(self) -> int:
        """How many of the latest steps in a row were skipped."""
        return int(self._skipped_in_a_row)

    def check_streak(self, patience: int) -> None:
        """Fail the run as diverged if so many steps in a row were skipped."""
        streak = self.non_finite_steps()
        if streak >= patience:
            raise RunFailure(
                Reason.DIVERGED,
                f"The loss or its gradient has not been finite since step {self.step - streak + 1}"
                f", for {streak} steps. The checkpoints from before are intact.",
            )

    def check_after_epoch(self, watchdog: WatchdogLimits) -> None:
        """Fail the run as diverged if too many of its steps were skipped."""
        self.check_streak(watchdog.non_finite_steps)
        self._check_share(watchdog.max_skipped, max(_FEW_SKIPS, watchdog.non_finite_steps - 1))

    def check_at_end(self, watchdog: WatchdogLimits) -> None:
        """The same but stricter, since a run that ends in a streak has not recovered from it."""
        self.check_streak(2 if self.step > 1 else 1)
        self._check_share(watchdog.max_skipped, _FEW_SKIPS)

    def _check_share(self, max_share: float, always_allowed: int) -> None:
        skipped = int(self._skipped)
        if skipped > max(always_allowed, max_share * self.step):
            raise RunFailure(
                Reason.DIVERGED,
                f"{skipped:,} of {self.step:,} updates were skipped, since the loss or its "
                f"gradient was not finite. That is more than watchdog.max_skipped={max_share:g} "
                "allows.",
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            **{key: getattr(self, key) for key in _STORED_AS_THEY_ARE},
            "non_finite_steps": self.non_finite_steps(),
            "skipped": [self._skipped_before_epoch, int(self._skipped)],
            "position": dict(vars(self.position)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = state if "skipped" in state else _from_format_1(state)
        vars(self).update({key: state[key] for key in _STORED_AS_THEY_ARE})
        self.pending = dict(self.pending)
        self.restored = set(self.pending)
        self.position = Position(**state["position"])
        self._skipped_in_a_row = state["non_finite_steps"]
        self._skipped_before_epoch, self._skipped = state["skipped"]


def _from_format_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Upgrade a state of format 1, where the position's `stream` was the state of the only lane."""
    position = state["position"]
    lane = {"read": position["offset"], "state": position["stream"]}
    return {
        **state,
        "position": position | {"stream": {"lanes": {"0.0": lane}}},
        "is_finishing": False,
        "worse_validations": 0,
        "sources": {},
        "has_bare_loss": False,
        "skipped": [0, 0],
    }
