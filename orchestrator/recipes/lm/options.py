"""The config keys that the recipe reads."""

from dataclasses import dataclass

from ...errors import raise_all
from ...experiment.schema import Amount, Fraction, Natural, Positive


@dataclass
class Options:
    held_out: Fraction = 0.05
    prompt: str = "The "
    sample_bytes: Natural = 120
    temperature: Amount = 0.8


@dataclass
class Sources:
    train: list[str] | str | None = None
    valid: list[str] | str | None = None
    evaluate: list[str] | str | None = None

    def by_split(self) -> dict[str, list[str]]:
        return {split: [one] if isinstance(one, str) else one for split, one in vars(self).items() if one is not None}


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

    def problems(self) -> list[str]:
        problems = []
        if self.dim % (2 * self.heads):
            problems.append(f"model.dim={self.dim} must be an even multiple of model.heads={self.heads}.")
        if self.heads % self.kv_heads:
            problems.append(f"model.heads={self.heads} must be a multiple of model.kv_heads={self.kv_heads}.")
        return problems

    def check(self) -> None:
        raise_all(self.problems())
