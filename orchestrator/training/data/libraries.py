"""What orch must know of the streams of Hugging Face and WebDataset, without importing either."""

import random
import sys
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from ..randomness import derive
from .attributes import walk

_HUGGING_FACE_CUTS = ("TakeExamplesIterable", "SkipExamplesIterable")


def _pipeline_stages(stream: Any) -> list[Any]:
    """The stages of a WebDataset pipeline. Any other stream has none."""
    stages = getattr(stream, "pipeline", None)
    return stages if isinstance(stages, list) else []


def is_web_loader(stream: Any) -> bool:
    """Whether this is WebDataset's `WebLoader`."""
    return any(isinstance(stage, DataLoader) for stage in _pipeline_stages(stream))


def ends_in_batches(stream: Any) -> bool:
    """Whether this is a WebDataset after `.batched(n)`."""
    functions = [getattr(stage, "f", None) for stage in _pipeline_stages(stream)]
    names = [getattr(function, "__name__", None) for function in functions]
    return [name for name in names if name in ("_batched", "_unbatched")][-1:] == ["_batched"]


def seed_webdataset(stream: Any, seed: int) -> None:
    """Give each unseeded `.shuffle(n)` of a WebDataset a generator. It would use the clock."""
    filters = sys.modules.get("webdataset.filters")
    if filters is None:
        return
    shuffle = filters.shuffle(1).f
    stages = [part for part in walk(stream) if isinstance(part, filters.FilterFunction)]
    for number, stage in enumerate(stage for stage in stages if stage.f is shuffle):
        if stage.kw.get("seed") is None and stage.kw.get("rng") is None:
            stage.kw["rng"] = random.Random(derive(seed, number))


def _is_cut_from_a_shuffle(stream: Any) -> bool:
    """Whether this is Hugging Face's `shuffle().take(n)` or `shuffle().skip(n)`."""
    cuts = [part for part in walk(stream) if type(part).__name__ in _HUGGING_FACE_CUTS]
    return any("Shuffled" in type(part).__name__ for cut in cuts for part in walk(cut))


def set_epoch(stream: Any, cycle: int) -> None:
    """Tell a stream which pass this is, and also those of its parts that it doesn't tell."""
    # Another epoch would move samples across a cut, from the validation into the train split.
    if hasattr(stream, "set_epoch") and not _is_cut_from_a_shuffle(stream):
        stream.set_epoch(cycle)
    filters = sys.modules.get("webdataset.filters")
    for part in walk(stream):
        if filters and isinstance(part, filters.detshuffle):
            part.epoch = cycle - 1
        elif isinstance(part, DistributedSampler):
            part.set_epoch(cycle)
