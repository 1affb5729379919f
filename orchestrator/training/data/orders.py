"""Which indices of a map-style dataset make each batch: orch's own order, or a user's sampler's."""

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
from .attributes import change_markers, generators_of, walk
from .plan import BatchPlan, Position, divide, length

_SHUFFLED_AT_ONCE = 1 << 14
_BATCHES_AT_ONCE = 256
"""A sampler may be endless, and each draw from it costs a message between the ranks."""
_MAX_PREFETCHED = 1024


@dataclass
class ReadRequest:
    """What one rank reads for one global batch."""

    start: Position
    after: Position
    indices: Sequence[Any]
    first: int
    """The place in the pass of the first of the indices."""
    samples: int
    """How many the global batch has."""
    largest: int
    """The most samples that any rank has."""
    is_filler: bool
    """Whether the batch has nothing for this rank, which reads others' samples to keep in step."""


def _request(
    rank: int, start: Position, after: Position, by_rank: Sequence[Sequence[Any]]
) -> ReadRequest:
    """The request of `rank`, given the indices of every rank."""
    sizes = [len(indices) for indices in by_rank]
    is_filler = not by_rank[rank]
    if is_filler:
        indices, first = next(filter(None, by_rank))[:2], start.offset
    else:
        indices, first = by_rank[rank], start.offset + sum(sizes[:rank])
    return ReadRequest(start, after, indices, first, sum(sizes), max(sizes), is_filler)


class SeededOrder:
    """An order that depends on the seed alone: not on ranks, workers, or where a run resumed."""

    def __init__(self, plan: BatchPlan) -> None:
        self._plan = plan
        self._block_key: tuple[int, int, int] | None = None
        self._block: list[int] = []
        """The part of the permutation that was last computed."""

    def steps(self) -> int:
        """How many batches a pass has."""
        return self._plan.batches_in(self._plan.size or 0, self._plan.batch_size)

    def _index(self, cycle: int, place: int, size: int) -> int:
        """The index of the sample at this place of a pass."""
        if not self._plan.shuffle:
            return place
        block, in_block = divmod(place, _SHUFFLED_AT_ONCE)
        if self._block_key != (cycle, block, size):
            first = block * _SHUFFLED_AT_ONCE
            places = np.arange(first, min(size, first + _SHUFFLED_AT_ONCE))
            self._block = shuffled(places, size, derive(self._plan.seed, "order", cycle)).tolist()
            self._block_key = cycle, block, size
        return self._block[in_block]

    def one_pass(self) -> Iterator[ReadRequest]:
        return self.rest_of_pass(Position())

    def rest_of_pass(self, position: Position) -> Iterator[ReadRequest]:
        plan, size, cycle = self._plan, self._plan.size or 0, position.cycle
        if not self.steps():
            raise plan.too_small(size)
        per_rank = plan.batch_size // plan.ranks
        last_start = size - plan.batch_size if plan.drop_last else size - 1
        for offset in range(position.offset, last_start + 1, plan.batch_size):
            end = offset + plan.batch_size
            after = (
                Position(cycle + 1) if plan.trains and end > last_start else Position(cycle, end)
            )
            places = range(offset, min(size, end))
            by_rank = [places[rank * per_rank :][:per_rank] for rank in range(plan.ranks)]
            request = _request(plan.rank, Position(cycle, offset), after, by_rank)
            request.indices = [self._index(cycle, place, size) for place in request.indices]
            yield request


def _as_indices(batch: Any) -> list[Any]:
    """What a sampler yielded, as a list of plain indices."""
    batch = batch.tolist() if hasattr(batch, "tolist") else batch
    if isinstance(batch, str) or not isinstance(batch, Sequence | Iterator):
        return [batch]
    return [index.item() if hasattr(index, "item") else index for index in batch]


