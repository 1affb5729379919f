"""The base class of the recipes that fine-tune a Hugging Face causal model."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from .options import Options
from .samples import Layouts, Sample

logger = logging.getLogger(__name__)

IGNORED = -100
"""The label of a token that the loss leaves out, as in transformers."""


def pad(sequences: Sequence[Any]) -> dict[str, torch.Tensor]:
    """`input_ids` and `labels` as transformers takes them. Padding comes last, where causal attention needs no mask."""
    rows = [torch.as_tensor(sequence, dtype=torch.long) for sequence in sequences]
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=~0)
    return {
        "input_ids": torch.where(tokens < 0, ~tokens, tokens),
        "labels": tokens.masked_fill(tokens < 0, IGNORED),
    }


def token_losses(model: nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The negative log-likelihood of each next token, and 0 where that doesn't count."""
    logits = model(input_ids=batch["input_ids"], use_cache=False).logits
    targets = nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)
    losses = nn.functional.cross_entropy(
        logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
    )
    return losses.view_as(targets)


class FineTuner(Solver):
    """Write `to_samples` and `step`. `self.model` is transformers' model, or peft's around it."""

    options_class: ClassVar[type[Options]] = Options
    sequences: ClassVar[int] = 1
    """How many of a record's samples make one item of a dataset."""

    @staticmethod
    def to_samples(layouts: Layouts, record: Any) -> list[Sample]:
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
                f"With LoRA, checkpoints hold the adapter alone, so what {some(unsaved, 3)} would learn would be "
                "lost. Leave those frozen, or set model.lora.use=false."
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
        return self.materials.encoder.tokenizer

    @classmethod
    def preprocess_data(cls, cfg: DictConfig, run: Run, tell: Callable[[str], None]) -> None:
        """For `orch preprocess`: download the model and tokenize the data, without loading any weights."""
        materials = Materials(cfg, run, cls.options_class, cls.to_samples, cls.sequences)
        tell(f"{materials.model.name} is in {materials.location.folder}.")
        folders = [materials.prepare(split, tell)[0] for split in materials.sources]
        for line in materials.example(folders[0]) if folders else ():
            tell(line)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """A download or a large file can take longer than the watchdog waits, and leaves nothing to save."""
        run, before = self._run, (self._run.hang_seconds, self._run.stops_itself)
        run.hang_seconds, run.stops_itself = None, False
        try:
            yield
        finally:
            run.progressed()
            run.hang_seconds, run.stops_itself = before

    def build_model(self) -> nn.Module:
        options = self.materials.model
        is_half = options.lora.use and self.dtype == torch.bfloat16
        dtype = getattr(torch, options.dtype.replace("auto", "bfloat16" if is_half else "float32"))
        with self._preparing():
            location = self.materials.location = self.runtime.control_group.on_rank_zero(
                lambda: self.materials.location
            )
            model = loading.load_model(options, location, dtype)
            self.runtime.control_group.gather(
                None
            )  # The others wait here, unwatched, for the slowest disk.
        if self.is_training_run and self.rank == 0:
            self.materials.pin()
        # Text alone gives the other towers of a multimodal model no gradient.
        self.find_unused_parameters |= bool(
            {"vision_config", "audio_config"} & location.config.keys()
        )
        lora = (
            {"rank": options.lora.rank, "alpha": options.lora.alpha} if options.lora.use else None
        )
        self.pretrained = Pretrained(
            masked(options.name), location.commit, model, lora, self._run.xp.sig
        )
        return loading.with_adapter(model, options.lora) if lora else model

    def own_plugins(self) -> Iterable[Plugin]:
        return [ActivationCheckpointing()] if self.materials.model.activation_checkpointing else []

    def build_datasets(self) -> dict[str, Any]:
        sources, wanted = (
            self.materials.sources,
            self.needed_splits or {"train", "valid", "evaluate"},
        )
        splits = [split for split in sources if split in wanted]
        holds_out = "valid" not in sources and self.options.held_out > 0
        if (
            "evaluate" in wanted
            and "evaluate" not in sources
            and "valid" in sources
            and "valid" not in splits
        ):
            splits.append("valid")
        if "train" not in splits and ("train" in wanted or not splits):
            if "train" not in sources:
                raise UsageError(NO_DATA)
            splits.append("train")
        datasets: dict[str, Any] = {}
        for split in splits:
            with self._preparing():
                folder, digest = self.runtime.control_group.on_rank_zero(
                    partial(self.materials.prepare, split, logger.info)
                )
            tokens = datasets[split] = open_tokens(folder)
            if split == "train" and self.is_training_run:
                self.pretrained.data, self.pretrained.format = digest, tokens.summary.main_format()
            elif split == "train" and holds_out and "train" not in wanted:
                self.pretrained.require_same_held_out(digest)
            if split == "train" and holds_out:
                train, valid = tokens.split(self.options.held_out)
                datasets |= {"train": train, "valid": valid} if len(valid) else {}
        return datasets

    def tokenize(self, records: Iterable[Any]) -> list[list[list[int]]]:
        """A dataset of records that are in memory, as for a plugin to supply."""
        with self._preparing():
            items, summary = self.materials.tokenizing.in_memory(records, "solver.tokenize()")
        logger.info("solver.tokenize(): %s.", summary)
        if self.is_training_run:
            self.pretrained.format = self.pretrained.format or summary.main_format()
        return items

    @staticmethod
    def collate(samples: list[Any]) -> dict[str, torch.Tensor]:
        """The first sequence of each item, then the second of each."""
        return pad([sequence for sequences in zip(*samples, strict=True) for sequence in sequences])

    def copies_of_base(self) -> list[Weights]:
        return [base_weights(self.model)]

    def widen_base(self) -> None:
        """Keep the frozen weights in float32, since bfloat16 would round away much of what another XP has learned."""
        is_narrow = any(weight.dtype != torch.float32 for weight in self.model.parameters())
        if is_narrow and self.materials.model.dtype == "auto":
            self.model.float()

    def take_weights(self, stored: StoredCheckpoint, weights: Mapping[str, Any]) -> None:
        """An adapter like this model's goes on training. Any other is merged into the weights under this one's."""
        theirs, own = stored.skeleton.get("pretrained"), self.pretrained
        if theirs is None or not (theirs["lora"] or own.lora):
            return super().take_weights(stored, weights)
        base = stored.skeleton["inherited"] if theirs["lora"] else weights
        is_alike = theirs["lora"] == own.lora and weights.keys() == weights_of(self.model).keys()
        if has_float32(base) or (theirs["lora"] and not is_alike):
            self.widen_base()
        if base:
            take_base(self.model, stored, base)
        else:
            own.require_same_base(theirs)
        if is_alike:
            super().take_weights(stored, weights)
        elif theirs["lora"]:
            merge_adapter(self.model, stored, weights, theirs["lora"])
        self.inherited.is_kept = bool(own.lora) and (
            not is_alike or bool(stored.skeleton["inherited"])
        )

    def predict_batch(self, inputs: list[Any]) -> list[Any]:
        """The model's answer to each prompt or record."""
        return serving.answers(self.model, self.materials.encoder, inputs, self.pretrained.format)

    def _as_trained(self) -> nn.Module:
        """The model for an export. An adapter that trained on a GPU had bfloat16 weights under it, unlike on a CPU."""
        if self.pretrained.lora and self.pretrained.was_rounded and not self.inherited.is_kept:
            round_base(self.model)
        return self.model

    def export_to(self, folder: Path, adapter: bool = False) -> None:
        if adapter and (not self.pretrained.lora or self.inherited.is_kept):
            why = (
                "its adapter sits on another XP's weights"
                if self.pretrained.lora
                else "it trained without LoRA"
            )
            raise UsageError(
                f"This XP has no adapter that would work on {self.pretrained.name}: {why}. Export it whole."
            )
        serving.save(
            self._as_trained(), self.materials.encoder, folder, self.materials.location, adapter
        )

    def export_program(self) -> torch.export.ExportedProgram:
        """It takes `input_ids` and gives logits."""
        return serving.program(self._as_trained(), self.materials.encoder.max_length)
