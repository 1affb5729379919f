"""The config keys that the recipe reads."""

from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

from ...config.layout import Parallel
from ...experiment import schema
from ...experiment.config import resolved
from ...experiment.schema import Amount, Fraction, Natural, Positive

T = TypeVar("T")

VOCABULARY = 256
"""The tokens are bytes. A larger `model.vocab` only adds rows, to time a realistic model."""
Vocabulary = Annotated[
    int, f"a whole number, {VOCABULARY} or more", lambda value: value >= VOCABULARY
]


def read_section(cfg: Any, key: str, kind: type[T]) -> T:
    """Return a top-level section of the config as the dataclass `kind`, with its values checked."""
    return schema.load(kind, resolved(cfg, key), f"{key}.")


@dataclass
class Options:
    """The keys under `solver`."""

    held_out: Fraction = 0.05
    prompt: str = "The "
    sample_bytes: Natural = 120
    temperature: Amount = 0.8
    random_tokens: bool = False


@dataclass
class Sources:
    """The keys under `datasource`."""

    train: list[str] | str | None = None
    valid: list[str] | str | None = None
    evaluate: list[str] | str | None = None

    def by_split(self) -> dict[str, list[str]]:
        """Return the paths of each split that is set."""
        return {
            split: [paths] if isinstance(paths, str) else paths
            for split, paths in vars(self).items()
            if paths is not None
        }


@dataclass
class Shape:
    """The keys under `model`: the sizes of the transformer."""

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
        """Return why no transformer has these sizes."""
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
                f"model.active_experts={self.active_experts} can't exceed "
                f"model.experts={self.experts}."
            )
        return problems

    def layout_problems(self, layout: Parallel) -> list[str]:
        """Return why a transformer of these sizes can't be split in this way."""
        problems = layout.layer_problems(self.layers, "the model")
        for key in ("kv_heads", "hidden", "vocab"):
            problems += layout.must_divide(getattr(self, key), f"model.{key}", "tp")
        for key in ("heads", "context"):
            problems += layout.must_divide(getattr(self, key), f"model.{key}", "tp", "cp")
        if layout.ep > 1 and not self.experts:
            problems.append(
                f"parallel.ep={layout.ep} needs experts, and model.experts is 0. "
                "Use model=moe, or set it."
            )
        return problems + layout.must_divide(self.experts, "model.experts", "ep")
