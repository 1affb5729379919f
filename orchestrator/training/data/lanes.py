"""Reading a stream in lanes, from any place in it.

A lane is one reader of a stream: a rank itself, or one of its loader workers. It cuts its samples
into units, each of which is a rank's share of one global batch.
"""

import copy
import itertools
import logging
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, TypedDict

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ..randomness import SeededEntropy, derive, load_states, seed_all, states_of
from .attributes import change_markers, fingerprint, generators_of, walk
from .libraries import set_epoch
from .plan import BatchPlan, divide
from .workers import hide_worker

logger = logging.getLogger(__name__)

SEEDED_ALIKE = 16
"""So many samples at the start of a pass get the same random numbers in all lanes. A stream can
then shuffle its files before it shards them, and lanes that read the same can be recognised."""
HEAD = 256
"""So many samples at the start of a pass are compared between lanes."""
_SKIPPED_AT_ONCE = 1024
_END = object()


class LanePlace(TypedDict, total=False):
    """Where a lane is in a pass. Checkpoints hold these keys."""

    read: int
    """How many samples have been handed out."""
    state: Any
    """The stream's own `state_dict()` after them."""
    earlier: tuple[int, Any]
    """`read` and `state` one unit before."""
    last: int
    """The fingerprint of the last sample."""
    generators: list[Any]
    """The states of the stream's own generators as the pass began."""
    carries: bool
    """Whether the latest pass changed the stream in another way, so passes depend on each other."""


@dataclass
class Unit:
    """One rank's share of a global batch, and the lane's place after it."""

    worker: int
    batches: list[Any]
    sizes: list[int | None]
    samples: int
    place: LanePlace
    head: list[int] = field(default_factory=list)
    """The fingerprints of those of its samples that are among the first of the pass."""


@dataclass
class PassEnd:
    """What a lane yields after the last unit of a pass."""

    worker: int
    rest: list[Any]
    """The samples that didn't fill a unit, if the plan drops an incomplete batch."""
    place: LanePlace
    """At the start of the next pass."""
    head: list[int] = field(default_factory=list)


def state_of(stream: Any) -> Any:
    """A copy of the stream's `state_dict()`, or None if it has no such method."""
    return copy.deepcopy(stream.state_dict()) if hasattr(stream, "state_dict") else None


def collate_unit(
    plan: BatchPlan, samples: list[Any], seed: int
) -> tuple[list[Any], list[int | None]]:
    """The micro-batches that a unit's samples make, and their sizes."""
    seed_all(seed)
    if plan.is_batched:
        return [plan.collate(samples[0])], [None]
    parts = divide(samples, min(plan.micro_batches, len(samples)))
    return [plan.collate(part) for part in parts], [len(part) for part in parts]


def _unshare_counters(stream: Any) -> None:
    """Copy scalars out of shared memory. Hugging Face's workers would all add to one epoch."""
    for part in walk(stream):
        if isinstance(part, torch.Tensor) and not part.dim() and part.is_shared():
            part.data = part.clone()


def _skip(samples: Iterator[Any], count: int) -> Generator[None, None, Any]:
    """Pass over `count` samples and return the last. Yields now and then, as a sign of life."""
    last = None
    for number, sample in enumerate(itertools.islice(samples, count), 1):
        last = sample
        if number % _SKIPPED_AT_ONCE == 0:
            yield None
    return last


