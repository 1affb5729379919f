"""The base class of the recipes that fine-tune a Hugging Face causal model."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from omegaconf import DictConfig
from torch import nn

from ...errors import UsageError
from ...text import masked, some
from ...training.checkpoint.reader import StoredCheckpoint
from ...training.plugins import Plugin
from ...training.recomputation import ActivationCheckpointing
from ...training.solver import Solver
from ...training.weights import Weights, weights_of
from ...worker.context import Run
from . import loading, serving
from .checks import NO_DATA
from .data import Materials, open_tokens
from .inheritance import (
    Frozen,
    Pretrained,
    base_weights,
    has_float32,
    merge_adapter,
    round_base,
    take_base,
)
from .options import TuningOptions
from .samples import Layouts, Sample

logger = logging.getLogger(__name__)

IGNORED = -100
"""The label of a token that the loss leaves out, as in transformers."""


def pad(sequences: Sequence[Any]) -> dict[str, torch.Tensor]:
    """Pad token sequences into `input_ids` and `labels`, as transformers takes them.

    The padding comes last, where causal attention needs no mask for it.
    """
    rows = [torch.as_tensor(sequence, dtype=torch.long) for sequence in sequences]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=~0)
    return {
        "input_ids": torch.where(tokens < 0, ~tokens, tokens),
        "labels": tokens.masked_fill(tokens < 0, IGNORED),
    }


def token_losses(model: nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Return the negative log-likelihood of each next token, and 0 where it doesn't count.

    Args:
        model: A causal model of transformers or peft.
        batch: `input_ids` and `labels`, each of the shape (sequences, length).
    """
    logits = model(input_ids=batch["input_ids"], use_cache=False).logits
    targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    losses = nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
    )
    return losses.view_as(targets)


