"""The `dpo` recipe: direct preference optimization of a Hugging Face causal model (Rafailov et al., 2023)."""

from typing import Any

import torch
from torch.nn.functional import logsigmoid

from orchestrator.recipes.hf.options import DpoOptions
from orchestrator.recipes.hf.reference import ReferenceTuner
from orchestrator.recipes.hf.samples import Layouts, Sample
from orchestrator.recipes.hf.solver import token_losses
from orchestrator.training.metrics import Step


class DPOSolver(ReferenceTuner):
    """An answer's reward is `beta` times how much likelier, in nats, the model finds it than the reference does."""

    options_class = DpoOptions
    sequences = 2

    @staticmethod
    def to_samples(layouts: Layouts, record: Any) -> list[Sample]:
        """For records of another shape, hand on a dict such as {"prompt": ..., "chosen": ..., "rejected": ...}."""
        return layouts.preferred(record)

    def step(self, batch: dict[str, torch.Tensor]) -> Step:
        reference = self.with_reference(lambda model: token_losses(model, batch).sum(1))
        chosen, rejected = (
            self.options.beta * (reference - token_losses(self.model, batch).sum(1))
        ).chunk(2)
        margins, doubt = chosen - rejected, self.options.label_smoothing
        losses = -(1 - doubt) * logsigmoid(margins) - doubt * logsigmoid(-margins)
        metrics = {
            "margin": margins,
            "accuracy": margins > 0,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        return Step(
            losses.sum(),
            len(margins),
            {name: values.float().mean() for name, values in metrics.items()},
        )
