"""A small classifier. Replace the model, the data and the step with your own."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

from orchestrator import Solver, Step

ARMS = 3


def spiral(size: int) -> TensorDataset:
    """Points on the arms of a spiral, each labelled with its arm."""
    arm, radius = torch.randint(ARMS, (size,)), torch.rand(size)
    angle = 2 * torch.pi * (arm / ARMS + radius) + 0.25 * torch.randn(size)
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm)


class MySolver(Solver):
    def build_model(self) -> nn.Module:
        width = self.cfg.model.width
        return nn.Sequential(
            nn.Linear(2, width),
            nn.GELU(),
            nn.Linear(width, width),
            nn.GELU(),
            nn.Linear(width, ARMS),
        )

    def build_datasets(self) -> dict[str, TensorDataset]:
        # Any dataset with __len__ and __getitem__ will do.
        # For files, see self.cfg.datasource.train.
        return {"train": spiral(4000), "valid": spiral(500)}

    def step(self, batch: list[torch.Tensor]) -> Step:
        points, arms = batch
        logits = self.model(points)
        loss = nn.functional.cross_entropy(logits, arms)
        accuracy = (logits.argmax(dim=1) == arms).float().mean()
        # The weight says how many samples the means are over, so that orch can combine ranks
        # and batches.
        return Step.mean(loss, weight=len(arms), metrics={"accuracy": accuracy})
