"""A transformer's shape, and the parameters and FLOPs that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..errors import raise_all

MAX_SIZE = 1 << 24
MAX_LAYERS = 1024


def round_up(number: int, multiple: int) -> int:
    """Return the first multiple of `multiple` that isn't below `number`."""
    return number + -number % multiple


@dataclass(frozen=True)
class Model:
    """A transformer's sizes and features. The defaults are Llama's.

    `kv_heads=0` stands for `heads`, and `head_dim=0` for `hidden / heads`. A grid of trials stores
    these fields by name.
    """

    name: str = ""
    kind: Literal["decoder", "encoder", "encoder-decoder"] = "decoder"
    layers: int = 1
    """With an encoder and a decoder, the encoder's layers."""
    decoder_layers: int = 0
    hidden: int = 1
    heads: int = 1
    kv_heads: int = 0
    head_dim: int = 0
    ffn: int = 1
    """The width of the MLP, or of each expert."""
    gated: bool = True
    experts: int = 0
    active_experts: int = 0
    shared_ffn: int = 0
    """The width of an expert that every token passes, behind a gate of its own."""
    vocab: int = 1
    positions: int = 0
    """How many positions have a learned embedding."""
    token_types: int = 0
    position_buckets: int = 0
    """The size of T5's relative attention bias."""
    tied: bool = False
    norms: int = 2
    """How many norms a layer has."""
    norm_bias: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    def __post_init__(self) -> None:
        problems = []
        if self.depth > MAX_LAYERS:
            problems.append(
                f"{self.name} has {self.depth:,} layers, and the planner takes up to "
                f"{MAX_LAYERS:,}."
            )
        if not self.head_dim and self.hidden % self.heads:
            problems.append(
                f"{self.name} has a hidden size of {self.hidden}, which {self.heads} heads don't "
                "divide."
            )
        if self.heads % (self.kv_heads or 1):
            problems.append(
                f"{self.name} has {self.heads} heads, which {self.kv_heads} key-value heads don't "
                "divide."
            )
        if self.experts and not 0 < self.active_experts <= self.experts:
            problems.append(
                f"{self.name} gives each token {self.active_experts} of {self.experts} experts."
            )
        raise_all([f"{problem} Check its config." for problem in problems])
        object.__setattr__(self, "kv_heads", self.kv_heads or self.heads)
        object.__setattr__(self, "head_dim", self.head_dim or self.hidden // self.heads)

    @property
    def depth(self) -> int:
        return self.layers + self.decoder_layers

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def key_size(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def attentions(self) -> float:
        """How many attentions an average layer has. A decoder's also attends to the encoder."""
        return 1 + self.decoder_layers / self.depth

    @property
    def norm_size(self) -> int:
        return self.hidden * (1 + self.norm_bias)

    def _mlp(self, ffn: int) -> int:
        """Return the parameters of one MLP of this width."""
        biases = (1 + self.gated) * ffn + self.hidden if self.mlp_bias else 0
        return (2 + self.gated) * self.hidden * ffn + biases

    @cached_property
    def attention_parameters(self) -> int:
        projected = self.query_size + 2 * self.key_size
        biases = self.qkv_bias * projected + self.out_bias * self.hidden
        norms = 2 * self.head_dim if self.qk_norm else 0
        return self.hidden * (projected + self.query_size) + biases + norms

    @cached_property
    def expert_parameters(self) -> int:
        """The parameters of one layer's experts."""
        return self.experts * self._mlp(self.ffn)

    @cached_property
    def _layers_parameters(self) -> int:
        shared = self._mlp(self.shared_ffn) + self.hidden if self.shared_ffn else 0
        if self.experts:
            mlp = self.expert_parameters + self.experts * self.hidden + shared
        else:
            mlp = self._mlp(self.ffn)
        layer = self.attention_parameters + mlp + self.norms * self.norm_size
        cross_attention = self.attention_parameters + self.norm_size
        return self.depth * layer + self.decoder_layers * cross_attention

    @property
    def layer_parameters(self) -> float:
        """The parameters of an average layer, with its experts."""
        return self._layers_parameters / self.depth

    @property
    def embedding_parameters(self) -> int:
        return (self.vocab + self.positions + self.token_types) * self.hidden

    @property
    def head_parameters(self) -> int:
        """The parameters of the head and the last norm, even if the head is tied."""
        return self.vocab * self.hidden + self.norm_size

    @cached_property
    def parameters(self) -> int:
        """All parameters. An encoder has its pooler and no head, as BERT is published."""
        stacks = 2 if self.kind == "encoder-decoder" else 1
        if self.kind == "encoder":
            head = self.hidden * (self.hidden + 1)
        else:
            head = 0 if self.tied else self.hidden * self.vocab
        ends = stacks * (self.norm_size + self.position_buckets * self.heads)
        return self.embedding_parameters + self._layers_parameters + head + ends

    @property
    def active_parameters(self) -> int:
        """The parameters that one token uses."""
        idle_experts = max(0, self.experts - self.active_experts)
        return self.parameters - self.depth * idle_experts * self._mlp(self.ffn)

    @property
    def active_ffn(self) -> int:
        """The width of all the MLPs that a token passes in one layer."""
        return self.ffn * (self.active_experts if self.experts else 1) + self.shared_ffn

    def adapter_parameters(self, rank: int) -> float:
        """Return the parameters of LoRA on every linear map of an average layer."""
        attention = 4 * self.hidden + 2 * self.query_size + 2 * self.key_size
        mlp = (2 + self.gated) * (self.hidden + self.ffn) * (self.experts or 1)
        return rank * (self.attentions * attention + mlp)

    def attention_flops(self, seq_len: int) -> float:
        """Return a token's forward FLOPs in the attention of an average layer."""
        # A causal mask hides half the sequence. A decoder after an encoder also sees all of that.
        with_both = (self.layers + 1.5 * self.decoder_layers) / self.depth
        seen = {"decoder": 0.5, "encoder": 1, "encoder-decoder": with_both}[self.kind]
        return 4 * seq_len * self.query_size * seen

    def flops(self, seq_len: int, frozen: bool = False) -> float:
        """Return a token's FLOPs, forward and backward. `frozen` weights need no gradients."""
        projections = self.attentions * 2 * (self.query_size + self.key_size)
        mlp = (2 + self.gated) * self.active_ffn
        weights = self.hidden * (self.depth * (projections + mlp) + self.vocab)
        return (4 if frozen else 6) * weights + 3 * self.depth * self.attention_flops(seq_len)
