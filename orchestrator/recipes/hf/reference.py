"""Fine-tuning against a reference: a frozen copy of the model as this XP began."""

import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from omegaconf import DictConfig
from torch import nn

from ...training import strategies
from ...training.checkpoint.reader import StoredCheckpoint
from ...training.plugins import Plugin
from ...training.solver import Solver
from ...training.weights import Weights, copy_weights, weights_of
from .inheritance import Frozen, base_weights
from .solver import FineTuner

T = TypeVar("T")


class _NoDropout(Plugin):
    """With dropout, the model would differ from the reference before it has learned anything."""

    def before_step(self, solver: Solver) -> None:
        solver.model.eval()


class ReferenceTuner(FineTuner):
    def __init__(self, cfg: DictConfig) -> None:
        super().__init__(cfg)
        self.reference_weights = Frozen(lambda: [weights_of(self.reference)])
        self.register_stateful("reference_weights")
        self.pretrained.is_reference = True

    def own_plugins(self) -> Iterable[Plugin]:
        return [*super().own_plugins(), _NoDropout()]

    def _is_sharded(self) -> bool:
        return self.settings.fsdp.use and self.world_size > 1

    def build_strategy(self) -> strategies.Strategy:
        """The reference shares the memory of the weights that never train, unless FSDP gives each model its shards."""
        is_sharded = self._is_sharded()
        twins = {
            id(one): nn.Parameter(
                one.detach().clone() if one.requires_grad and not is_sharded else one.detach(),
                False,
            )
            for one in self.model.parameters()
        }
        self.reference = copy.deepcopy(self.model, twins).eval()
        self._reference_strategy = (
            strategies.FsdpStrategy(
                self.reference, self.runtime, strategies.repeated_blocks(self.reference)
            )
            if is_sharded
            else strategies.Strategy(self.reference, self.runtime)
        )
        return super().build_strategy()

    def with_reference(self, work: Callable[[nn.Module], T]) -> T:
        with torch.no_grad():
            return self._reference_strategy.call(lambda: work(self.reference))

    def copies_of_base(self) -> list[Weights]:
        return [base_weights(self.model), base_weights(self.reference)]

    def widen_base(self) -> None:
        super().widen_base()
        pairs = list(zip(self.model.parameters(), self.reference.parameters(), strict=True))
        if self._is_sharded():
            if any(own.dtype != twin.dtype for own, twin in pairs):
                self.reference.float()
            return
        for own, twin in pairs:
            if own.dtype != twin.dtype:
                twin.data = own.data

    def take_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """In training they become the reference too. To evaluate them, the reference is the one that they had."""
        super().take_weights(stored, weights)
        if self.is_training_run or self.pretrained.lora:
            copy_weights(base_weights(self.reference), base_weights(self.model))
        if self.is_training_run:
            copy_weights(weights_of(self.reference), weights_of(self.model))
            self.reference_weights.is_kept, self.pretrained.is_reference = True, False
        elif (
            stored.skeleton.get("reference_weights", {}).keys() == weights_of(self.reference).keys()
        ):
            self.reference_weights.load_from(stored, "reference_weights")
