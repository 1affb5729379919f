"""The `lm` recipe: a decoder transformer trained on the bytes of text files."""

from functools import cached_property
from typing import Any

import torch
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

# Absolute and public, so that a copy of this file runs anywhere, and after an upgrade of orch.
from orchestrator import Parallelism, Solver, Step
from orchestrator.errors import raise_all
from orchestrator.recipes.lm.corpus import Corpus, require_windows, spans_of
from orchestrator.recipes.lm.experts import Router
from orchestrator.recipes.lm.inference import export_with_any_length, input_generator, prompt_bytes
from orchestrator.recipes.lm.model import Transformer
from orchestrator.recipes.lm.options import VOCABULARY, Options, Shape, Sources, read_section
from orchestrator.recipes.lm.parallelism import parallelism_of
from orchestrator.recipes.lm.text import Noise, Windows


def choose_byte(
    logits: torch.Tensor, temperature: float, generator: torch.Generator | None = None
) -> int:
    """Draw a byte from one position's logits. At temperature 0 it is the likeliest."""
    scores = logits[:VOCABULARY].float().nan_to_num()
    if not temperature:
        return int(scores.argmax())
    return int(torch.multinomial((scores / temperature).softmax(-1), 1, generator=generator))


class LMSolver(Solver):
    """Predicts the next byte. The loss is in nats per byte."""

    _inputs_predicted = 0

    def __init__(self, cfg: Any) -> None:
        super().__init__(cfg)
        if self.optimizer and self._routers():
            self.optimizer.register_step_post_hook(lambda *_: self._balance_experts())

    @cached_property
    def options(self) -> Options:
        """The settings under `solver`."""
        return read_section(self.cfg, "solver", Options)

    @cached_property
    def shape(self) -> Shape:
        """The settings under `model`."""
        return read_section(self.cfg, "model", Shape)

    def build_model(self) -> Transformer:
        return Transformer(self.shape)

    def declare_parallelism(self) -> Parallelism:
        layout = self.runtime.mesh.layout
        raise_all(self.shape.layout_problems(layout))
        return parallelism_of(self.shape, with_tensor_plan=layout.tp > 1)

    def _routers(self) -> list[Router]:
        return [module for module in self.model.modules() if isinstance(module, Router)]

    def _balance_experts(self) -> None:
        """Move each router's bias against its experts' load, summed over the ranks."""
        routers = self._routers()
        loads = torch.stack([torch.as_tensor(router.load) for router in routers])
        self.runtime.mesh.sum_in_stage(loads)
        for router, load in zip(routers, loads, strict=True):
            router.balance(load)

    def build_datasets(self) -> dict[str, Any]:
        """Cut each split's text into windows. The end of the training text may validate."""
        context = self.shape.context
        if self.options.random_tokens:
            return {"train": Noise(self.shape.vocab, context)}
        sources = read_section(self.cfg, "datasource", Sources).by_split()
        needed = self.needed_splits or {"train", "valid", "evaluate"}
        if "train" not in needed and needed & sources.keys():  # The training text can stay unread.
            sources = {split: paths for split, paths in sources.items() if split in needed}
            needed = set(sources)
        corpora = {
            split: Corpus.of_files([self.data_path(path) for path in paths], f"datasource.{split}")
            for split, paths in sources.items()
        }
        datasets = {}
        for split, span in spans_of(corpora, context, self.options.held_out).items():
            if split in needed:
                require_windows(split, span, context, self.settings.dataset)
                datasets[split] = Windows(span.corpus, context, span.start, span.stop)
        return datasets

    def _logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """Run the model on this rank's part of the sequence, which is all of it without `cp`."""
        mesh = self.runtime.mesh
        if mesh.layout.cp == 1:
            return self.model(tokens)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.model(mesh.cut(tokens), mesh.cut(positions, 0))

    def step(self, batch: torch.Tensor) -> Step:
        targets = self.runtime.mesh.cut(batch[:, 1:]).flatten()
        logits = self._logits(batch[:, :-1]).flatten(0, 1)
        return Step(F.cross_entropy(logits.float(), targets, reduction="sum"), len(targets))

    @torch.no_grad()
    def sample(
        self, prompt: str = "", size: int | None = None, temperature: float | None = None
    ) -> str:
        """Return the prompt with what the model writes after it.

        Args:
            prompt: The text to continue.
            size: How many bytes to add. By default, `solver.sample_bytes`.
            temperature: 0 takes the likeliest byte each time. By default, `solver.temperature`.
        """
        size = self.options.sample_bytes if size is None else size
        temperature = self.options.temperature if temperature is None else temperature
        mesh = self.runtime.mesh
        text = list(prompt.encode() or b"\n")
        for _ in range(size):
            window = text[-self.shape.context :]
            padding = [0] * (-len(window) % (mesh.layout.tp * mesh.layout.cp))  # To split evenly.
            logits = mesh.join(self._logits(torch.tensor([window + padding], device=self.device)))
            text.append(choose_byte(logits[0, len(window) - 1], temperature))
        return bytes(text).decode(errors="replace")

    def predict_batch(self, inputs: list[Any]) -> list[Any]:
        """Return the `solver.sample_bytes` bytes that the model writes after each input."""
        context, size = self.shape.context, self.options.sample_bytes
        texts = [list(prompt_bytes(given, context) or b"\n") for given in inputs]
        first = self._inputs_predicted
        generators = [input_generator(self.settings.seed, first + i) for i in range(len(inputs))]
        self._inputs_predicted += len(inputs)
        for _ in range(size):
            windows = [torch.tensor(text[-context:]) for text in texts]
            # The padding comes last, where causal attention hides it.
            logits = self.model(pad_sequence(windows, batch_first=True).to(self.device))
            last_logits = logits[range(len(texts)), [len(window) - 1 for window in windows]].cpu()
            for text, scores, generator in zip(texts, last_logits, generators, strict=True):
                text.append(choose_byte(scores, self.options.temperature, generator))
        return [bytes(text[len(text) - size :]).decode(errors="replace") for text in texts]

    def export_program(self) -> torch.export.ExportedProgram:
        """Trace the model, from (batch, length) bytes to their logits. It needs no data."""
        tokens = torch.zeros(2, max(2, self.shape.context), dtype=torch.long, device=self.device)
        return export_with_any_length(self.model, tokens)

    def generate(self) -> dict[str, Any]:
        """Log what the model writes after `solver.prompt`."""
        text = self.sample(self.options.prompt)
        self.logger.info("Sample: %r", text)
        self.log_text("generate", "sample", text)
        return {}
