"""The config keys of the fine-tuning recipes."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from ...experiment.schema import Amount, Fraction, Natural, Positive

Name = Annotated[
    str, "the name of a model on the hub, or a folder", lambda value: bool(value.strip())
]
Length = Annotated[int, "a whole number above 1", lambda value: value > 1]
Targets = Annotated[list[str] | str, "all-linear, or a list of module names", bool]
Scale = Annotated[float, "a number above 0", lambda value: 0 < value < float("inf")]
Smoothing = Annotated[
    float, "a number from 0 up to, but not including, 0.5", lambda value: 0 <= value < 0.5
]


@dataclass
class Lora:
    """The keys under `model.lora`."""

    use: bool = True
    rank: Positive = 16
    alpha: Scale = 32
    dropout: Fraction = 0.0
    targets: Targets = "all-linear"


@dataclass
class ModelOptions:
    """The keys under `model`."""

    name: Name = ""
    revision: str | None = None
    trust_remote_code: bool = False
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    activation_checkpointing: bool = False
    lora: Lora = field(default_factory=Lora)


@dataclass
class TuningOptions:
    """The keys under `solver`. docs/fine-tuning.md explains them."""

    format: Literal["auto", "text", "completion", "instruction", "chat"] = "auto"
    fields: dict[str, str | None] = field(default_factory=dict)
    ignore: list[str] = field(default_factory=list)
    max_length: Length = 1024
    too_long: Literal["truncate", "drop", "error"] = "truncate"
    chat_template: str | None = None
    held_out: Fraction = 0.05
    max_new_tokens: Positive = 64
    temperature: Amount = 0.0


@dataclass
class DpoOptions(TuningOptions):
    """The keys under `solver` in the `dpo` recipe."""

    format: Literal["auto", "completion", "instruction", "chat"] = "auto"
    beta: Scale = 0.1
    label_smoothing: Smoothing = 0.0


@dataclass
class DataSources:
    """The keys under `datasource`."""

    train: list[str] | str | None = None
    valid: list[str] | str | None = None
    evaluate: list[str] | str | None = None

    def given(self) -> dict[str, list[str]]:
        """Return the paths of each split that is set."""
        return {
            split: [paths] if isinstance(paths, str) else paths
            for split, paths in vars(self).items()
            if paths
        }


def held_out_count(records: Natural, share: float) -> int:
    """Return how many records validate: at least one, but never all."""
    return min(records - 1, max(1, round(records * share))) if share and records else 0
