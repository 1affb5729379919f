"""The config keys that the recipe reads."""

from dataclasses import dataclass
from typing import Annotated

from ...config.layout import Parallel
from ...errors import raise_all
from ...experiment.schema import Amount, Fraction, Natural, Positive

VOCABULARY = 256
Vocabulary = Annotated[
    int, f"a whole number, {VOCABULARY} or more", lambda value: value >= VOCABULARY
]


@dataclass
class Options:
    held_out: Fraction = 0.05
    prompt: str = "The "
    sample_bytes: Natural = 120
    temperature: Amount = 0.8
    random_tokens: bool = False


@dataclass
class Sources:
    train: list[str] | str | None = None
    valid: list[str] | str | None = None
    evaluate: list[str] | str | None = None

    def by_split(self) -> dict[str, list[str]]:
        return {
            split: [one] if isinstance(one, str) else one
            for split, one in vars(self).items()
            if one is not None
        }


@dataclass
class Shape:
    dim: Positive = 64
    layers: Positive = 2
    heads: Positive = 4
    kv_heads: Positive = 2
    hidden: Positive = 176
    context: Positive = 64
    dropout: Fraction = 0.0
    rope_base: Amount = 10_000.0
    vocab: Vocabulary = VOCABULARY
    experts: Natural = 0
    active_experts: Positive = 2

    def problems(self) -> list[str]:
        problems = []
        if self.dim % (2 * self.heads):
            problems.append(
                f"model.dim={self.dim} must be an even multiple of model.heads={self.heads}."
            )
        if self.heads % self.kv_heads:
            problems.append(
                f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}."
            )
        if 0 < self.experts < self.active_experts:
            problems.append(
                f"model.active_experts={self.active_experts} can't exceed model.experts={self.experts}."
            )
        return problems

    def layout_problems(self, layout: Parallel) -> list[str]:
        problems = layout.layer_problems(self.layers, "the model")
        for key in ("kv_heads", "hidden", "vocab"):
            problems += layout.must_divide(getattr(self, key), f"model.{key}", "tp")
        for key in ("heads", "context"):
            problems += layout.must_divide(getattr(self, key), f"model.{key}", "tp", "cp")
        if layout.ep > 1 and not self.experts:
            problems.append(
                f"parallel.ep={layout.ep} needs experts, and model.experts is 0. Use model=moe, or set it."
            )
        return problems + layout.must_divide(self.experts, "model.experts", "ep")

    def check(self) -> None:
        raise_all(self.problems())
