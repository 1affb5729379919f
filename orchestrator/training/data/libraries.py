"""What orch must know of the streams of Hugging Face and WebDataset. Neither is imported unless the user has."""

import random
import sys
from typing import Any

import torch
from torch.utils.data import DataLoader

from ..randomness import derive
from .attributes import walk


def _stages(stream: Any) -> list[Any]:
    """Of a WebDataset pipeline."""
    stages = getattr(stream, "pipeline", None)
    return stages if isinstance(stages, list) else []


def is_web_loader(stream: Any) -> bool:
    return any(isinstance(stage, DataLoader) for stage in _stages(stream))


def ends_in_batches(stream: Any) -> bool:
    """Whether it is a WebDataset after `.batched(n)`."""
    names = [getattr(getattr(stage, "f", None), "__name__", None) for stage in _stages(stream)]
    return [name for name in names if name in ("_batched", "_unbatched")][-1:] == ["_batched"]


def seed_webdataset(stream: Any, seed: int) -> None:
    """WebDataset's `.shuffle(n)` takes its seed from the clock. Give it a generator, so that a run can be repeated."""
    if filters := sys.modules.get("webdataset.filters"):
        shuffle = filters.shuffle(1).f
        stages = [
            part
            for part in walk(stream)
            if isinstance(part, filters.FilterFunction) and part.f is shuffle
        ]
        for number, stage in enumerate(stages):
            if stage.kw.get("seed") is None and stage.kw.get("rng") is None:
                stage.kw["rng"] = random.Random(derive(seed, number))


def _is_cut_from_a_shuffle(stream: Any) -> bool:
    """Whether it is Hugging Face's `shuffle().take(n)` or `.skip(n)`. Another epoch would move samples across the cut,
    from the validation split into the train split."""
    cuts = [
        part
        for part in walk(stream)
        if type(part).__name__ in ("TakeExamplesIterable", "SkipExamplesIterable")
    ]
    return any("Shuffled" in type(part).__name__ for cut in cuts for part in walk(cut))


def set_epoch(stream: Any, cycle: int) -> None:
    """Tell the stream its pass, and those of its parts that it doesn't tell."""
    if hasattr(stream, "set_epoch") and not _is_cut_from_a_shuffle(stream):
        stream.set_epoch(cycle)
    filters = sys.modules.get("webdataset.filters")
    for part in walk(stream):
        if filters and isinstance(part, filters.detshuffle):
            part.epoch = cycle - 1
        elif isinstance(part, torch.utils.data.DistributedSampler):
            part.set_epoch(cycle)
