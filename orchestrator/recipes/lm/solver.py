"""The `lm` recipe: a decoder transformer trained on the bytes of text files."""

from functools import cached_property
from typing import Any

import torch
from torch.nn import functional as F

# Absolute, so that a copy of this file runs anywhere.
from orchestrator.experiment import schema
from orchestrator.experiment.config import resolved
from orchestrator.recipes.lm.corpus import Corpus, require_windows, spans_of
from orchestrator.recipes.lm.model import Transformer
from orchestrator.recipes.lm.options import Options, Shape, Sources
from orchestrator.recipes.lm.text import Windows
from orchestrator.training.metrics import Step
from orchestrator.training.solver import Solver


class LMSolver(Solver):
    """Predicts the next byte. The loss is in nats per byte."""

    @cached_property
    def options(self) -> Options:
        return schema.load(Options, resolved(self.cfg, "solver"), "solver.")

    @cached_property
    def shape(self) -> Shape:
        return schema.load(Shape, resolved(self.cfg, "model"), "model.")

    def build_model(self) -> Transformer:
        return Transformer(self.shape)

    def build_datasets(self) -> dict[str, Windows]:
        sources, context = schema.load(Sources, resolved(self.cfg, "datasource"), "datasource."), self.shape.context
        corpora = {
            split: Corpus.of_files(list(map(self.data_path, given)), f"datasource.{split}")
            for split, given in sources.by_split().items()
        }
        spans = spans_of(corpora, context, self.options.held_out)
        for split, span in spans.items():
            require_windows(split, span, context, self.settings.dataset)
        return {split: Windows(corpus, context, start, stop) for split, (corpus, start, stop) in spans.items()}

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
