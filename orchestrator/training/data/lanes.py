"""One reader of a stream: a rank itself, or one of its workers. It cuts its samples into units, each a rank's share."""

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
from .attributes import fingerprint, generators_of, outline, walk
from .libraries import set_epoch
from .plan import BatchPlan, divide
from .workers import hide_worker

logger = logging.getLogger(__name__)

SEEDED_ALIKE = 16
"""So many samples at the start of a pass get the same random numbers in all lanes. A stream can then shuffle its
files before it divides them, and lanes that read the same stream can be recognised."""
HEAD = 256
"""So many samples at the start of a pass are compared between lanes."""
_SKIPPED_AT_ONCE = 1024
_END = object()


class Place(TypedDict, total=False):
    """Where a lane is in a pass. Checkpoints hold it."""

    read: int
    """Samples that have been handed out."""
    state: Any
    """The stream's own `state_dict()` after them."""
    earlier: tuple[int, Any]
    """`read` and `state` one unit before."""
    last: int
    """The fingerprint of the last of them."""
    generators: list[Any]
    """The states of the stream's own generators as the pass began."""
    carries: bool
    """Whether the latest pass changed the stream in some other way, so that a pass depends on those before."""


@dataclass
class Unit:
    worker: int
    batches: list[Any]
    sizes: list[int | None]
    samples: int
    place: Place
    head: list[int] = field(default_factory=list)
    """The fingerprints of those of its samples that are among the first of the pass."""


@dataclass
class PassEnd:
    worker: int
    rest: list[Any]
    """The samples that didn't fill a unit, if the plan drops an incomplete batch."""
    place: Place
    """At the start of the next pass."""
    head: list[int] = field(default_factory=list)


def state_of(stream: Any) -> Any:
    return copy.deepcopy(stream.state_dict()) if hasattr(stream, "state_dict") else None


def make_unit(plan: BatchPlan, samples: list[Any], seed: int) -> tuple[list[Any], list[int | None]]:
    """The batches of a rank's share, and their sizes."""
    seed_all(seed)
    if plan.is_batched:
        return [plan.collate(samples[0])], [None]
    parts = divide(samples, min(plan.parts, len(samples)))
    return [plan.collate(part) for part in parts], [len(part) for part in parts]


