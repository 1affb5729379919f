"""The `lm` recipe: a decoder transformer trained on the bytes of text files."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional as F

# Absolute, so that a copy of this file runs anywhere.
from orchestrator.errors import UsageError, raise_all
from orchestrator.experiment import schema
from orchestrator.experiment.config import resolved
from orchestrator.recipes.lm.corpus import Corpus, require_windows, spans_of
from orchestrator.recipes.lm.experts import Router
from orchestrator.recipes.lm.model import Transformer
from orchestrator.recipes.lm.options import VOCABULARY, Options, Shape, Sources
from orchestrator.recipes.lm.parallelism import parallelism_of
from orchestrator.recipes.lm.text import Noise, Windows
from orchestrator.text import shorten
from orchestrator.training.metrics import Step
from orchestrator.training.modes.defaults import export_with_any_batch
from orchestrator.training.parallel.declaration import Parallelism
from orchestrator.training.randomness import derive
from orchestrator.training.solver import Solver


class LMSolver(Solver):
    """Predicts the next byte. The loss is in nats per byte."""

    _predicted = 0

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        if self.optimizer and any(isinstance(module, Router) for module in self.model.modules()):
            self.optimizer.register_step_post_hook(lambda *_: self._balance_experts())

    @cached_property
    def options(self) -> Options:
        return schema.load(Options, resolved(self.cfg, "solver"), "solver.")

    @cached_property
    def shape(self) -> Shape:
        return schema.load(Shape, resolved(self.cfg, "model"), "model.")

    def build_model(self) -> Transformer:
        return Transformer(self.shape)

    def declare_parallelism(self) -> Parallelism:
        layout = self.runtime.mesh.layout
        raise_all(self.shape.layout_problems(layout))
        return parallelism_of(self.shape, with_tensor_plan=layout.tp > 1)

    def _balance_experts(self) -> None:
        routers = [module for module in self.model.modules() if isinstance(module, Router)]
        loads = torch.stack([torch.as_tensor(router.load) for router in routers])
        self.runtime.mesh.sum_in_stage(loads)
        for router, load in zip(routers, loads, strict=True):
            router.balance(load)

    def build_datasets(self) -> dict[str, Any]:
        if self.options.random_tokens:
            return {"train": Noise(self.shape.vocab, self.shape.context)}
        sources, context = (
            schema.load(Sources, resolved(self.cfg, "datasource"), "datasource."),
            self.shape.context,
        )
        paths = sources.by_split()
        wanted = self.needed_splits or {"train", "valid", "evaluate"}
        if (
            "train" not in wanted and wanted & paths.keys()
        ):  # Else the validation text is the training text's end.
            paths = {split: given for split, given in paths.items() if split in wanted}
            wanted = set(paths)
        corpora = {
            split: Corpus.of_files(list(map(self.data_path, given)), f"datasource.{split}")
            for split, given in paths.items()
        }
        spans = spans_of(corpora, context, self.options.held_out)
        spans = {split: span for split, span in spans.items() if split in wanted}
        for split, span in spans.items():
            require_windows(split, span, context, self.settings.dataset)
        return {
            split: Windows(corpus, context, start, stop)
            for split, (corpus, start, stop) in spans.items()
        }

    def _logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """For this rank's part of the sequence, which is all of it without context parallelism."""
        mesh = self.runtime.mesh
        if mesh.layout.cp == 1:
            return self.model(tokens)
        return self.model(
            mesh.cut(tokens), mesh.cut(torch.arange(tokens.shape[1], device=tokens.device), 0)
        )

    def step(self, batch: torch.Tensor) -> Step:
        targets = self.runtime.mesh.cut(batch[:, 1:]).flatten()
        logits = self._logits(batch[:, :-1]).flatten(0, 1)
        return Step(F.cross_entropy(logits.float(), targets, reduction="sum"), len(targets))

    @torch.no_grad()
    def sample(
        self, prompt: str = "", size: int | None = None, temperature: float | None = None
    ) -> str:
        """The prompt, continued by `size` bytes."""
        temperature = self.options.temperature if temperature is None else temperature
        mesh = self.runtime.mesh
        tokens = torch.tensor([list(prompt.encode() or b"\n")], device=self.device)
        for _ in range(self.options.sample_bytes if size is None else size):
            window = tokens[:, -self.shape.context :]
            padded = F.pad(window, (0, -window.shape[1] % (mesh.layout.tp * mesh.layout.cp)))
            logits = (
                mesh.join(self._logits(padded))[:, window.shape[1] - 1, :VOCABULARY]
                .float()
                .nan_to_num()
            )
            chosen = (
                torch.multinomial((logits / temperature).softmax(-1), 1)
                if temperature
                else logits.argmax(-1, True)
            )
            tokens = torch.cat([tokens, chosen], dim=1)
        return bytes(tokens[0].tolist()).decode(errors="replace")

    def _prompt(self, given: Any) -> bytes:
        """No more than the model sees."""
        if isinstance(given, Path):
            corpus = Corpus.of_files([given], "--input")
            size = min(len(corpus), self.shape.context)
            return corpus.read(len(corpus) - size, size)
        text = given.get("prompt", given.get("text")) if isinstance(given, dict) else given
        if not isinstance(text, str):
            raise UsageError(
                f"The input {shorten(repr(given))} is not a text, or a record with a prompt or a text."
            )
        return text.encode(errors="replace")[-self.shape.context :]

    def predict_batch(self, inputs: list[Any]) -> list[Any]:
        """`solver.sample_bytes` more bytes for each. Each input draws its own random numbers, whatever its batch."""
        rows, temperature = (
            [list(self._prompt(one) or b"\n") for one in inputs],
            self.options.temperature,
        )
        starts = list(map(len, rows))
        seeds = [
            derive(self.settings.seed, "predict", self._predicted + place)
            for place in range(len(rows))
        ]
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        self._predicted += len(rows)
        for _ in range(self.options.sample_bytes):
            windows = [torch.tensor(row[-self.shape.context :]) for row in rows]
            # The padding comes last, where causal attention hides it.
            logits = self.model(
                torch.nn.utils.rnn.pad_sequence(windows, batch_first=True).to(self.device)
            )
            last = (
                logits[range(len(rows)), [len(window) - 1 for window in windows], :VOCABULARY]
                .float()
                .nan_to_num()
                .cpu()
            )
            for row, scores, generator in zip(rows, last, generators, strict=True):
                if temperature:
                    row.append(
                        int(
                            torch.multinomial(
                                (scores / temperature).softmax(-1), 1, generator=generator
                            )
                        )
                    )
                else:
                    row.append(int(scores.argmax()))
        return [
            bytes(row[start:]).decode(errors="replace")
            for row, start in zip(rows, starts, strict=True)
        ]

    def export_program(self) -> torch.export.ExportedProgram:
        """From (batch, length) bytes to their logits, for any batch and length. It needs no data."""
        tokens = torch.zeros(2, max(2, self.shape.context), dtype=torch.long, device=self.device)
        return export_with_any_batch(self.model, (tokens,), {}, axes=2)

    def generate(self) -> dict[str, Any]:
        text = self.sample(self.options.prompt)
        self.logger.info("Sample: %r", text)
        self.log_text("generate", "sample", text)
        return {}
