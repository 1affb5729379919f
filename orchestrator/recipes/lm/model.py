"""A decoder transformer like Llama's, with a gated MLP or a mixture of experts."""

import torch
from torch import nn
from torch.nn import functional as F

from ...errors import raise_all
from .experts import Mixture
from .options import Shape


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Apply rotary position embeddings: turn pairs of channels by their position's angles."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1).type_as(x)


class Attend(nn.Module):
    """Causal attention itself, in a module of its own so that context parallelism can wrap it."""

    def forward(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        # Repeated here because the memory-efficient kernel doesn't take grouped heads.
        group = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


class Attention(nn.Module):
    """Self-attention with rotary positions and grouped key-value heads."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.head_size = shape.dim // shape.heads
        self.query = nn.Linear(shape.dim, shape.dim, bias=False)
        self.key = nn.Linear(shape.dim, shape.kv_heads * self.head_size, bias=False)
        self.value = nn.Linear(shape.dim, shape.kv_heads * self.head_size, bias=False)
        self.out = nn.Linear(shape.dim, shape.dim, bias=False)
        self.attend = Attend()

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            layer(x).unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        return self.out(self.attend(query, key, value).transpose(1, 2).flatten(2))


class GatedMlp(nn.Module):
    """A SwiGLU feed-forward layer."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.gate = nn.Linear(shape.dim, shape.hidden, bias=False)
        self.up = nn.Linear(shape.dim, shape.hidden, bias=False)
        self.down = nn.Linear(shape.hidden, shape.dim, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """One layer: attention and then the MLP, each behind a norm and with a residual."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(shape.dim, eps=1e-6)
        self.attention = Attention(shape)
        self.mlp_norm = nn.RMSNorm(shape.dim, eps=1e-6)
        self.mlp = Mixture(shape) if shape.experts else GatedMlp(shape)
        self.dropout = nn.Dropout(shape.dropout)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), cos, sin))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Transformer(nn.Module):
    """The language model: an embedding, the blocks, a norm and the output head."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        raise_all(shape.problems())
        self.shape = shape
        self.embedding = nn.Embedding(shape.vocab, shape.dim)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.dim, eps=1e-6)
        self.head = nn.Linear(shape.dim, shape.vocab, bias=False)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        """Map (batch, length) bytes to the (batch, length, vocab) logits of the next byte."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device)
        pairs = self.shape.dim // self.shape.heads // 2
        frequencies = self.shape.rope_base ** (-torch.arange(pairs, device=tokens.device) / pairs)
        angles = positions[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))
