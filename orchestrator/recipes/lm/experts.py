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
        """Run each expert on its tokens, which are sorted by expert, with `counts` for each.

        An expert without tokens still runs, so that every weight has a gradient.
        """
        groups = tokens.split(counts.tolist())
        outputs = [
            F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
            for x, gate, up, down in zip(
                groups, self.gate.unbind(), self.up.unbind(), self.down.unbind(), strict=True
            )
        ]
        return torch.cat(outputs)


class Router(nn.Module):
    """Chooses each token's experts, with a bias that keeps them equally busy (arXiv 2408.15664).

    The bias follows the whole batch's counts. A balancing loss would depend on how it is split.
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
        """Return each token's experts, their weights, and the number of tokens of each expert."""
        scores = F.linear(x, self.weight).float().softmax(-1)
        chosen = (scores + self.bias).topk(self.active).indices
        counts = torch.zeros_like(self.bias, dtype=torch.long)
        counts.scatter_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
        if self.training:
            # Recomputation counts all tokens twice, which changes no sign in `balance`.
            self.load = self.load + counts
        weights = scores.gather(-1, chosen)
        if self.active > 1:  # A lone expert's weight would be 1, and teach the router nothing.
            weights = weights / weights.sum(-1, keepdim=True)
        return chosen, weights, counts

    def balance(self, load: torch.Tensor) -> None:
        """Raise the bias of the experts with less than the mean `load`, and lower the others'."""
        self.bias += BALANCING_RATE * (load.sum() - load * len(load)).sign()
        self.load = 0


class Mixture(nn.Module):
    """Sends each token to its experts, and gives the weighted sum of their outputs."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.router = Router(shape)
        self.experts = Experts(shape)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.flatten(0, -2)
        chosen, weights, counts = self.router(tokens)
        by_expert = chosen.flatten().argsort(stable=True)
        # Each row is gathered once, so that the backward pass sums in no order of its own.
        routed = tokens.repeat_interleave(chosen.shape[1], dim=0)[by_expert]
        outputs = self.experts(routed, counts)[by_expert.argsort()]
        weighted = outputs.unflatten(0, chosen.shape) * weights.unsqueeze(-1).to(outputs.dtype)
        return weighted.sum(1).view(x.shape).to(outputs.dtype)
