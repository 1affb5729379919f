"""Global batches, in an order that depends on the seed alone: not on ranks, loader workers, or where a run resumed."""

import copy
import functools
import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from .. import processes
from ..errors import UsageError
from ..worker.signals import STOP_SIGNALS
from .randomness import derive, seed_all, shuffled

logger = logging.getLogger(__name__)

Collate = Callable[[list[Any]], Any]
_BLOCK = 1 << 14


@dataclass(frozen=True)
class Position:
    """Where the next global batch starts."""

    cycle: int = 0
    """How many passes over the dataset are complete."""
    offset: int = 0
    stream: Any = None
    """An iterable dataset's own state."""


@dataclass
class Share:
    """A rank's share of one global batch."""

    batches: list[Any]
    """Collated, one for each step of gradient accumulation."""
    after: Position
    is_filler: bool = False
    """The last batch of a pass had no sample left for this rank. It runs this one to keep in step, and counts none."""


@dataclass
class Plan:
    split: str
    dataset: Any
    collate: Collate
    batch_size: int
    seed: int
    rank: int = 0
    ranks: int = 1
    parts: int = 1
    shuffle: bool = False
    limit: int | None = None
    endless: bool = False
    """Pass after pass, without each one's last, incomplete batch. Otherwise one whole pass."""
    _order: tuple[int, int, list[int]] = field(default=(-1, 0, []), repr=False)

    def __post_init__(self) -> None:
        if not self.is_stream and not (hasattr(self.dataset, "__getitem__") and isinstance(self.dataset, Sized)):
            raise UsageError(
                f"build_datasets gave a {type(self.dataset).__name__} for {self.split!r}. Give a dataset with "
                "__len__ and __getitem__, or an IterableDataset; orch builds the loaders."
            )
        if self.size == 0 or (self.endless and self.size is not None and self.size < self.batch_size):
            raise self._too_small(self.size or 0)

    def _too_small(self, size: int) -> UsageError:
        return UsageError(
            f"The {self.split} dataset has {size} samples, and one batch takes dataset.batch_size={self.batch_size}. "
            "Give it more data, or lower the batch size."
        )

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def size(self) -> int | None:
        sizes = [len(self.dataset)] if isinstance(self.dataset, Sized) else []
        return min([*sizes, *([self.limit] if self.limit else [])], default=None)

    def _seeder(self, cycle: int) -> Callable[[int], None]:
        if type(self.dataset) in (TensorDataset, list, tuple) or getattr(self.dataset, "deterministic", False):
            return lambda position: None
        base = derive(self.seed, self.split, cycle)
        return lambda position: seed_all(base + position)

    def _own(self, available: int) -> range:
        each = self.batch_size // self.ranks
        return range(min(available, self.rank * each), min(available, (self.rank + 1) * each))

    def _share(self, samples: list[Any], start: Position, after: Position, is_filler: bool) -> Share:
        each = -(-len(samples) // self.parts)
        seed_all(derive(self.seed, self.split, "collate", start.cycle, start.offset, self.rank))
        return Share([self.collate(samples[i : i + each]) for i in range(0, len(samples), each)], after, is_filler)

    def _index(self, cycle: int, position: int, size: int) -> int:
        if not self.shuffle:
            return position
        block, within = divmod(position, _BLOCK)
        if self._order[:2] != (cycle, block):
            positions = np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK))
            self._order = cycle, block, shuffled(positions, size, derive(self.seed, "order", cycle)).tolist()
        return self._order[2][within]

    def starts(self, position: Position) -> Iterator[Position]:
        """Where each global batch of a map-style dataset starts."""
        size, offset = self.size or 0, position.offset
        for cycle in itertools.count(position.cycle) if self.endless else [0]:
            last = size - self.batch_size if self.endless else size - 1
            yield from (Position(cycle, start) for start in range(offset, last + 1, self.batch_size))
            offset = 0

    def __getitem__(self, start: Position) -> Share:
        size, seed = self.size or 0, self._seeder(start.cycle)
        own, samples = self._own(min(self.batch_size, size - start.offset)), []
        for place in own or [0]:
            seed(start.offset + place)
            samples.append(self.dataset[self._index(start.cycle, start.offset + place, size)])
        return self._share(samples, start, Position(start.cycle, start.offset + self.batch_size), not own)

    def _stream_state(self) -> Any:
        return copy.deepcopy(self.dataset.state_dict()) if hasattr(self.dataset, "state_dict") else None

    def _stream_pass(self, cycle: int, offset: int) -> Iterator[Share]:
        """Every rank reads the whole stream and keeps its share, which is what makes the order the same for all."""
        seed = self._seeder(cycle)
        seed(-1)
        stream = iter(self.dataset)
        while True:
            samples, wanted = [], min(self.batch_size, self.limit - offset) if self.limit else self.batch_size
            for place in range(wanted):
                seed(offset + place)
                try:
                    samples.append(next(stream))
                except StopIteration:
                    break
            if not samples or (self.endless and len(samples) < self.batch_size):
                return
            own, after = self._own(len(samples)), Position(cycle, offset + len(samples), self._stream_state())
            yield self._share([samples[place] for place in own or [0]], Position(cycle, offset), after, not own)
            offset = after.offset

    def stream(self, position: Position) -> Iterator[Share]:
        initial, state = self._stream_state(), position.stream
        offset = position.offset if state is not None else 0
        try:
            for cycle in itertools.count(position.cycle) if self.endless else [0]:
                if hasattr(self.dataset, "set_epoch"):
                    self.dataset.set_epoch(cycle)
                if state is not None:
                    self.dataset.load_state_dict(state)
                shares = 0
                for share in self._stream_pass(cycle, offset):
                    shares += 1
                    yield share
                if not shares and not offset:
                    raise self._too_small(0)
                state, offset = None, 0
                if initial is not None:
                    self.dataset.load_state_dict(copy.deepcopy(initial))
        finally:
            if initial is not None:
                self.dataset.load_state_dict(initial)


