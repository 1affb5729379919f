"""How a split is cut into global batches, ranks' shares and the parts of a share."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import TensorDataset

from ...errors import UsageError
from ..control_group import ControlGroup
from ..randomness import derive
from .attributes import outline


@dataclass(frozen=True)
class Position:
    """Where the next global batch starts."""

    cycle: int = 0
    """How many passes over the dataset are complete."""
    offset: int = 0
    """Samples of this pass before it."""
    stream: dict[str, Any] | None = None
    """For a stream, where each of its readers is."""

    def of_all(self, control_group: ControlGroup) -> "Position":
        """With the lanes of all ranks, of which each knows only its own. All call this together."""
        if self.stream is None:
            return self
        own = {
            name: place
            for name, place in self.stream["lanes"].items()
            if name.startswith(f"{control_group.rank}.")
        }
        lanes = {
            name: place for of_rank in control_group.gather(own) for name, place in of_rank.items()
        }
        return Position(self.cycle, self.offset, self.stream | {"lanes": lanes})


@dataclass
class RankShare:
    """A rank's share of one global batch."""

    batches: list[Any]
    """Collated, one for each step of gradient accumulation."""
    sizes: list[int | None]
    """Samples in each batch, or None if it came ready made. 0 marks a filler, which keeps the rank in step with the
    others and counts for nothing."""
    samples: int
    """In the global batch."""
    after: Position

    def fill(self, parts: int) -> None:
        """Add fillers up to so many batches."""
        for _ in range(parts - len(self.batches)):
            self.batches.append(copy.deepcopy(self.batches[0]))
            self.sizes.append(0)


@dataclass
class BatchPlan:
    split: str
    dataset: Any
    collate: Callable[[Any], Any]
    batch_size: int
    """Of a global batch."""
    seed: int
    rank: int = 0
    """Among the `ranks` that get different samples."""
    ranks: int = 1
    parts: int = 1
    limit: int | None = None
    trains: bool = False
    """Pass follows pass. Otherwise there is one."""
    shuffle: bool = False
    drops_rest: bool = False
    """Whether a pass leaves out its last, incomplete batch."""
    is_batched: bool = False
    """Whether the dataset's items are whole batches."""
    workers: int = 0
    worker_init: Callable[[int], None] | None = None

    @property
    def size(self) -> int | None:
        """Samples in a pass, if that is known."""
        return min(
            (size for size in (length(self.dataset), self.limit) if size is not None), default=None
        )

    def outline(self) -> list[Any]:
        """It changes when the dataset or the collate function does."""
        return outline([self.dataset, self.collate])

    @property
    def draws(self) -> bool:
        """Whether reading a sample may draw random numbers."""
        is_plain = type(self.dataset) in (TensorDataset, list, tuple)
        return not (is_plain or getattr(self.dataset, "deterministic", False))

    def pass_seed(self, cycle: int) -> int:
        """A sample's seed is this plus its place in the pass."""
        return derive(self.seed, self.split, cycle)

    def collate_seed(self, *place: object) -> int:
        return derive(self.seed, self.split, "collate", *place)

    def too_small(self, size: int | None) -> UsageError:
        if not size or not self.drops_rest:
            return UsageError(
                f"The {self.split} dataset gives no samples. Check its files and filters."
            )
        return UsageError(
            f"The {self.split} dataset has {size} samples, and one batch takes dataset.batch_size={self.batch_size}. "
            "Give it more data, or lower the batch size."
        )


def length(source: Any) -> int | None:
    """None for what has none. A DataLoader or a BatchSampler finds that out only when it is asked."""
    try:
        return len(source)
    except TypeError:
        return None


def as_it_is(batch: Any) -> Any:
    return batch


def divide(items: Sequence[Any], count: int) -> list[Sequence[Any]]:
    """`count` runs of the items that differ in length by one at most, the longer first."""
    each, longer = divmod(len(items), count)
    bounds = [number * each + min(number, longer) for number in range(count + 1)]
    return [items[bounds[number] : bounds[number + 1]] for number in range(count)]


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        if (
            device.type == "cuda"
            and batch.is_cpu
            and batch.layout == torch.strided
            and not batch.is_nested
        ):
            # From pageable memory, the copy could wait for the GPU. pin_memory() refuses an expanded tensor.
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
