"""Which indices of a map-style dataset make each global batch: orch's own order, or that of a user's sampler."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import DistributedSampler

from ..control_group import ControlGroup
from ..randomness import (
    SeededEntropy,
    derive,
    load_states,
    preserved_generators,
    seed_all,
    shuffled,
    states_of,
)
from .attributes import generators_of, outline, walk
from .plan import BatchPlan, Position, divide, length

_SHUFFLED_AT_ONCE = 1 << 14
_SAMPLED_AT_ONCE = 256
"""Batches. A sampler may be endless, and each time costs a message between the ranks."""
_MAX_PREFETCHED = 1024


@dataclass
class Request:
    """What one rank reads for one global batch."""

    start: Position
    after: Position
    indices: Sequence[Any]
    first: int
    """The place of the first of them in the pass."""
    samples: int
    """In the global batch."""
    largest: int
    """The most samples that any rank has."""
    is_filler: bool


def _request(
    plan: BatchPlan, start: Position, after: Position, shares: Sequence[Sequence[Any]]
) -> Request:
    sizes = [len(share) for share in shares]
    own = shares[plan.rank]
    first = start.offset + sum(sizes[: plan.rank]) if own else start.offset
    return Request(
        start, after, own or next(filter(None, shares))[:2], first, sum(sizes), max(sizes), not own
    )


class SeededOrder:
    """It depends on the seed alone: not on ranks, loader workers, or where a run resumed."""

    def __init__(self, plan: BatchPlan) -> None:
        self._plan = plan
        self._block: tuple[tuple[int, int, int], list[int]] = (-1, 0, 0), []

    def steps(self) -> int:
        """Batches in a pass."""
        size, batch_size = self._plan.size or 0, self._plan.batch_size
        return size // batch_size if self._plan.drops_rest else -(-size // batch_size)

    def _index(self, cycle: int, place: int, size: int) -> int:
        if not self._plan.shuffle:
            return place
        block, within = divmod(place, _SHUFFLED_AT_ONCE)
        if self._block[0] != (cycle, block, size):
            places = np.arange(
                block * _SHUFFLED_AT_ONCE, min(size, (block + 1) * _SHUFFLED_AT_ONCE)
            )
            self._block = (
                (cycle, block, size),
                shuffled(places, size, derive(self._plan.seed, "order", cycle)).tolist(),
            )
        return self._block[1][within]

    def one_pass(self) -> Iterator[Request]:
        return self.rest_of_pass(Position())

    def rest_of_pass(self, position: Position) -> Iterator[Request]:
        plan, size, cycle = self._plan, self._plan.size or 0, position.cycle
        if not self.steps():
            raise plan.too_small(size)
        each = plan.batch_size // plan.ranks
        last = size - plan.batch_size if plan.drops_rest else size - 1
        for offset in range(position.offset, last + 1, plan.batch_size):
            end = offset + plan.batch_size
            after = Position(cycle + 1) if plan.trains and end > last else Position(cycle, end)
            places = range(offset, min(size, end))
            shares = [places[rank * each : (rank + 1) * each] for rank in range(plan.ranks)]
            request = _request(plan, Position(cycle, offset), after, shares)
            request.indices = [self._index(cycle, place, size) for place in request.indices]
            yield request


def _as_list(batch: Any) -> list[Any]:
    batch = batch.tolist() if hasattr(batch, "tolist") else batch
    if isinstance(batch, str) or not isinstance(batch, Sequence | Iterator):
        return [batch]
    return [index.item() if hasattr(index, "item") else index for index in batch]


class SamplerOrder:
    """That of a batch sampler, which every rank runs with the same seed.

    If all ranks get the same batches, those are the global ones. Otherwise a global batch is one of each rank's.
    """

    def __init__(self, plan: BatchPlan, sampler: Any, control_group: ControlGroup) -> None:
        self._plan, self._sampler, self._control_group = plan, sampler, control_group
        self._parts = [part for part in walk(sampler, plan.dataset) if part is not plan.dataset]
        self._generators = generators_of(sampler, plan.dataset)
        self._built_with = self._states = states_of(self._generators)
        """The generators have these only while this order draws. Another loader may share them."""
        self._one_pass: list[Request] | None = None
        self._cycle = -1
        self._source: Iterator[Request] = iter(())
        self._latest: deque[Request] = deque(maxlen=_MAX_PREFETCHED)
        """Workers ask ahead of the steps. What they were given in vain is given again."""

    def steps(self) -> int | None:
        """About how many batches a pass has. Only reading it tells for certain."""
        lengths: list[Any] = self._control_group.gather(length(self._sampler))
        if None in lengths:
            return None
        limit = self._plan.limit
        return min(max(lengths), -(-limit // self._plan.batch_size)) if limit else max(lengths)

    def _chunks(self, cycle: int) -> Iterator[list[list[Any]]]:
        batches = None
        for number in itertools.count():
            seed_all(derive(self._plan.seed, self._plan.split, "sampler", cycle, number))
            with SeededEntropy(), preserved_generators(self._generators):
                load_states(self._generators, self._states)
                batches = iter(self._sampler) if batches is None else batches
                chunk = [_as_list(batch) for batch in itertools.islice(batches, _SAMPLED_AT_ONCE)]
                self._states = states_of(self._generators)
            yield chunk

    def _batches(self, cycle: int) -> Iterator[list[Any]]:
        """The indices of each global batch of a pass."""
        distinct: list[int] = []
        for chunk in self._chunks(cycle):
            chunks = self._control_group.gather(chunk)
            if not any(chunks):
                return
            distinct = distinct or [
                rank for rank, own in enumerate(chunks) if chunks.index(own) == rank
            ]
            for batches in itertools.zip_longest(
                *(chunks[rank] for rank in distinct), fillvalue=[]
            ):
                yield list(itertools.chain(*batches))

    def _requests(self, cycle: int) -> Iterator[Request]:
        plan, offset, seen = self._plan, 0, set[Any]()
        # It repeats samples to give every rank as many, and a result must count each once.
        is_padded = not plan.trains and any(
            isinstance(part, DistributedSampler) for part in self._parts
        )
        for batch in self._batches(cycle):
            if is_padded:
                batch = [index for index in dict.fromkeys(batch) if index not in seen]
                seen.update(batch)
            if plan.limit:
                batch = batch[: plan.limit - offset]
            if batch:
                start, offset = Position(cycle, offset), offset + len(batch)
                yield _request(plan, start, Position(cycle, offset), divide(batch, plan.ranks))
            if offset == plan.limit:
                break
        if not offset:
            raise plan.too_small(0)

    def _set_epoch(self, cycle: int) -> None:
        for part in self._parts:
            if callable(getattr(type(part), "set_epoch", None)):
                part.set_epoch(cycle)

    def _begin(self, cycle: int) -> None:
        """Go to the start of a pass. A sampler that carries something from pass to pass runs through those before."""
        if cycle <= self._cycle:
            self._cycle, self._states = -1, self._built_with
        for earlier in range(self._cycle + 1, cycle):
            self._set_epoch(earlier)
            before = outline(self._sampler)
            deque(self._requests(earlier), maxlen=0)
            carries = bool(self._generators) or outline(self._sampler) != before
            if not any(self._control_group.gather(carries)):
                break
        self._set_epoch(cycle)
        self._cycle, self._source = cycle, self._requests(cycle)
        self._latest.clear()

    def one_pass(self) -> list[Request]:
        """Only the first call needs the other ranks."""
        self._one_pass = self._one_pass or list(self.rest_of_pass(Position()))
        return self._one_pass

    def rest_of_pass(self, position: Position) -> Iterator[Request]:
        if position.cycle != self._cycle or not self._plan.trains:
            self._begin(position.cycle)
        yield from [request for request in self._latest if request.start.offset >= position.offset]
        for request in self._source:
            if request.start.offset >= position.offset:
                self._latest.append(request)
                yield request
