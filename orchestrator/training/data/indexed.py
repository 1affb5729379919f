"""The batches of a map-style dataset."""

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
from .orders import Request, SamplerOrder, SeededOrder
from .plan import BatchPlan, Position, RankShare, divide, length
from .workers import in_workers

_COMPARED = 4
"""Samples by which the ranks' datasets are compared."""


def _reads_in_batches(dataset: Any) -> bool:
    while (
        type(dataset) is Subset
    ):  # Its `__getitems__` is only a loop, unless the dataset under it has one.
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


class _Reader:
    """Reads and collates a request, in the rank's process or in a worker, with the same result."""

    def __init__(self, plan: BatchPlan, takes_lists: bool) -> None:
        self.plan, self._takes_lists = plan, takes_lists
        self._is_batchwise = _reads_in_batches(plan.dataset)
        self._salts: dict[Any, int] = {}
        """For each generator that the dataset holds, a digest of the seed that the user gave it."""
        self.find_generators()

    def find_generators(self) -> None:
        self._salts = {
            generator: self._salts.get(generator) or fingerprint(generator_state(generator))
            for generator in generators_of([self.plan.dataset, self.plan.collate])
        }

    def _seed(self, seed: int) -> None:
        """Seed the dataset's own generators too. Each worker's copy of them would draw the same as the others'."""
        seed_all(seed)
        for generator, salt in self._salts.items():
            reseed(generator, derive(seed, salt))

    def _states(self) -> tuple[Any, ...]:
        return global_states(), [
            fingerprint(generator_state(generator)) for generator in self._salts
        ]

    def _read(self, indices: Sequence[Any], seed: int) -> Any:
        plan, dataset = self.plan, self.plan.dataset
        if plan.is_batched:
            self._seed(seed)
            return dataset[indices if self._takes_lists else indices[0]]
        if self._is_batchwise:
            self._seed(seed)
            before = self._states()
            samples = dataset.__getitems__(list(indices))
            has_no_other_way = getattr(type(dataset), "__getitem__", None) in (
                None,
                Dataset.__getitem__,
            )
            if has_no_other_way or self._states() == before:
                return samples
            self._is_batchwise = (
                False  # It draws, and a sample's numbers must not depend on its batch.
            )
        if not plan.draws:
            return [dataset[index] for index in indices]
        samples = []
        for place, index in enumerate(indices):
            self._seed(seed + place)
            samples.append(dataset[index])
        return samples

    def fingerprints(self, indices: Sequence[int]) -> list[int]:
        """Of these samples, read with the same random numbers on every rank."""
        found = []
        with (
            preserved_generators(list(self._salts)),
            suppress(LookupError, TypeError, NotImplementedError),
        ):  # A sampler may use other keys.
            for index in indices:
                seed_all(index)
                for generator in self._salts:
                    reseed(generator, index)
                found.append(fingerprint(self.plan.dataset[index]))
        return found

    def __getitem__(self, request: Request) -> RankShare:
        if not self._salts:
            return self._share(request)
        with preserved_generators(list(self._salts)):  # The solver may use them too.
            return self._share(request)

    def _share(self, request: Request) -> RankShare:
        plan, start = self.plan, request.start
        parts = divide(
            request.indices, 1 if request.is_filler else min(plan.parts, len(request.indices))
        )
        seeds = itertools.accumulate(
            map(len, parts), initial=plan.pass_seed(start.cycle) + request.first
        )
        read = [self._read(part, seed) for part, seed in zip(parts, seeds, strict=False)]
        self._seed(plan.collate_seed(start.cycle, start.offset, plan.rank))
        is_counted = self._takes_lists or not plan.is_batched
        sizes = [0 if request.is_filler else len(part) if is_counted else None for part in parts]
        share = RankShare(
            [plan.collate(samples) for samples in read], sizes, request.samples, request.after
        )
        share.fill(min(plan.parts, request.largest))
        return share


class IndexedFeed:
    is_stream = False

    def __init__(
        self,
        plan: BatchPlan,
        order: SeededOrder | SamplerOrder,
        control_group: ControlGroup,
        takes_lists: bool = False,
    ) -> None:
        self.plan, self._order, self._reader = plan, order, _Reader(plan, takes_lists)
        self._control_group, self.position = control_group, Position()
        self._is_checked = (
            control_group.size == 1 or getattr(plan.dataset, "divides_itself", None) is False
        )

    def expected_steps(self) -> int | None:
        return self._order.steps()

    def exact_steps(self) -> int | None:
        return self._order.steps() if isinstance(self._order, SeededOrder) else None

    def _requests(self, position: Position, is_endless: bool) -> Iterator[Request]:
        yield from self._order.rest_of_pass(position)
        for cycle in itertools.count(position.cycle + 1) if is_endless else ():
            yield from self._order.rest_of_pass(Position(cycle))

    def _read(self, requests: Iterable[Request]) -> Iterator[RankShare]:
        self._reader.find_generators()
        if self.plan.workers:
            return in_workers(self._reader, self.plan.workers, requests)
        return map(self._reader.__getitem__, requests)

    def _require_same_on_all_ranks(self) -> None:
        """Each rank reads its share by index, so with another dataset it would miss some samples and repeat others."""
        size = length(self.plan.dataset)
        indices = [size * number // _COMPARED for number in range(_COMPARED)] if size else []
        first, again = (self._reader.fingerprints(indices) for _ in range(2))
        of_ranks = self._control_group.gather((size, first, first == again))
        sizes = sorted({size or 0 for size, _, _ in of_ranks})
        is_repeatable = all(is_repeatable for _, _, is_repeatable in of_ranks)
        if len(sizes) > 1 or (is_repeatable and any(own != first for _, own, _ in of_ranks)):
            how = (
                f"has from {sizes[0]:,} to {sizes[-1]:,} samples"
                if len(sizes) > 1
                else "has other samples"
            )
            raise UsageError(
                f"The {self.plan.split} dataset {how} on each rank. orch divides it, so every rank must return all of "
                "it in one order: don't shard it, and sort any list of files. If its samples differ only in something "
                "like a local path, give it the attribute divides_itself = False."
            )

    def prepare(self, position: Position) -> None:
        if not self._is_checked:
            self._require_same_on_all_ranks()
            self._is_checked = True
        if not self.plan.trains:
            self._order.one_pass()

    def shares(
        self, position: Position, steps: int | None, is_watched: bool = False
    ) -> Generator[RankShare, None, None]:
        self.position, left = position, steps
        while left != 0:
            seen = self.plan.outline() if is_watched and self.plan.workers else None
            requests = self._requests(self.position, is_endless=steps is not None)
            for share in self._read(itertools.islice(requests, left)):
                self.position = share.after
                left = None if left is None else left - 1
                yield share
                if seen is not None and self.plan.outline() != seen:
                    break  # The workers have an old copy, so new ones take over.
            else:
                break
        if steps is None:
            self.position = Position(position.cycle + 1)

    def shares_alone(self) -> Generator[RankShare, None, None]:
        yield from self._read(self._order.one_pass())

    def close(self) -> None:
        """Nothing outlives `shares`."""
