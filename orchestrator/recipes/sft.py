"""The `sft` recipe: supervised fine-tuning of a Hugging Face causal model, on the answers in its records."""

from typing import Any

import torch

from orchestrator.recipes.hf.samples import Layouts, Sample
from orchestrator.recipes.hf.solver import IGNORED, FineTuner, token_losses
from orchestrator.training.metrics import Step


class SFTSolver(FineTuner):
    """The loss is in nats per answer token, over all ranks and all steps of accumulation."""

    @staticmethod
    def to_samples(layouts: Layouts, record: Any) -> list[Sample]:
        """For records of another shape, hand on a dict such as {"prompt": ..., "completion": ...}."""
        return layouts.supervised(record)

    def step(self, batch: dict[str, torch.Tensor]) -> Step:
        tokens = (batch["labels"][:, 1:] != IGNORED).sum()
        return Step(token_losses(self.model, batch).sum(), tokens)