@dataclass
class Lanes(IterableDataset[Unit | PassEnd | None]):
    """A rank's lanes. Iterating gives the units of this process's lane, and None now and then while it skips."""

    plan: BatchPlan
    unit_size: int
    rank: int
    """0 on a rank that must read just what rank 0 does."""
    cycle: int
    places: list[Place]
    """One for each lane."""
    initial: Any
    """The state that the stream was built with, if it has one."""
    resumes_exactly: bool
    is_fresh: bool
    """Whether this copy of the stream has yet to be read."""
    notes_head: bool

    def __iter__(self) -> Iterator[Unit | PassEnd | None]:
        info = get_worker_info()
        worker, stream = info.id if info else 0, self.plan.dataset
        for part in walk(stream) if info else ():
            if isinstance(part, torch.Tensor) and not part.dim() and part.is_shared():
                part.data = (
                    part.clone()
                )  # Hugging Face's workers share the epoch, and would all add to it.
        if info and len(self.places) == 1:
            hide_worker()
        if len(self.places) == 1 and not (self.is_fresh and self.plan.trains):
            self._rewind()
        place = self.places[worker]
        is_lasting = (
            self.plan.trains and len(self.places) == 1
        )  # Several lanes start each pass together.
        if is_lasting and self.is_fresh and self.resumes_exactly and place.get("carries"):
            logger.info(
                "The %s stream changes from pass to pass, so its earlier ones are read again.",
                self.plan.split,
            )
            for cycle in range(self.cycle):
                yield from self._skip(self._start(worker, cycle), sys.maxsize)
        for cycle in itertools.count(self.cycle) if is_lasting else [self.cycle]:
            place = yield from self._pass(worker, cycle, place)

    def _rewind(self) -> None:
        if self.initial is not None:
            self.plan.dataset.load_state_dict(copy.deepcopy(self.initial))

    def _samples(self, worker: int, cycle: int, first: int) -> Iterator[Any]:
        plan, draws = self.plan, self.plan.draws
        shared_seed = plan.pass_seed(cycle)
        own_seed = derive(shared_seed, self.rank, worker) if self.rank or worker else shared_seed
        seed_all(shared_seed - 1)
        with SeededEntropy():
            stream = iter(plan.dataset)
        for place in range(first, plan.limit or sys.maxsize):
            if draws:
                seed_all((shared_seed if place < SEEDED_ALIKE else own_seed) + place)
                with SeededEntropy():
                    sample = next(stream, _END)
            else:
                sample = next(stream, _END)
            if sample is _END:
                return
            yield sample

    def _start(self, worker: int, cycle: int, state: Any = None, read: int = 0) -> Iterator[Any]:
        """The samples of a pass from its start, or from the stream's `state` after `read` of them."""
        stream = self.plan.dataset
        set_epoch(stream, cycle)
        if state is not None:
            stream.load_state_dict(copy.deepcopy(state))
        return self._samples(worker, cycle, read)

    def _skip(self, samples: Iterator[Any], count: int) -> Generator[None, None, Any]:
        """Pass over `count` samples, and return the last."""
        last = None
        for number, sample in enumerate(itertools.islice(samples, count), 1):
            last = sample
            if number % _SKIPPED_AT_ONCE == 0:
                yield None
        return last

    def _from_earlier_state(
        self, worker: int, cycle: int, place: Place
    ) -> tuple[Iterator[Any], int]:
        """The samples after the last unit, which is read again from the state before it, and its fingerprint now."""
        read, state = place["earlier"]
        samples = self._start(worker, cycle, state, read)
        return samples, fingerprint(list(itertools.islice(samples, place["read"] - read))[-1:])

    def _resume(
        self, worker: int, cycle: int, place: Place
    ) -> Generator[None, None, Iterator[Any]]:
        """Go to `place`, and return the samples from there on.

        A state may not hold the place: Hugging Face's leaves out the shuffle buffer. So it must first give the last
        unit again. Otherwise the pass is read from its start.
        """
        read, state, split = place.get("read", 0), place.get("state"), self.plan.split
        if not (read and self.resumes_exactly) or (state is not None and "earlier" not in place):
            return self._start(worker, cycle, state, read)
        take_back = self._undoing()
        try:
            if state is not None:
                samples, last = self._from_earlier_state(worker, cycle, place)
                if last == place["last"]:
                    return samples
                take_back()
                if (
                    self._from_earlier_state(worker, cycle, place)[1] != last
                ):  # Its samples never repeat.
                    return self._start(worker, cycle, state, read)
        except (
            Exception
        ) as error:  # As Hugging Face's does in one of several workers, once it is shuffled.
            logger.info("The %s stream can't go on from its state: %r", split, error)
            state = None
        take_back()
        logger.info(
            "No state tells the %s stream's place, so %d samples are read again.", split, read
        )
        samples = self._start(worker, cycle)
        last = fingerprint([(yield from self._skip(samples, read))])
        if last == place.get("last", last):
            return samples
        if state:  # The samples themselves have changed, so nothing speaks against the state.
            take_back()
            return self._start(worker, cycle, state, read)
        logger.warning(
            "Sample %d of the %s stream is not what it was. If its order depends on the clock, or on a filter that "
            "has changed, this pass will repeat some samples and miss others. Give it a state_dict().",
            *(read, split),
        )
        return samples

    def _undoing(self) -> Callable[[], None]:
        """A function that puts the stream back as it is now, at the start of a pass."""
        stream = self.plan.dataset
        generators = generators_of(stream)
        states = states_of(generators)
        # Hugging Face's streams keep a loaded state for later, and `initial` doesn't fit one of several workers.
        attributes = [
            (vars(part), dict(vars(part)))
            for part in walk(stream)
            if hasattr(type(part), "load_state_dict")
        ]

        def take_back() -> None:
            self._rewind()
            for now, before in attributes:
                now.update(before)
            load_states(generators, states)

        return take_back

    def _pass(
        self, worker: int, cycle: int, start: Place
    ) -> Generator[Unit | PassEnd | None, None, Place]:
        """Give the rest of a pass, and return the place at the start of the next."""
        plan, stream, start = self.plan, self.plan.dataset, copy.copy(start)
        generators = generators_of(stream)
        load_states(generators, start.get("generators", ()))
        start["generators"] = states_of(generators)
        set_epoch(stream, cycle)
        before, place = outline(stream), start
        samples = yield from self._resume(worker, cycle, start)
        while True:
            taken, read = list(itertools.islice(samples, self.unit_size)), place.get("read", 0)
            head = (
                [fingerprint(sample) for sample in taken[: max(0, HEAD - read)]]
                if self.notes_head
                else []
            )
            if not taken or (plan.drops_rest and len(taken) < self.unit_size):
                break
            within = read % plan.batch_size
            lane = (self.rank, worker) if self.rank or worker else ()
            seed = plan.collate_seed(cycle, read - within, within // self.unit_size, *lane)
            place = place | Place(read=read + len(taken), earlier=(read, place.get("state")))
            if plan.trains:
                place |= Place(state=state_of(stream), last=fingerprint(taken[-1:]))
            yield Unit(worker, *make_unit(plan, taken, seed), len(taken), place, head)
        set_epoch(stream, cycle)
        self._rewind()
        following = Place(generators=states_of(generators))
        following["carries"] = self.initial is None and outline(stream) != before
        yield PassEnd(worker, taken, following, head)
        return following