class SamplerOrder:
    """The order of a user's batch sampler, which every rank runs with the same seed.

    If all ranks get the same batches, those are the global ones. Otherwise a global batch joins
    one batch of each rank.
    """

    def __init__(self, plan: BatchPlan, sampler: Any, group: ControlGroup) -> None:
        self._plan = plan
        self._sampler = sampler
        self._group = group
        self._parts = [part for part in walk(sampler, plan.dataset) if part is not plan.dataset]
        self._generators = generators_of(sampler, plan.dataset)
        self._initial_states = self._states = states_of(self._generators)
        """The generators have these only while this order draws. Another loader may share them."""
        self._one_pass: list[ReadRequest] | None = None
        self._cycle = -1
        self._source: Iterator[ReadRequest] = iter(())
        self._latest: deque[ReadRequest] = deque(maxlen=_MAX_PREFETCHED)
        """Workers ask ahead of the steps. What they were given in vain is given again."""

    def steps(self) -> int | None:
        """About how many batches a pass has. Only reading it tells for certain."""
        lengths: list[Any] = self._group.gather(length(self._sampler))
        if None in lengths:
            return None
        limit = self._plan.limit
        return min(max(lengths), -(-limit // self._plan.batch_size)) if limit else max(lengths)

    def _chunks(self, cycle: int) -> Iterator[list[list[Any]]]:
        """Yield this rank's batches, many at a time. After the end of the pass, yield none."""
        batches = None
        for number in itertools.count():
            seed_all(derive(self._plan.seed, self._plan.split, "sampler", cycle, number))
            with SeededEntropy(), preserved_generators(self._generators):
                load_states(self._generators, self._states)
                if batches is None:
                    batches = iter(self._sampler)
                chunk = list(map(_as_indices, itertools.islice(batches, _BATCHES_AT_ONCE)))
                self._states = states_of(self._generators)
            yield chunk

    def _global_batches(self, cycle: int) -> Iterator[list[Any]]:
        """Yield the indices of each global batch of a pass."""
        distinct_ranks: list[int] = []
        for chunk in self._chunks(cycle):
            chunks = self._group.gather(chunk)
            if not any(chunks):
                return
            if not distinct_ranks:
                distinct_ranks = sorted({chunks.index(of_rank) for of_rank in chunks})
            distinct_chunks = [chunks[rank] for rank in distinct_ranks]
            for batches in itertools.zip_longest(*distinct_chunks, fillvalue=[]):
                yield list(itertools.chain(*batches))

    def _requests(self, cycle: int) -> Iterator[ReadRequest]:
        plan = self._plan
        # A DistributedSampler repeats samples to even out the ranks. A result counts each once.
        has_repeats = any(isinstance(part, DistributedSampler) for part in self._parts)
        offset = 0
        seen: set[Any] = set()
        for batch in self._global_batches(cycle):
            if has_repeats and not plan.trains:
                batch = [index for index in dict.fromkeys(batch) if index not in seen]
                seen.update(batch)
            if plan.limit:
                batch = batch[: plan.limit - offset]
            if batch:
                start = Position(cycle, offset)
                offset += len(batch)
                yield _request(plan.rank, start, Position(cycle, offset), divide(batch, plan.ranks))
            if offset == plan.limit:
                break
        if not offset:
            raise plan.too_small(0)

    def _set_epoch(self, cycle: int) -> None:
        for part in self._parts:
            if callable(getattr(type(part), "set_epoch", None)):
                part.set_epoch(cycle)

    def _begin(self, cycle: int) -> None:
        """Go to the start of a pass, through the earlier ones if the sampler's state carries on."""
        if cycle <= self._cycle:
            self._cycle, self._states = -1, self._initial_states
        for earlier in range(self._cycle + 1, cycle):
            self._set_epoch(earlier)
            markers = change_markers(self._sampler)
            deque(self._requests(earlier), maxlen=0)
            carries = bool(self._generators) or change_markers(self._sampler) != markers
            if not any(self._group.gather(carries)):
                break
        self._set_epoch(cycle)
        self._cycle, self._source = cycle, self._requests(cycle)
        self._latest.clear()

    def one_pass(self) -> list[ReadRequest]:
        """The requests of the first pass. Only the first call needs the other ranks."""
        self._one_pass = self._one_pass or list(self.rest_of_pass(Position()))
        return self._one_pass

    def rest_of_pass(self, position: Position) -> Iterator[ReadRequest]:
        if position.cycle != self._cycle or not self._plan.trains:
            self._begin(position.cycle)
        yield from [request for request in self._latest if request.start.offset >= position.offset]
        for request in self._source:
            if request.start.offset >= position.offset:
                self._latest.append(request)
                yield request
