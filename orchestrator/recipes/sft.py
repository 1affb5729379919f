"""The `sft` recipe: supervised fine-tuning of a Hugging Face causal language model."""

from typing import Any

import torch

from orchestrator import Step
from orchestrator.recipes.hf.samples import Layouts, Sample
from orchestrator.recipes.hf.solver import IGNORED, FineTuner, token_losses


class SFTSolver(FineTuner):
    """Learns the answers in its records. The loss is in nats per answer token."""

    @staticmethod
    def to_samples(layouts: Layouts, record: Any) -> list[Sample]:
        """Turn one record of a data file into the texts to learn.

        For records of another shape, pass on a dict such as {"prompt": ..., "completion": ...}.
        """
        return layouts.supervised(record)

    def step(self, batch: dict[str, torch.Tensor]) -> Step:
        tokens = (batch["labels"][:, 1:] != IGNORED).sum()
        return Step(token_losses(self.model, batch).sum(), tokens)
