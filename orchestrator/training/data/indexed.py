"""The feed of a map-style dataset."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from torch.utils.data import Dataset, Subset

from ...errors import UsageError
from ..control_group import ControlGroup
from ..randomness import (
    derive,
    generator_state,
    global_states,
    preserved_generators,
    reseed,
    seed_all,
)
from .attributes import fingerprint, generators_of
from .orders import ReadRequest, SamplerOrder, SeededOrder
from .plan import BatchPlan, Position, RankShare, divide, length
from .workers import in_workers

_COMPARED_SAMPLES = 4
"""By how many samples the ranks' datasets are compared."""


def _has_getitems(dataset: Any) -> bool:
    """Whether the dataset reads a list of indices at once. A Subset's `__getitems__` only loops."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


class _ShareReader:
    """Reads and collates a request, with the same result in the rank's process and in a worker."""

    def __init__(self, plan: BatchPlan, takes_lists: bool) -> None:
        self.plan = plan
        self._takes_lists = takes_lists
        self._uses_getitems = _has_getitems(plan.dataset)
        self._salts: dict[Any, int] = {}
        """For each generator that the dataset holds, a hash of the seed that the user gave it."""
        self.find_generators()

    def find_generators(self) -> None:
        self._salts = {
            generator: self._salts.get(generator) or fingerprint(generator_state(generator))
            for generator in generators_of([self.plan.dataset, self.plan.collate])
        }

    def _seed(self, seed: int) -> None:
        """Seed the global generators and the dataset's, whose copies in workers would be alike."""
        seed_all(seed)
        for generator, salt in self._salts.items():
            reseed(generator, derive(seed, salt))

    def _rng_states(self) -> tuple[Any, ...]:
        states = [fingerprint(generator_state(generator)) for generator in self._salts]
        return global_states(), states

    def _read(self, indices: Sequence[Any], seed: int) -> Any:
        """The samples of one micro-batch. `seed` is that of the first."""
        dataset = self.plan.dataset
        if self.plan.is_batched:
            self._seed(seed)
            return dataset[indices if self._takes_lists else indices[0]]
        if self._uses_getitems:
            self._seed(seed)
            before = self._rng_states()
            samples = dataset.__getitems__(list(indices))
            getitem = getattr(type(dataset), "__getitem__", None)
            if getitem in (None, Dataset.__getitem__) or self._rng_states() == before:
                return samples
            self._uses_getitems = False  # A sample's random numbers must not depend on its batch.
        if not self.plan.may_be_random:
            return [dataset[index] for index in indices]
        samples = []
        for offset, index in enumerate(indices):
            self._seed(seed + offset)
            samples.append(dataset[index])
        return samples

    def fingerprints(self, indices: Sequence[int]) -> list[int]:
        """The fingerprints of these samples, read with the same random numbers on every rank."""
        fingerprints = []
        has_other_keys = suppress(LookupError, TypeError, NotImplementedError)  # For a sampler.
        with preserved_generators(list(self._salts)), has_other_keys:
            for index in indices:
                seed_all(index)
                for generator in self._salts:
                    reseed(generator, index)
                fingerprints.append(fingerprint(self.plan.dataset[index]))
        return fingerprints

    def __getitem__(self, request: ReadRequest) -> RankShare:
        with preserved_generators(list(self._salts)):  # The solver may use them too.
            return self._share(request)

    def _share(self, request: ReadRequest) -> RankShare:
        plan, start = self.plan, request.start
        count = 1 if request.is_filler else min(plan.micro_batches, len(request.indices))
        parts = divide(request.indices, count)
        first_seed = plan.pass_seed(start.cycle) + request.first
        seeds = itertools.accumulate(map(len, parts), initial=first_seed)
        samples = [self._read(part, seed) for part, seed in zip(parts, seeds, strict=False)]
        self._seed(plan.collate_seed(start.cycle, start.offset, plan.rank))
        batches = [plan.collate(part) for part in samples]
        is_counted = self._takes_lists or not plan.is_batched
        sizes: list[int | None] = [len(part) if is_counted else None for part in parts]
        if request.is_filler:
            sizes = [0]
        share = RankShare(batches, sizes, request.samples, request.after)
        share.fill(min(plan.micro_batches, request.largest))
        return share


class IndexedFeed:
    """A `Feed` in which each rank reads its own samples by their indices."""

    is_stream = False

    def __init__(
        self,
        plan: BatchPlan,
        order: SeededOrder | SamplerOrder,
        group: ControlGroup,
        takes_lists: bool = False,
    ) -> None:
        """`takes_lists` says that `dataset[indices]` gives a whole batch."""
        self.plan = plan
        self.position = Position()
        self._order = order
        self._reader = _ShareReader(plan, takes_lists)
        self._group = group
        self._is_checked = group.size == 1 or getattr(plan.dataset, "divides_itself", None) is False

    def expected_steps(self) -> int | None:
        return self._order.steps()

    def exact_steps(self) -> int | None:
        return self._order.steps() if isinstance(self._order, SeededOrder) else None

    def _requests(self, position: Position, is_endless: bool) -> Iterator[ReadRequest]:
        yield from self._order.rest_of_pass(position)
        if is_endless:
            for cycle in itertools.count(position.cycle + 1):
                yield from self._order.rest_of_pass(Position(cycle))

    def _read(self, requests: Iterable[ReadRequest]) -> Iterator[RankShare]:
        self._reader.find_generators()
        if self.plan.workers:
            return in_workers(self._reader, self.plan.workers, requests)
        return map(self._reader.__getitem__, requests)

    def _require_same_on_all_ranks(self) -> None:
        """Refuse a dataset that differs between ranks: they would miss and repeat samples."""
        size = length(self.plan.dataset) or 0
        indices = [size * number // _COMPARED_SAMPLES for number in range(_COMPARED_SAMPLES)]
        first, again = (self._reader.fingerprints(indices if size else []) for _ in range(2))
        sizes, samples, repeats = zip(
            *self._group.gather((size, first, first == again)), strict=True
        )
        if min(sizes) != max(sizes):
            difference = f"has from {min(sizes):,} to {max(sizes):,} samples"
        elif all(repeats) and any(of_rank != first for of_rank in samples):
            difference = "has other samples"
        else:
            return
        raise UsageError(
            f"The {self.plan.split} dataset {difference} on each rank. orch divides it, so every "
            "rank must return all of it in one order: don't shard it, and sort any list of files. "
            "If its samples differ only in something like a local path, give it the attribute "
            "divides_itself = False."
        )

    def prepare(self, position: Position) -> None:
        if not self._is_checked:
            self._require_same_on_all_ranks()
            self._is_checked = True
        if not self.plan.trains:
            self._order.one_pass()

    def shares(
        self, position: Position, steps: int | None, may_change: bool = False
    ) -> Generator[RankShare, None, None]:
        self.position = position
        remaining = steps
        while remaining != 0:
            markers = self.plan.change_markers() if may_change and self.plan.workers else None
            requests = self._requests(self.position, is_endless=steps is not None)
            for share in self._read(itertools.islice(requests, remaining)):
                self.position = share.after
                remaining = None if remaining is None else remaining - 1
                yield share
                if markers is not None and self.plan.change_markers() != markers:
                    break  # The workers have an old copy, so new ones take over.
            else:
                break
        if steps is None:
            self.position = Position(position.cycle + 1)

    def shares_alone(self) -> Generator[RankShare, None, None]:
        yield from self._read(self._order.one_pass())

    def close(self) -> None:
        """Do nothing: the workers end with `shares`."""
