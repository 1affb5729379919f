"""How a split is cut into global batches, ranks' shares and micro-batches."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import TensorDataset

from ...errors import UsageError
from ..control_group import ControlGroup
from ..randomness import derive
from .attributes import change_markers


@dataclass(frozen=True)
class Position:
    """Where the next global batch starts. Checkpoints hold these fields."""

    cycle: int = 0
    """How many passes over the dataset are complete."""
    offset: int = 0
    """How many samples of this pass come before it."""
    stream: dict[str, Any] | None = None
    """For a stream, where each of its lanes is."""

    def with_all_lanes(self, group: ControlGroup) -> "Position":
        """This position with the lanes of every rank. All ranks call it together."""
        if self.stream is None:
            return self
        prefix = f"{group.rank}."
        known = self.stream["lanes"].items()
        by_rank = group.gather({name: place for name, place in known if name.startswith(prefix)})
        lanes = {name: place for of_rank in by_rank for name, place in of_rank.items()}
        return Position(self.cycle, self.offset, self.stream | {"lanes": lanes})


@dataclass
class RankShare:
    """A rank's share of one global batch."""

    batches: list[Any]
    """The collated micro-batches, one for each step of gradient accumulation."""
    sizes: list[int | None]
    """How many samples each has, or None if it came ready made. 0 marks a filler, which keeps the
    rank in step with the others and counts for nothing."""
    samples: int
    """How many the global batch has."""
    after: Position

    def fill(self, micro_batches: int) -> None:
        """Add fillers until there are so many micro-batches."""
        for _ in range(micro_batches - len(self.batches)):
            self.batches.append(copy.deepcopy(self.batches[0]))
            self.sizes.append(0)


@dataclass
class BatchPlan:
    """What a feed reads, and how it makes batches of that."""

    split: str
    dataset: Any
    collate: Callable[[Any], Any]
    batch_size: int
    """The size of a global batch."""
    seed: int
    rank: int = 0
    """This rank's index among the `ranks` that get different samples."""
    ranks: int = 1
    micro_batches: int = 1
    limit: int | None = None
    """The most samples that a pass has."""
    trains: bool = False
    """Whether pass follows pass. Otherwise there is one."""
    shuffle: bool = False
    drop_last: bool = False
    is_batched: bool = False
    """Whether the dataset's items are whole batches."""
    workers: int = 0
    worker_init: Callable[[int], None] | None = None

    @property
    def size(self) -> int | None:
        """How many samples a pass has, if that is known."""
        bounds = [bound for bound in (length(self.dataset), self.limit) if bound is not None]
        return min(bounds, default=None)

    @property
    def may_be_random(self) -> bool:
        """Whether reading a sample may draw random numbers."""
        is_plain = type(self.dataset) in (TensorDataset, list, tuple)
        return not (is_plain or getattr(self.dataset, "deterministic", False))

    def batches_in(self, samples: int, batch_size: int) -> int:
        return samples // batch_size if self.drop_last else -(-samples // batch_size)

    def change_markers(self) -> list[Any]:
        """A list that changes when the dataset or the collate function does."""
        return change_markers([self.dataset, self.collate])

    def pass_seed(self, cycle: int) -> int:
        """The seed of a pass. A sample's seed is this plus its place in the pass."""
        return derive(self.seed, self.split, cycle)

    def collate_seed(self, *place: object) -> int:
        return derive(self.seed, self.split, "collate", *place)

    def too_small(self, size: int | None) -> UsageError:
        """The error for a dataset of `size` samples that gives no batch."""
        if not size or not self.drop_last:
            return UsageError(
                f"The {self.split} dataset gives no samples. Check its files and filters."
            )
        return UsageError(
            f"The {self.split} dataset has {size} samples, and one batch takes "
            f"dataset.batch_size={self.batch_size}. Give it more data, or lower the batch size."
        )


def length(source: Any) -> int | None:
    """`len(source)`, or None. A DataLoader or a BatchSampler has `__len__` even if that raises."""
    try:
        return len(source)
    except TypeError:
        return None


def no_collate(batch: Any) -> Any:
    return batch


def divide(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """Cut the items into `count` runs that differ in length by one at most, the longer first."""
    shortest, longer = divmod(len(items), count)
    bounds = [number * shortest + min(number, longer) for number in range(count + 1)]
    return [items[bounds[number] : bounds[number + 1]] for number in range(count)]


def to_device(batch: Any, device: torch.device) -> Any:
    """The batch with all its tensors on the device. A copy to a GPU is not waited for."""
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        is_dense = batch.layout == torch.strided and not batch.is_nested
        if device.type == "cuda" and batch.is_cpu and is_dense:
            # A copy from pageable memory could wait. pin_memory() refuses an expanded tensor.
            batch = torch.empty_like(batch, pin_memory=True).copy_(batch)
        return batch.to(device, non_blocking=device.type == "cuda")
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: to_device(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        moved = [to_device(value, device) for value in batch]
        return type(batch)(*moved) if hasattr(batch, "_fields") else type(batch)(moved)
    return batch
