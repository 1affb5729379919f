"""The `dpo` recipe: direct preference optimization (Rafailov et al., 2023) of a causal model."""

from typing import Any

import torch
from torch.nn.functional import logsigmoid

from orchestrator import Step
from orchestrator.recipes.hf.options import DpoOptions
from orchestrator.recipes.hf.reference import ReferenceTuner
from orchestrator.recipes.hf.samples import Layouts, Sample
from orchestrator.recipes.hf.solver import token_losses


class DPOSolver(ReferenceTuner):
    """Learns to prefer each record's chosen answer to its rejected one.

    An answer's reward is `beta` times its log-likelihood under the model less that under the
    reference, which is the model as this XP began.
    """

    options_class = DpoOptions
    sequences = 2

    @staticmethod
    def to_samples(layouts: Layouts, record: Any) -> list[Sample]:
        """Turn one record of a data file into its chosen text and its rejected text.

        For records of another shape, pass on a dict with "prompt", "chosen" and "rejected".
        """
        return layouts.preferred(record)

    def step(self, batch: dict[str, torch.Tensor]) -> Step:
        reference_losses = self.with_reference(lambda model: token_losses(model, batch).sum(1))
        rewards = self.options.beta * (reference_losses - token_losses(self.model, batch).sum(1))
        chosen, rejected = rewards.chunk(2)
        margins = chosen - rejected
        smoothing = self.options.label_smoothing
        losses = -(1 - smoothing) * logsigmoid(margins) - smoothing * logsigmoid(-margins)
        metrics = {
            "margin": margins,
            "accuracy": margins > 0,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        means = {name: values.float().mean() for name, values in metrics.items()}
        return Step(losses.sum(), len(margins), means)