class FineTuner(Solver):
    """A solver for a pretrained causal model. A subclass writes `to_samples` and `step`.

    `self.model` is transformers' model, or with LoRA, peft's around it.
    """

    options_class: ClassVar[type[TuningOptions]] = TuningOptions
    sequences: ClassVar[int] = 1
    """How many of a record's samples make one item of a dataset."""

    @staticmethod
    def to_samples(layouts: Layouts, record: Any) -> list[Sample]:
        """Turn one record of a data file into the texts to train on.

        Args:
            layouts: Lays out the usual formats, with `supervised(record)` or `preferred(record)`.
            record: A dict of fields, or a line of a text file.

        Returns:
            The samples. Each `sequences` of them in a row make one item of the dataset.
        """
        raise UsageError(
            "A fine-tuning recipe needs a to_samples(layouts, record). See the sft recipe's."
        )

    def __init__(self, cfg: DictConfig) -> None:
        super().__init__(cfg)
        self.inherited = Frozen(self.copies_of_base, self.widen_base)
        self.register_stateful("pretrained", "inherited")
        unsaved = [
            name for name, weight in base_weights(self.model).items() if weight.requires_grad
        ]
        if self.pretrained.lora and unsaved:
            raise UsageError(
                f"With LoRA, checkpoints hold the adapter alone, so what {some(unsaved, 3)} would "
                "learn would be lost. Leave those frozen, or set model.lora.use=false."
            )

    @cached_property
    def materials(self) -> Materials:
        return Materials(self.cfg, self._run, self.options_class, self.to_samples, self.sequences)

    @property
    def options(self) -> Any:
        """The settings under `solver`."""
        return self.materials.options

    @property
    def tokenizer(self) -> Any:
        """The model's tokenizer."""
        return self.materials.encoder.tokenizer

    @classmethod
    def preprocess_data(cls, cfg: DictConfig, run: Run, tell: Callable[[str], None]) -> None:
        """Download the model and tokenize the data, without loading any weights."""
        materials = Materials(cfg, run, cls.options_class, cls.to_samples, cls.sequences)
        tell(f"{materials.model.name} is in {materials.location.folder}.")
        folders = [materials.prepare(split, tell)[0] for split in materials.sources]
        for line in materials.example(folders[0]) if folders else ():
            tell(line)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Pause the watchdog for a download or a large file. A stop there saves nothing."""
        run = self._run
        before = run.hang_seconds, run.stops_itself
        run.hang_seconds, run.stops_itself = None, False
        try:
            yield
        finally:
            run.progressed()
            run.hang_seconds, run.stops_itself = before

    def build_model(self) -> nn.Module:
        """Load the pretrained model, and add LoRA if the config asks for it."""
        options = self.materials.model
        is_half = options.lora.use and self.dtype == torch.bfloat16
        dtype = getattr(torch, options.dtype.replace("auto", "bfloat16" if is_half else "float32"))
        group = self.runtime.control_group
        with self._preparing():
            location = group.on_rank_zero(lambda: self.materials.location)
            self.materials.location = location
            model = loading.load_model(options, location, dtype)
            group.gather(None)  # The others wait here, unwatched, for the slowest disk.
        if self.is_training_run and self.rank == 0:
            self.materials.pin()
        if "vision_config" in location.config or "audio_config" in location.config:
            self.find_unused_parameters = True  # Text gives the other towers no gradient.
        lora = None
        if options.lora.use:
            lora = {"rank": options.lora.rank, "alpha": options.lora.alpha}
        self.pretrained = Pretrained(
            masked(options.name), location.commit, model, lora, self._run.xp.sig
        )
        return loading.with_adapter(model, options.lora) if lora else model

    def own_plugins(self) -> Iterable[Plugin]:
        return [ActivationCheckpointing()] if self.materials.model.activation_checkpointing else []

    def _splits_to_read(self, needed: Collection[str]) -> list[str]:
        """Return the splits whose files this run needs.

        `evaluate` falls back on `valid`, and both on the records that are held out of `train`.
        """
        sources = self.materials.sources
        wanted = set(needed)
        if "evaluate" in wanted and "evaluate" not in sources:
            wanted.add("valid")
        splits = [split for split in sources if split in wanted]
        if "train" not in sources and ("train" in wanted or not splits):
            raise UsageError(NO_DATA)
        return splits or ["train"]

    def build_datasets(self) -> dict[str, Any]:
        """Open each split's tokens, which rank 0 makes unless they are in the cache."""
        needed = self.needed_splits or {"train", "valid", "evaluate"}
        datasets: dict[str, Any] = {}
        digests = {}
        for split in self._splits_to_read(needed):
            prepare = partial(self.materials.prepare, split, logger.info)
            with self._preparing():
                folder, digests[split] = self.runtime.control_group.on_rank_zero(prepare)
            datasets[split] = open_tokens(folder)
        if "train" not in datasets:
            return datasets
        if self.is_training_run:
            self.pretrained.data = digests["train"]
            self.pretrained.format = datasets["train"].summary.main_format()
        if "valid" not in self.materials.sources and self.options.held_out > 0:
            if not self.is_training_run and "train" not in needed:
                self.pretrained.require_same_held_out(digests["train"])
            train, valid = datasets["train"].split(self.options.held_out)
            if len(valid):
                datasets |= {"train": train, "valid": valid}
        return datasets

    def tokenize(self, records: Iterable[Any]) -> list[list[list[int]]]:
        """Make a dataset of records that are in memory, as for a plugin to supply.

        Args:
            records: Values such as a data file holds.
        """
        with self._preparing():
            items, summary = self.materials.tokenizing.in_memory(records, "solver.tokenize()")
        logger.info("solver.tokenize(): %s.", summary)
        if self.is_training_run:
            self.pretrained.format = self.pretrained.format or summary.main_format()
        return items

    @staticmethod
    def collate(samples: list[Any]) -> dict[str, torch.Tensor]:
        """Pad a batch: the first sequence of each item, and then the second of each."""
        return pad([sequence for sequences in zip(*samples, strict=True) for sequence in sequences])

    def copies_of_base(self) -> list[Weights]:
        """Return each set of tensors that holds the weights under the adapter."""
        return [base_weights(self.model)]

    def widen_base(self) -> None:
        """Convert to float32, since bfloat16 would round away much of another XP's training."""
        is_narrow = any(weight.dtype != torch.float32 for weight in self.model.parameters())
        if is_narrow and self.materials.model.dtype == "auto":
            self.model.float()

    def take_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """Load another XP's weights, whichever adapters it and this one have.

        An adapter like this model's goes on training. Any other is merged into the base weights.
        """
        parent = stored.skeleton.get("pretrained")
        lora = self.pretrained.lora
        if parent is None or not (parent["lora"] or lora):
            return super().take_weights(stored, weights)
        base = stored.skeleton["inherited"] if parent["lora"] else weights
        is_alike = parent["lora"] == lora and weights.keys() == weights_of(self.model).keys()
        must_merge = parent["lora"] and not is_alike
        if has_float32(base) or must_merge:
            self.widen_base()
        if base:
            take_base(self.model, stored, base)
        else:
            self.pretrained.require_same_base(parent)
        if is_alike:
            super().take_weights(stored, weights)
        elif must_merge:
            merge_adapter(self.model, stored, weights, parent["lora"])
        has_trained_base = bool(base) or not is_alike
        self.inherited.is_kept = bool(lora) and has_trained_base

    def predict_batch(self, inputs: list[Any]) -> list[Any]:
        """Return the model's answer to each prompt or record."""
        return serving.answers(self.model, self.materials.encoder, inputs, self.pretrained.format)

    def _as_trained(self) -> nn.Module:
        """Return the model to export, with its base in bfloat16 values if it trained so."""
        if self.pretrained.lora and self.pretrained.was_rounded and not self.inherited.is_kept:
            round_base(self.model)
        return self.model

    def export_to(self, folder: Path, adapter: bool = False) -> None:
        """Save the merged model, or only its `adapter`, as transformers and peft load it."""
        if adapter and (not self.pretrained.lora or self.inherited.is_kept):
            why = (
                "its adapter sits on another XP's weights"
                if self.pretrained.lora
                else "it trained without LoRA"
            )
            raise UsageError(
                f"This XP has no adapter that would work on {self.pretrained.name}: {why}. "
                "Export it whole."
            )
        serving.save(
            self._as_trained(), self.materials.encoder, folder, self.materials.location, adapter
        )

    def export_program(self) -> torch.export.ExportedProgram:
        """Trace the model, from `input_ids` to logits."""
        return serving.program(self._as_trained(), self.materials.encoder.max_length)