@dataclass
class Lanes(IterableDataset[Unit | PassEnd | None]):
    """A rank's lanes. Iterating yields the units of this process's lane, or None while it skips."""

    plan: BatchPlan
    unit_size: int
    rank: int
    """0 on a rank that must read just what rank 0 does."""
    cycle: int
    places: list[LanePlace]
    """One for each lane."""
    initial_state: Any
    """The state that the stream was built with, if it has one."""
    exact_resume: bool
    is_fresh: bool
    """Whether this copy of the stream has yet to be read."""
    notes_head: bool

    def __iter__(self) -> Iterator[Unit | PassEnd | None]:
        info = get_worker_info()
        worker = info.id if info else 0
        is_only_lane = len(self.places) == 1
        if info:
            _unshare_counters(self.plan.dataset)
            if is_only_lane:
                hide_worker()
        if is_only_lane and not (self.is_fresh and self.plan.trains):
            self._rewind()
        place = self.places[worker]
        if not (is_only_lane and self.plan.trains):  # Several lanes start each pass together.
            yield from self._rest_of_pass(worker, self.cycle, place)
            return
        if self.is_fresh and self.exact_resume and place.get("carries"):
            logger.info(
                "The %s stream changes from pass to pass, so its earlier ones are read again.",
                self.plan.split,
            )
            for cycle in range(self.cycle):
                yield from _skip(self._start(worker, cycle), sys.maxsize)
        for cycle in itertools.count(self.cycle):
            place = yield from self._rest_of_pass(worker, cycle, place)

    def _rewind(self) -> None:
        if self.initial_state is not None:
            self.plan.dataset.load_state_dict(copy.deepcopy(self.initial_state))

    def _seeded_samples(self, worker: int, cycle: int, first: int) -> Iterator[Any]:
        """Iterate the stream, with each sample's random numbers set by its place in the pass."""
        plan, may_be_random = self.plan, self.plan.may_be_random
        shared_seed = plan.pass_seed(cycle)
        lane_seed = derive(shared_seed, self.rank, worker) if self.rank or worker else shared_seed
        seed_all(shared_seed - 1)
        with SeededEntropy():
            stream = iter(plan.dataset)
        for index in range(first, plan.limit or sys.maxsize):
            if may_be_random:
                seed_all((shared_seed if index < SEEDED_ALIKE else lane_seed) + index)
                with SeededEntropy():
                    sample = next(stream, _END)
            else:
                sample = next(stream, _END)
            if sample is _END:
                return
            yield sample

    def _start(self, worker: int, cycle: int, state: Any = None, read: int = 0) -> Iterator[Any]:
        """The samples of a pass from its start, or from its `state` after `read` of them."""
        set_epoch(self.plan.dataset, cycle)
        if state is not None:
            self.plan.dataset.load_state_dict(copy.deepcopy(state))
        return self._seeded_samples(worker, cycle, read)

    def _reread_last_unit(
        self, worker: int, cycle: int, place: LanePlace
    ) -> tuple[Iterator[Any], int]:
        """Read the last unit again. Returns the samples after it, and its last's fingerprint."""
        read, state = place["earlier"]
        samples = self._start(worker, cycle, state, read)
        unit = list(itertools.islice(samples, place["read"] - read))
        return samples, fingerprint(unit[-1:])

    def _resume(
        self, worker: int, cycle: int, place: LanePlace
    ) -> Generator[None, None, Iterator[Any]]:
        """Go to `place`, and return the samples from there on.

        A state may not hold the whole place: Hugging Face's leaves out the shuffle buffer. So it
        is trusted only if it gives the last unit again. Otherwise the pass is read from its start.
        """
        read, state, split = place.get("read", 0), place.get("state"), self.plan.split
        is_uncheckable = state is not None and "earlier" not in place
        if not (read and self.exact_resume) or is_uncheckable:
            return self._start(worker, cycle, state, read)
        undo = self._prepare_undo()
        try:
            if state is not None:
                samples, last = self._reread_last_unit(worker, cycle, place)
                if last == place["last"]:
                    return samples
                undo()
                _, last_again = self._reread_last_unit(worker, cycle, place)
                if last_again != last:  # Its samples never repeat, so they prove nothing.
                    return self._start(worker, cycle, state, read)
        except Exception as error:  # Hugging Face's raises in a worker, once it is shuffled.
            logger.info("The %s stream can't go on from its state: %r", split, error)
            state = None
        undo()
        logger.info(
            "No state tells the %s stream's place, so %d samples are read again.", split, read
        )
        samples = self._start(worker, cycle)
        last_sample = yield from _skip(samples, read)
        last = fingerprint([last_sample])
        if last == place.get("last", last):
            return samples
        if state:  # The samples themselves have changed, so nothing speaks against the state.
            undo()
            return self._start(worker, cycle, state, read)
        logger.warning(
            f"Sample {read} of the {split} stream is not what it was. If its order depends on the "
            "clock, or on a filter that has changed, this pass will repeat some samples and miss "
            "others. Give it a state_dict()."
        )
        return samples

    def _prepare_undo(self) -> Callable[[], None]:
        """A function that puts the stream back as it is at this moment, the start of a pass."""
        stream = self.plan.dataset
        generators = generators_of(stream)
        states = states_of(generators)
        # Hugging Face keeps a loaded state for later, and the initial one fits no single worker.
        stateful = [part for part in walk(stream) if hasattr(type(part), "load_state_dict")]
        attributes = [dict(vars(part)) for part in stateful]

        def undo() -> None:
            self._rewind()
            for part, before in zip(stateful, attributes, strict=True):
                vars(part).update(before)
            load_states(generators, states)

        return undo

    def _rest_of_pass(
        self, worker: int, cycle: int, start: LanePlace
    ) -> Generator[Unit | PassEnd | None, None, LanePlace]:
        """Yield the units from `start` on, and return the place at the start of the next pass."""
        plan, stream = self.plan, self.plan.dataset
        generators = generators_of(stream)
        load_states(generators, start.get("generators", ()))
        place = start | LanePlace(generators=states_of(generators))
        set_epoch(stream, cycle)
        markers = change_markers(stream)
        samples = yield from self._resume(worker, cycle, place)
        lane = (self.rank, worker) if self.rank or worker else ()
        while True:
            taken = list(itertools.islice(samples, self.unit_size))
            read = place.get("read", 0)
            in_head = max(0, HEAD - read) if self.notes_head else 0
            head = [fingerprint(sample) for sample in taken[:in_head]]
            if not taken or (plan.drop_last and len(taken) < self.unit_size):
                break
            in_batch = read % plan.batch_size
            seed = plan.collate_seed(cycle, read - in_batch, in_batch // self.unit_size, *lane)
            place = place | LanePlace(read=read + len(taken), earlier=(read, place.get("state")))
            if plan.trains:
                place |= LanePlace(state=state_of(stream), last=fingerprint(taken[-1:]))
            batches, sizes = collate_unit(plan, taken, seed)
            yield Unit(worker, batches, sizes, len(taken), place, head)
        set_epoch(stream, cycle)
        self._rewind()
        carries = self.initial_state is None and change_markers(stream) != markers
        next_start = LanePlace(generators=states_of(generators), carries=carries)
        yield PassEnd(worker, taken, next_start, head)
        return next_start
