"""The batches of a stream. Each sample is read by one rank, which hands it on if it is in another's share."""

import itertools
import logging
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from ...errors import UsageError
from ...text import count
from ..control_group import ControlGroup
from ..randomness import derive, preserved_generators, states_of
from .attributes import fingerprint, generators_of
from .division import originals, start_alike
from .lanes import HEAD, SEEDED_ALIKE, Lanes, Place, Unit, make_unit
from .libraries import seed_webdataset
from .plan import BatchPlan, Position, RankShare, length
from .reading import Reading

logger = logging.getLogger(__name__)


@dataclass
class StreamOptions:
    workers: int
    """Among how many a rank's part is divided, if the stream does that."""
    resumes_exactly: bool
    is_per_rank: bool
    """Whether the plan's batch size is each rank's if the stream divides itself, as with a DataLoader."""
    initial: Callable[[], Any]
    """The state that the stream was built with."""


@dataclass
class _Layout:
    """Who reads. Checkpoints hold it."""

    ranks: int
    readers: list[int]
    """The ranks whose samples no earlier rank has."""
    workers: int
    is_repeatable: bool = False
    """Whether all ranks get the same samples in the same order."""


@dataclass(frozen=True)
class _Offer:
    """A unit that a rank holds for this step."""

    holder: int
    slot: int
    samples: int
    parts: int


