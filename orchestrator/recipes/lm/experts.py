"""A mixture of experts in place of the MLP. No token is dropped."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from .options import Shape

BALANCING_RATE = 1e-3


class Experts(nn.Module):
    """Gated MLPs, stacked along the first dimension."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.dim))
        self.up = nn.Parameter(torch.empty(shape.experts, shape.hidden, shape.dim))
        self.down = nn.Parameter(torch.empty(shape.experts, shape.dim, shape.hidden))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            bound = 1 / math.sqrt(weight.shape[-1])
            nn.init.uniform_(weight, -bound, bound)

    def forward(self, tokens: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """`tokens` are sorted by expert. An expert with none still runs, so that every weight has a gradient."""
        parts = zip(
            tokens.split(counts.tolist()),
            self.gate.unbind(),
            self.up.unbind(),
            self.down.unbind(),
            strict=True,
        )
        return torch.cat(
            [
                F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
                for x, gate, up, down in parts
            ]
        )


class Router(nn.Module):
    """Keeps the experts equally busy with a bias on its choice (Wang et al., arXiv 2408.15664).

    A balancing loss would depend on how the batch is split. The bias follows the counts of the whole batch.
    """

    bias: torch.Tensor

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.active = shape.active_experts
        self.weight = nn.Parameter(torch.empty(shape.experts, shape.dim))
        self.register_buffer("bias", torch.empty(shape.experts))
        self.load: torch.Tensor | int = 0
        """Tokens for each expert since the last update."""
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        nn.init.zeros_(self.bias)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each token's experts, their weights, and how many tokens each expert has."""
        scores = F.linear(x, self.weight).float().softmax(-1)
        chosen = (scores + self.bias).topk(self.active).indices
        counts = torch.zeros_like(self.bias, dtype=torch.long).scatter_add_(
            0, chosen.flatten(), torch.ones_like(chosen).flatten()
        )
        if self.training:
            self.load = (
                self.load + counts
            )  # Recomputation counts all twice, which changes no sign below.
        weights = scores.gather(-1, chosen)
        # A lone expert's weight would always be 1, and teach the router nothing.
        return (
            chosen,
            weights / weights.sum(-1, keepdim=True) if self.active > 1 else weights,
            counts,
        )

    def balance(self, load: torch.Tensor) -> None:
        self.bias += BALANCING_RATE * (load.sum() - load * len(load)).sign()
        self.load = 0


class Mixture(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.router, self.experts = Router(shape), Experts(shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        chosen, weights, counts = self.router(tokens)
        order = chosen.flatten().argsort(stable=True)
        # Each row is gathered once, so that the backward pass adds nothing in an order of its own.
        results = self.experts(tokens.repeat_interleave(chosen.shape[1], dim=0)[order], counts)[
            order.argsort()
        ]
        return (
            (results.unflatten(0, chosen.shape) * weights.unsqueeze(-1).to(results.dtype))
            .sum(1)
            .view(x.shape)
            .to(results.dtype)
        )