class _Stream(IterableDataset[Share]):
    def __init__(self, plan: Plan, position: Position) -> None:
        self.plan, self.position = plan, position

    def __iter__(self) -> Iterator[Share]:
        return self.plan.stream(self.position)


def _as_it_is(share: Any) -> Any:
    return share


def _exit_with(owner: processes.Process) -> None:
    while processes.is_alive(owner):
        if (got := signal.sigtimedwait([signal.SIGTERM], 1)) and got.si_pid == owner["pid"]:
            break
    os._exit(0)


def _start_worker(owner: processes.Process, worker: int) -> None:
    """Slurm and Ctrl-C signal every process of a job, and a worker that died of it would take the last save with it.
    So a worker ends only when its rank tells it to, or is gone."""
    if not hasattr(signal, "sigtimedwait"):  # On macOS, torch's own handling stays.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with, args=[owner], daemon=True).start()


def shares(plan: Plan, position: Position, workers: int) -> Generator[Share, None, None]:
    """The shares from `position` on. Without workers this reseeds the global generators, so seed after each one."""
    if plan.is_stream and position.offset and position.stream is None:
        logger.warning("The %s dataset has no state_dict, so its current pass starts again.", plan.split)
    if not workers:
        yield from plan.stream(position) if plan.is_stream else map(plan.__getitem__, plan.starts(position))
        return
    source: Any = _Stream(plan, position) if plan.is_stream else plan
    loader: Iterable[Share] = DataLoader(
        source,
        batch_size=None,
        sampler=None if plan.is_stream else plan.starts(position),
        num_workers=1 if plan.is_stream else workers,  # A stream split among workers would depend on their number.
        collate_fn=_as_it_is,
        worker_init_fn=functools.partial(_start_worker, processes.identify()),
        generator=torch.Generator(),
    )
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        iterator = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    yield from iterator


def to_device(batch: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return batch
    if isinstance(batch, torch.Tensor):
        if device.type == "cuda" and batch.is_cpu and batch.layout == torch.strided and not batch.is_nested:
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