class StreamFeed:
    is_stream = True

    def __init__(
        self,
        plan: BatchPlan,
        options: StreamOptions,
        control_group: ControlGroup,
        data_ranks: Sequence[int],
        progressed: Callable[[], None],
    ) -> None:
        """`data_ranks` tells, for each rank of the team, whose share it gets."""
        self.plan, self._options, self._control_group, self._progressed = (
            plan,
            options,
            control_group,
            progressed,
        )
        self._data_ranks = list(data_ranks)
        seed_webdataset(plan.dataset, derive(plan.seed, plan.split))
        self._generators = states_of(generators_of(plan.dataset))
        self._layout: _Layout | None = None
        self._reading: Reading | None = None
        self._is_fresh, self._is_open = True, False
        self.position = Position()
        self._live: list[int] = []
        """The readers that have units left in this pass."""
        self._pooled = 0
        """Samples of the readers' pooled rests that have been given out."""
        self._pool: list[Any] | None = None

    # Who reads.

    @property
    def is_divided(self) -> bool:
        return bool(self._layout and len(self._layout.readers) * self._layout.workers > 1)

    def _unit_size(self, layout: _Layout | None) -> int:
        plan = self.plan
        is_whole = self._options.is_per_rank and (
            not layout or len(layout.readers) > 1 or plan.batch_size % plan.ranks
        )
        return (
            1 if plan.is_batched else plan.batch_size if is_whole else plan.batch_size // plan.ranks
        )

    def _read(
        self, cycle: int, places: list[Place], layout: _Layout | None, rank: int | None = None
    ) -> Reading:
        """Without a layout, the lanes also note their first samples."""
        options, plan = self._options, self.plan
        lanes = Lanes(
            plan,
            self._unit_size(layout),
            self._control_group.rank if rank is None else rank,
            cycle,
            [Place(generators=self._generators) | place for place in places],
            options.initial(),
            options.resumes_exactly,
            self._is_fresh,
            notes_head=layout is None,
        )
        self._is_fresh &= bool(plan.workers) or len(places) > 1
        return Reading(lanes, self._progressed)

    def _find_layout(self, cycle: int, places: list[Place]) -> tuple[_Layout, Reading | None]:
        """Compare the first samples of all lanes. Returns the reading too, if it can go on."""
        control_group, workers = self._control_group, len(places)
        stated = getattr(self.plan.dataset, "divides_itself", None)
        if control_group.size * workers == 1 or (stated is not None and workers == 1):
            return _Layout(control_group.size, self._stated_readers(stated), 1), None
        own = Place(generators=self._generators) | places[0]
        of_first = control_group.on_rank_zero(lambda: own)
        if (
            stated is None
            and workers == 1
            and any(control_group.gather(fingerprint(own) != fingerprint(of_first)))
        ):
            # Ranks that differ only in the seeds of the stream's generators are reading the same data.
            heads = control_group.gather(self._read(cycle, [of_first], None).heads(SEEDED_ALIKE)[0])
            if start_alike(heads):
                return _Layout(control_group.size, [0], 1), None
        reading = self._read(cycle, places, None)
        of_ranks = control_group.gather(reading.heads(SEEDED_ALIKE))
        if not start_alike([head for heads in of_ranks for head in heads]):
            of_ranks = control_group.gather(reading.heads(HEAD))
        if workers > 1 and any(len(originals(heads)) < workers for heads in of_ranks):
            logger.info(
                "The %s stream doesn't divide itself among workers, so one reads it.",
                self.plan.split,
            )
            return self._find_layout(cycle, places[:1])
        heads = [list(itertools.chain(*heads)) for heads in of_ranks]
        readers = originals(heads) if stated is None else self._stated_readers(stated)
        is_repeatable = (
            len(readers) == workers == 1
            and len({tuple(head[:SEEDED_ALIKE]) for head in heads}) == 1
        )
        layout = _Layout(control_group.size, readers, workers, is_repeatable)
        return layout, reading if self._unit_size(layout) == self._unit_size(None) else None

    def _stated_readers(self, divides_itself: bool | None) -> list[int]:
        return [
            self._data_ranks.index(rank) for rank in range(self.plan.ranks if divides_itself else 1)
        ]

    def prepare(self, position: Position) -> None:
        if self._layout is None:
            self._open(position)
            assert self._layout
            if self._control_group.size > 1:
                readers = len(self._layout.readers)
                how = (
                    f"divides itself among {readers} ranks"
                    if readers > 1
                    else "is the same on all ranks, so one reads it"
                )
                logger.info("The %s stream %s.", self.plan.split, how)

    def _open(self, position: Position) -> None:
        stored, rank, reading = position.stream or {}, self._control_group.rank, None
        layout = _Layout(**stored["layout"]) if "layout" in stored else self._layout
        lanes: dict[str, Place] = stored.get("lanes", {})

        def places(workers: int) -> list[Place]:
            """A rank that had no lane read a copy of rank 0's."""
            return [
                lanes.get(f"{rank}.{worker}", lanes.get(f"0.{worker}", Place()))
                for worker in range(workers)
            ]

        if not position.offset and (self.plan.trains or layout is None):
            layout, reading = self._find_layout(position.cycle, places(self._options.workers))
        elif (
            layout is None or layout.ranks != self._control_group.size or stored.get("is_inherited")
        ):
            layout = self._confirm_layout(position, layout)
        self._layout, self.position, self._pool, self._is_open = layout, position, None, True
        self._live, self._pooled = list(stored.get("live", layout.readers)), stored.get("pooled", 0)
        if rank in layout.readers:
            self._reading = reading or self._read(position.cycle, places(layout.workers), layout)

    def _confirm_layout(self, position: Position, before: _Layout | None) -> _Layout:
        """The layout to go on with in the middle of a pass, on other ranks or in another XP."""
        layout, _ = self._find_layout(position.cycle, [Place()] * (before.workers if before else 1))
        if (layout.readers, layout.workers) == (
            (before.readers, before.workers) if before else ([0], 1)
        ):
            return layout
        ranks = count(before.ranks, "rank") if before else "other ranks"
        raise UsageError(
            f"The checkpoint is from the middle of a pass on {ranks}, where the {self.plan.split} stream was divided "
            "in another way. Go on as it was, or start from its weights with continue_from."
        )

    def expected_steps(self) -> int | None:
        plan = self.plan
        if (
            plan.size is None or self.is_divided
        ):  # The length of a divided stream may be a part's or the whole's.
            return None
        batch_size = self._unit_size(self._layout or _Layout(1, [0], 1)) * plan.ranks
        return plan.size // batch_size if plan.drops_rest else -(-plan.size // batch_size)

    def exact_steps(self) -> int | None:
        return None if length(self.plan.dataset) is None else self.expected_steps()

    # One global batch.

    def _reader_for(self, slot: int) -> int:
        """A rank reads its own share as long as it can. The other slots go round the readers that are left."""
        assert self._layout
        own = [rank for rank in self._live if self._data_ranks[rank] == slot]
        turn = self.position.offset // (self._unit_size(self._layout) * self.plan.ranks) + slot
        candidates = own or self._live
        return candidates[turn % len(candidates)]

    def _collect(self, slots: int) -> tuple[list[_Offer], dict[int, Unit]]:
        """Up to `slots` units from the readers: what all ranks hold, and this rank's by slot."""
        offers: dict[int, _Offer] = {}
        held: dict[int, Unit] = {}
        while self._live and len(offers) < slots:
            asked = {slot: self._reader_for(slot) for slot in range(slots) if slot not in offers}
            own = []
            for slot, rank in asked.items():
                if (
                    rank == self._control_group.rank
                    and self._reading
                    and (unit := self._reading.take())
                ):
                    held[slot] = unit
                    own.append(_Offer(rank, slot, unit.samples, len(unit.batches)))
            offers |= {
                offer.slot: offer
                for of_rank in self._control_group.gather(own)
                for offer in of_rank
            }
            exhausted = {rank for slot, rank in asked.items() if slot not in offers}
            self._live = [rank for rank in self._live if rank not in exhausted]
        return [offers[slot] for slot in sorted(offers)], held

    def _hand_over(
        self, offers: list[_Offer], held: dict[int, Unit], with_fillers: bool
    ) -> Unit | None:
        """This rank's unit. A rank for which there is no offer gets a copy of the first, or else nothing."""
        spare = offers[0] if with_fillers else None
        wanted = [
            offers[data_rank] if data_rank < len(offers) else spare
            for data_rank in self._data_ranks
        ]
        own = wanted[self._control_group.rank]
        unit = held[own.slot] if own and own.holder == self._control_group.rank else None
        senders = {
            offer.holder for rank, offer in enumerate(wanted) if offer and offer.holder != rank
        }
        for sender in sorted(senders):
            parcels = [
                replace(held[offer.slot], place=Place())
                if offer and offer.holder == sender != rank
                else None
                for rank, offer in enumerate(wanted if sender == self._control_group.rank else ())
            ]
            unit = self._control_group.scatter(parcels, sender) or unit
        return unit

    def _from_pool(self, missing: int, size: int) -> list[list[Any]] | None:
        """The samples of the last units of a pass, from those that filled no unit of their lane."""
        if self._pool is None:
            rests = self._control_group.gather(self._reading.rest() if self._reading else [])
            self._pool = [sample for rest in rests for sample in rest]
        starts = range(self._pooled, self._pooled + missing * size, size)
        if starts.stop > len(self._pool):
            return None
        self._pooled = starts.stop
        return [self._pool[start : start + size] for start in starts]

    def _next_share(self) -> RankShare | None:
        """None at the end of the pass."""
        plan, size, start = self.plan, self._unit_size(self._layout), self.position
        slots = plan.ranks
        if (
            plan.limit and self.is_divided
        ):  # Each lane stops at the limit, which is meant for all together.
            left = plan.limit - start.offset
            slots = (
                (slots if left >= slots * size else 0)
                if plan.drops_rest
                else min(slots, -(-left // size))
            )
        offers, held = self._collect(slots)
        pooled = (
            self._from_pool(slots - len(offers), size)
            if plan.drops_rest and len(offers) < slots
            else []
        )
        if pooled is None or not (offers or pooled):
            return None
        unit = self._hand_over(offers, held, with_fillers=not pooled)
        if unit:
            batches, sizes = unit.batches, unit.sizes
        else:
            seed = plan.collate_seed(start.cycle, start.offset, plan.rank)
            batches, sizes = make_unit(plan, pooled[plan.rank - len(offers)], seed)
        samples = sum(offer.samples for offer in offers) + size * len(pooled)
        self.position = self._position(start.cycle, start.offset + samples)
        is_filler = plan.rank >= len(offers) + len(pooled)
        share = RankShare(batches, [0] * len(sizes) if is_filler else sizes, samples, self.position)
        share.fill(max((offer.parts for offer in offers), default=0))
        return share

    def _position(self, cycle: int, offset: int) -> Position:
        """It has this rank's lanes. A checkpoint takes those of all ranks."""
        places = self._reading.places if self._reading else []
        lanes = {
            f"{self._control_group.rank}.{worker}": place for worker, place in enumerate(places)
        }
        stream: dict[str, Any] = {"lanes": lanes}
        if offset:
            stream |= {"layout": vars(self._layout), "live": self._live, "pooled": self._pooled}
        return Position(cycle, offset, stream)

    def _next_pass(self) -> None:
        assert self._layout
        if not self.position.offset:
            raise self.plan.too_small(None if self._pool is None else len(self._pool) or None)
        if self._reading and self.plan.trains:
            self._reading.next_pass()
        self._live, self._pooled, self._pool = list(self._layout.readers), 0, None
        self.position = self._position(self.position.cycle + 1, 0)

    # What the loop asks for.

    def shares(
        self, position: Position, steps: int | None, is_watched: bool = False
    ) -> Generator[RankShare, None, None]:
        if self.plan.trains:
            self.prepare(position)
            yield from self._shares(steps, is_watched)
            return
        with (
            closing(self),
            preserved_generators(generators_of(self.plan.dataset)),
        ):  # The train stream may share them.
            if not self._is_open:
                self._open(position)
            yield from self._shares(None, is_watched)

    def _shares(self, steps: int | None, is_watched: bool) -> Iterator[RankShare]:
        is_first = True
        while steps != 0:
            if self._reading and (is_first or is_watched):
                self._reading.catch_up()
            if share := self._next_share():
                steps, is_first = steps and steps - 1, False
                yield share
                continue
            self._next_pass()
            if steps is None:
                return

    def shares_alone(self) -> Generator[RankShare, None, None]:
        """A rank can do without the others if it has a part of its own, or can read just what rank 0 does."""
        self.prepare(Position())
        plan, layout = self.plan, self._layout
        assert layout
        has_own_part = (
            len(layout.readers) == self._control_group.size == plan.ranks and not plan.limit
        )
        if not (has_own_part or layout.is_repeatable):
            yield from self.shares(Position(), None)
            return
        ranks, rank = (1, 0) if has_own_part else (plan.ranks, plan.rank)
        with closing(self), preserved_generators(generators_of(plan.dataset)):
            reading = self._reading or self._read(
                0, [Place()] * layout.workers, layout, None if has_own_part else 0
            )
            reading.catch_up()
            offset = 0
            while units := [unit for _ in range(ranks) if (unit := reading.take())]:
                samples = sum(unit.samples for unit in units)
                offset += samples
                if rank < len(units):
                    yield RankShare(
                        units[rank].batches, units[rank].sizes, samples, Position(0, offset)
                    )

    def close(self) -> None:
        self._reading, self._is_open = None, False
