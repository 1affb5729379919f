"""A transformer's shape, and the parameters and FLOPs that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

from ..errors import raise_all

MAX_SIZE, MAX_LAYERS = 1 << 24, 1024
Size = Annotated[int, f"a whole number from 1 to {MAX_SIZE:,}", lambda value: 0 < value <= MAX_SIZE]
SizeOrNone = Annotated[
    int, f"a whole number from 0 to {MAX_SIZE:,}", lambda value: 0 <= value <= MAX_SIZE
]


@dataclass(frozen=True)
class Model:
    """The defaults are Llama's. In `kv_heads` and `head_dim`, 0 stands for `heads` and for `hidden / heads`."""

    name: str = ""
    kind: Literal["decoder", "encoder", "encoder-decoder"] = "decoder"
    layers: Size = 1
    """With an encoder and a decoder, the encoder's."""
    decoder_layers: SizeOrNone = 0
    hidden: Size = 1
    heads: Size = 1
    kv_heads: SizeOrNone = 0
    head_dim: SizeOrNone = 0
    ffn: Size = 1
    """Of each expert, if there are any."""
    gated: bool = True
    experts: SizeOrNone = 0
    active_experts: SizeOrNone = 0
    shared_ffn: SizeOrNone = 0
    """Of an expert that every token passes, behind a gate of its own."""
    vocab: Size = 1
    positions: SizeOrNone = 0
    """How many have a learned embedding."""
    token_types: SizeOrNone = 0
    position_buckets: SizeOrNone = 0
    """Of T5's relative attention bias."""
    tied: bool = False
    norms: Size = 2
    """In each layer."""
    norm_bias: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False

    def __post_init__(self) -> None:
        problems = []
        if self.depth > MAX_LAYERS:
            problems.append(
                f"{self.name} has {self.depth:,} layers, and the planner takes up to {MAX_LAYERS:,}."
            )
        if not self.head_dim and self.hidden % self.heads:
            problems.append(
                f"{self.name} has a hidden size of {self.hidden}, which {self.heads} heads don't divide."
            )
        if self.heads % (self.kv_heads or 1):
            problems.append(
                f"{self.name} has {self.heads} heads, which {self.kv_heads} key-value heads don't divide."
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
        """In an average layer. A decoder's layers also attend to the encoder."""
        return 1 + self.decoder_layers / self.depth

    @property
    def norm_size(self) -> int:
        return self.hidden * (1 + self.norm_bias)

    def _mlp(self, ffn: int) -> int:
        return (2 + self.gated) * self.hidden * ffn + self.mlp_bias * (
            (1 + self.gated) * ffn + self.hidden
        )

    @cached_property
    def attention_parameters(self) -> int:
        projected = self.query_size + 2 * self.key_size
        biases = self.qkv_bias * projected + self.out_bias * self.hidden
        return (
            self.hidden * (projected + self.query_size) + biases + self.qk_norm * 2 * self.head_dim
        )

    @cached_property
    def expert_parameters(self) -> int:
        """Of one layer."""
        return self.experts * self._mlp(self.ffn)

    @cached_property
    def _layers_parameters(self) -> int:
        shared = self._mlp(self.shared_ffn) + self.hidden if self.shared_ffn else 0
        mlp = (
            self.expert_parameters + self.experts * self.hidden + shared
            if self.experts
            else self._mlp(self.ffn)
        )
        each = self.attention_parameters + mlp + self.norms * self.norm_size
        return self.depth * each + self.decoder_layers * (
            self.attention_parameters + self.norm_size
        )

    @property
    def layer_parameters(self) -> float:
        """Of an average layer, with its experts."""
        return self._layers_parameters / self.depth

    @property
    def embedding_parameters(self) -> int:
        return (self.vocab + self.positions + self.token_types) * self.hidden

    @property
    def head_parameters(self) -> int:
        """With the last norm, and whether or not they are the embedding's."""
        return self.vocab * self.hidden + self.norm_size

    @cached_property
    def parameters(self) -> int:
        """An encoder is counted with its pooler and without a head, as BERT is published."""
        stacks = 1 + (self.kind == "encoder-decoder")
        head = self.hidden * (
            self.hidden + 1 if self.kind == "encoder" else 0 if self.tied else self.vocab
        )
        ends = stacks * (self.norm_size + self.position_buckets * self.heads)
        return self.embedding_parameters + self._layers_parameters + head + ends

    @property
    def active_parameters(self) -> int:
        """Those that one token uses."""
        return self.parameters - self.depth * max(
            0, self.experts - self.active_experts
        ) * self._mlp(self.ffn)

    @property
    def active_ffn(self) -> int:
        return self.ffn * (self.active_experts if self.experts else 1) + self.shared_ffn

    def adapter_parameters(self, rank: int) -> float:
        """Of LoRA on every linear map of an average layer."""
        attention = 4 * self.hidden + 2 * self.query_size + 2 * self.key_size
        return rank * (
            self.attentions * attention
            + (2 + self.gated) * (self.hidden + self.ffn) * (self.experts or 1)
        )

    def attention_flops(self, seq_len: int) -> float:
        """Of one token's scores and their sum, forward, in an average layer. A causal mask spares half."""
        seen = {"decoder": 0.5, "encoder": 1}.get(self.kind) or (
            self.layers + 1.5 * self.decoder_layers
        ) / self.depth
        return 4 * seq_len * self.query_size * seen

    def flops(self, seq_len: int, frozen: bool = False) -> float:
        """Of one token, forward and backward, without recomputation. `frozen` weights need no gradients."""
        projections = self.attentions * 2 * (self.query_size + self.key_size)
        weights = self.hidden * (
            self.depth * (projections + (2 + self.gated) * self.active_ffn) + self.vocab
        )
        return (4 if frozen else 6) * weights + 3 * self.depth * self.attention_flops(seq_len)
