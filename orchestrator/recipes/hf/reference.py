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
    """Turns dropout off, or the model would differ from the reference from the start."""

    def before_step(self, solver: Solver) -> None:
        solver.model.eval()


class ReferenceTuner(FineTuner):
    """A `FineTuner` with `self.reference`, which `step` runs through `with_reference`."""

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
        """Copy the model as the reference, before a strategy wraps or shards it.

        The two share the memory of frozen weights, unless FSDP gives each its own shards.
        """
        is_sharded = self._is_sharded()
        frozen_copies = {}
        for weight in self.model.parameters():
            needs_memory = weight.requires_grad and not is_sharded
            data = weight.detach().clone() if needs_memory else weight.detach()
            frozen_copies[id(weight)] = nn.Parameter(data, requires_grad=False)
        self.reference = copy.deepcopy(self.model, memo=frozen_copies).eval()
        self._reference_strategy: strategies.Strategy
        if is_sharded:
            blocks = strategies.repeated_blocks(self.reference)
            self._reference_strategy = strategies.FsdpStrategy(self.reference, self.runtime, blocks)
        else:
            self._reference_strategy = strategies.Strategy(self.reference, self.runtime)
        return super().build_strategy()

    def with_reference(self, work: Callable[[nn.Module], T]) -> T:
        """Run the reference model without gradients.

        Args:
            work: Takes the reference model and returns a result, such as its losses on a batch.
        """
        with torch.no_grad():
            return self._reference_strategy.call(lambda: work(self.reference))

    def copies_of_base(self) -> list[Weights]:
        return [base_weights(self.model), base_weights(self.reference)]

    def widen_base(self) -> None:
        super().widen_base()
        pairs = list(zip(self.model.parameters(), self.reference.parameters(), strict=True))
        if self._is_sharded():
            if any(weight.dtype != reference.dtype for weight, reference in pairs):
                self.reference.float()
            return
        for weight, reference in pairs:
            if weight.dtype != reference.dtype:
                reference.data = weight.data

    def take_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """Load weights. In training they become the reference too.

        For an evaluation, the reference is the one that they were trained against.
        """
        super().take_weights(stored, weights)
        if self.is_training_run or self.pretrained.lora:
            copy_weights(base_weights(self.reference), base_weights(self.model))
        if self.is_training_run:
            copy_weights(weights_of(self.reference), weights_of(self.model))
            self.reference_weights.is_kept, self.pretrained.is_reference = True, False
            return
        stored_reference = stored.skeleton.get("reference_weights", {})
        if stored_reference.keys() == weights_of(self.reference).keys():
            self.reference_weights.load_from(stored, "reference_weights")
