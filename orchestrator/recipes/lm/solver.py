from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional as F

from ...errors import UsageError
from ...experiment import schema
from ...experiment.config import resolved
from ...training.metrics import Step
from ...training.solver import Solver
from .model import Shape, Transformer
from .text import Corpus, Windows


@dataclass
class _Options:
    held_out: schema.Fraction = 0.05
    prompt: str = "The "
    sample_bytes: schema.Natural = 120
    temperature: schema.Amount = 0.8


@dataclass
class _Sources:
    train: list[str] | str | None = None
    valid: list[str] | str | None = None
    evaluate: list[str] | str | None = None


class LMSolver(Solver):
    """Predicts the next byte. The loss is in nats per byte."""

    @cached_property
    def options(self) -> _Options:
        return schema.load(_Options, resolved(self.cfg, "solver"), "solver.")

    @cached_property
    def shape(self) -> Shape:
        return schema.load(Shape, resolved(self.cfg, "model"), "model.")

    def build_model(self) -> Transformer:
        return Transformer(self.shape)

    def build_datasets(self) -> dict[str, Windows]:
        sources, context = schema.load(_Sources, resolved(self.cfg, "datasource"), "datasource."), self.shape.context
        corpora = {
            split: Corpus.of_files(
                list(map(self.data_path, [given] if isinstance(given, str) else given)), f"datasource.{split}"
            )
            for split, given in vars(sources).items()
            if given is not None
        }
        train = corpora["train"] = corpora["train"] if "train" in corpora else Corpus.python_reference()
        datasets = {split: Windows(corpus, context) for split, corpus in corpora.items()}
        if "valid" not in corpora and self.options.held_out:
            cut = max(0, len(train) - max(context + 1, int(len(train) * self.options.held_out)))
            datasets |= {"train": Windows(train, context, stop=cut), "valid": Windows(train, context, start=cut)}
        for split, dataset in datasets.items():
            needed = self.settings.dataset.batch_size_of(split) if split == "train" else 1
            if len(dataset) < needed:
                raise UsageError(
                    f"The {split} text gives {len(dataset)} windows of model.context={context} bytes, "
                    f"and needs {needed}. Give more text, or lower model.context or dataset.batch_size."
                )
        return datasets

    def step(self, batch: torch.Tensor) -> Step:
        targets = batch[:, 1:].flatten()
        logits = self.model(batch[:, :-1]).flatten(0, 1)
        return Step(F.cross_entropy(logits.float(), targets, reduction="sum"), len(targets))

    @torch.no_grad()
    def sample(self, prompt: str = "", size: int | None = None, temperature: float | None = None) -> str:
        """The prompt, continued by `size` bytes."""
        temperature = self.options.temperature if temperature is None else temperature
        tokens = torch.tensor([list(prompt.encode() or b"\n")], device=self.device)
        for _ in range(self.options.sample_bytes if size is None else size):
            logits = self.model(tokens[:, -self.shape.context :])[:, -1].float().nan_to_num()
            chosen = (
                torch.multinomial((logits / temperature).softmax(-1), 1) if temperature else logits.argmax(-1, True)
            )
            tokens = torch.cat([tokens, chosen], dim=1)
        return bytes(tokens[0].tolist()).decode(errors="replace")

    def generate(self) -> dict[str, Any]:
        text = self.sample(self.options.prompt)
        self.logger.info("Sample: %r", text)
        self.log_text("generate", "sample", text)
        return {}
