"""What `orch predict` and `orch export` need of the recipe: prompts, seeds and a traced model."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import UsageError
from ...text import shorten
from ...training.modes.defaults import export_with_any_batch
from ...training.randomness import derive
from .corpus import Corpus


def prompt_bytes(given: Any, context: int) -> bytes:
    """Return the last `context` bytes of an input: a text, a file, or a record with a prompt."""
    if isinstance(given, Path):
        corpus = Corpus.of_files([given], "--input")
        size = min(len(corpus), context)
        return corpus.read(len(corpus) - size, size)
    text = given.get("prompt", given.get("text")) if isinstance(given, dict) else given
    if not isinstance(text, str):
        raise UsageError(
            f"The input {shorten(repr(given))} is not a text, or a record with a prompt or a text."
        )
    return text.encode(errors="replace")[-context:]


def input_generator(seed: int, index: int) -> torch.Generator:
    """Return the random generator of input number `index`, which is the same in any batch."""
    return torch.Generator().manual_seed(derive(seed, "predict", index))


def export_with_any_length(model: nn.Module, tokens: torch.Tensor) -> torch.export.ExportedProgram:
    """Trace the model on example tokens, and leave the batch size and the length free."""
    return export_with_any_batch(model, (tokens,), {}, axes=2)
