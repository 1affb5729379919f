"""The feed of a stream. One rank reads each sample, and hands it on if it is another's to train on.

A global batch has a slot for each data-parallel rank. The ranks that read fill the slots with
units. At the end of a pass, the samples that filled no unit are pooled to fill the last slots.
"""

import itertools
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

from ...errors import UsageError
from ...text import count
from ..randomness import derive, preserved_generators, states_of
from ..runtime import Runtime
from .attributes import fingerprint, generators_of
from .division import StreamLayout, distinct_lanes, start_alike
from .lanes import HEAD, SEEDED_ALIKE, LanePlace, Lanes, Unit, collate_unit
from .libraries import seed_webdataset
from .plan import BatchPlan, Position, RankShare, length
from .reading import LaneReader

logger = logging.getLogger(__name__)


@dataclass
class StreamOptions:
    """What reading a stream needs besides its `BatchPlan`."""

    workers: int
    """Among how many workers a rank's part is sharded, if the stream does that."""
    exact_resume: bool
    is_per_rank: bool
    """Whether the batch size is each rank's if the stream shards itself, as with a DataLoader."""
    initial_state: Callable[[], Any]
    """Returns the state that the stream was built with."""


@dataclass(frozen=True)
class _Offer:
    """What all ranks know of a unit that one of them holds for this step."""

    holder: int
    slot: int
    samples: int
    micro_batches: int


class StreamFeed:
    """A `Feed` of an iterable dataset, whether or not that shards itself."""

    is_stream = True

    def __init__(
        self,
        plan: BatchPlan,
        options: StreamOptions,
        runtime: Runtime,
        progressed: Callable[[], None],
    ) -> None:
        self.plan = plan
        self.position = Position()
        self._options = options
        self._group = runtime.control_group
        self._data_ranks = runtime.mesh.data_ranks()
        self._progressed = progressed
        seed_webdataset(plan.dataset, derive(plan.seed, plan.split))
        self._initial_place = LanePlace(generators=states_of(generators_of(plan.dataset)))
        self._layout: StreamLayout | None = None
        self._reader: LaneReader | None = None
        self._is_fresh = True
        self._is_open = False
        self._live: list[int] = []
        """The reading ranks that have units left in this pass."""
        self._pool: list[Any] | None = None
        self._pooled = 0
        """How many samples of the pool have been given out."""

    # Which ranks read.

    @property
    def _is_sharded(self) -> bool:
        return bool(self._layout and len(self._layout.readers) * self._layout.workers > 1)

    def _unit_size(self, layout: StreamLayout | None) -> int:
        """How many of the stream's items make a rank's share."""
        plan = self.plan
        if plan.is_batched:
            return 1
        is_one_reader = layout is not None and len(layout.readers) == 1
        can_divide = is_one_reader and plan.batch_size % plan.ranks == 0
        if self._options.is_per_rank and not can_divide:
            return plan.batch_size
        return plan.batch_size // plan.ranks

    def _make_reader(
        self,
        cycle: int,
        places: list[LanePlace],
        layout: StreamLayout | None,
        as_rank_zero: bool = False,
    ) -> LaneReader:
        """A reader from these places. Without a layout, its lanes note their first samples."""
        lanes = Lanes(
            plan=self.plan,
            unit_size=self._unit_size(layout),
            rank=0 if as_rank_zero else self._group.rank,
            cycle=cycle,
            places=[self._initial_place | place for place in places],
            initial_state=self._options.initial_state(),
            exact_resume=self._options.exact_resume,
            is_fresh=self._is_fresh,
            notes_head=layout is None,
        )
        if not self.plan.workers and len(places) == 1:  # Workers read copies of the stream.
            self._is_fresh = False
        return LaneReader(lanes, self._progressed)

    def _differs_only_in_seeds(self, cycle: int, place: LanePlace) -> bool:
        """Whether the ranks seed the stream's generators differently, but read the same data."""
        place = self._initial_place | place
        of_rank_zero = self._group.on_rank_zero(lambda: place)
        if not any(self._group.gather(fingerprint(place) != fingerprint(of_rank_zero))):
            return False
        [head] = self._make_reader(cycle, [of_rank_zero], None).heads(SEEDED_ALIKE)
        return start_alike(self._group.gather(head))

    def _find_layout(
        self, cycle: int, places: list[LanePlace]
    ) -> tuple[StreamLayout, LaneReader | None]:
        """Compare the first samples of all lanes. Also returns their reader, if it can go on."""
        group, workers = self._group, len(places)
        divides_itself = getattr(self.plan.dataset, "divides_itself", None)
        shards = self.plan.ranks if divides_itself else 1
        readers = [self._data_ranks.index(data_rank) for data_rank in range(shards)]
        if workers == 1 and (group.size == 1 or divides_itself is not None):
            return StreamLayout(group.size, readers, workers=1), None
        if workers == 1 and self._differs_only_in_seeds(cycle, places[0]):
            return StreamLayout(group.size, readers=[0], workers=1), None
        reader = self._make_reader(cycle, places, None)
        by_rank = group.gather(reader.heads(SEEDED_ALIKE))
        if not start_alike([head for heads in by_rank for head in heads]):
            by_rank = group.gather(reader.heads(HEAD))
        if workers > 1 and any(len(distinct_lanes(heads)) < workers for heads in by_rank):
            logger.info(
                "The %s stream doesn't divide itself among workers, so one reads it.",
                self.plan.split,
            )
            return self._find_layout(cycle, places[:1])
        rank_heads = [list(itertools.chain(*heads)) for heads in by_rank]
        if divides_itself is None:
            readers = distinct_lanes(rank_heads)
        starts = {tuple(head[:SEEDED_ALIKE]) for head in rank_heads}
        is_repeatable = len(readers) == workers == len(starts) == 1
        layout = StreamLayout(group.size, readers, workers, is_repeatable)
        return layout, reader if self._unit_size(layout) == self._unit_size(None) else None

    def _confirm_layout(self, position: Position, stored: StreamLayout | None) -> StreamLayout:
        """The layout to go on with in the middle of a pass, on other ranks or in another XP."""
        readers, workers = (stored.readers, stored.workers) if stored else ([0], 1)
        layout, _ = self._find_layout(position.cycle, [LanePlace()] * workers)
        if (layout.readers, layout.workers) == (readers, workers):
            return layout
        ranks = count(stored.ranks, "rank") if stored else "other ranks"
        raise UsageError(
            f"The checkpoint is from the middle of a pass on {ranks}, where the {self.plan.split} "
            "stream was divided in another way. Go on as it was, or start from its weights with "
            "continue_from."
        )

    def _open(self, position: Position) -> StreamLayout:
        """Settle the layout, and put this rank's lanes at `position`."""
        stored, rank = position.stream or {}, self._group.rank
        layout = StreamLayout(**stored["layout"]) if "layout" in stored else self._layout
        lanes: dict[str, LanePlace] = stored.get("lanes", {})

        def places(workers: int) -> list[LanePlace]:
            """This rank's stored places. A rank that had no lane read a copy of rank 0's."""
            return [
                lanes.get(f"{rank}.{worker}", lanes.get(f"0.{worker}", LanePlace()))
                for worker in range(workers)
            ]

        reader = None
        if not position.offset and (self.plan.trains or layout is None):
            layout, reader = self._find_layout(position.cycle, places(self._options.workers))
        elif layout is None or layout.ranks != self._group.size or stored.get("is_inherited"):
            layout = self._confirm_layout(position, layout)
        self._layout, self.position, self._is_open = layout, position, True
        self._live = list(stored.get("live", layout.readers))
        self._pool, self._pooled = None, stored.get("pooled", 0)
        if rank in layout.readers:
            self._reader = reader or self._make_reader(
                position.cycle, places(layout.workers), layout
            )
        return layout

    # One global batch.

    def _reader_for(self, slot: int) -> int:
        """The rank that fills a slot: its own rank while that has units, then the rest in turn."""
        owners = [rank for rank in self._live if self._data_ranks[rank] == slot]
        candidates = owners or self._live
        turn = self.position.offset // (self._unit_size(self._layout) * self.plan.ranks) + slot
        return candidates[turn % len(candidates)]

    def _fill_slots(self, slots: int) -> tuple[list[_Offer], dict[int, Unit]]:
        """Read up to `slots` units. Returns all ranks' offers, and this rank's units by slot."""
        offers: dict[int, _Offer] = {}
        held: dict[int, Unit] = {}
        while self._live and len(offers) < slots:
            asked = {slot: self._reader_for(slot) for slot in range(slots) if slot not in offers}
            new_offers = []
            for slot, rank in asked.items():
                unit = self._reader.take() if self._reader and rank == self._group.rank else None
                if unit:
                    held[slot] = unit
                    new_offers.append(_Offer(rank, slot, unit.samples, len(unit.batches)))
            for offer in itertools.chain(*self._group.gather(new_offers)):
                offers[offer.slot] = offer
            exhausted = {rank for slot, rank in asked.items() if slot not in offers}
            self._live = [rank for rank in self._live if rank not in exhausted]
        return [offers[slot] for slot in sorted(offers)], held

    def _exchange(
        self, offers: list[_Offer], held: dict[int, Unit], with_fillers: bool
    ) -> Unit | None:
        """Send each unit to the ranks that train on it, and return this rank's.

        A rank for which there is no offer gets a copy of the first `with_fillers`, or else None.
        """
        group = self._group
        spare = offers[0] if with_fillers else None
        wanted = [offers[slot] if slot < len(offers) else spare for slot in self._data_ranks]
        offer = wanted[group.rank]
        unit = held[offer.slot] if offer and offer.holder == group.rank else None
        to_send = {
            rank: offer for rank, offer in enumerate(wanted) if offer and offer.holder != rank
        }
        for sender in sorted({offer.holder for offer in to_send.values()}):
            parcels: list[Unit | None] = [None] * group.size
            for rank, offer in to_send.items():
                if offer.holder == sender == group.rank:
                    parcels[rank] = replace(held[offer.slot], place=LanePlace())
            unit = group.scatter(parcels, sender) or unit
        return unit

    def _from_pool(self, units: int, size: int) -> list[list[Any]] | None:
        """The samples for so many units from all lanes' leftovers, or None if too few remain."""
        if self._pool is None:
            leftovers = self._group.gather(self._reader.leftovers() if self._reader else [])
            self._pool = list(itertools.chain(*leftovers))
        starts = range(self._pooled, self._pooled + units * size, size)
        if starts.stop > len(self._pool):
            return None
        self._pooled = starts.stop
        return [self._pool[start : start + size] for start in starts]

    def _slots(self, unit_size: int) -> int:
        """How many units the next batch has. Each lane knows only its own part of the limit."""
        plan = self.plan
        if not (plan.limit and self._is_sharded):
            return plan.ranks
        remaining = plan.limit - self.position.offset
        if plan.drop_last:
            return plan.ranks if remaining >= plan.ranks * unit_size else 0
        return min(plan.ranks, -(-remaining // unit_size))

    def _next_share(self) -> RankShare | None:
        """This rank's share of the next global batch, or None at the end of the pass."""
        plan, unit_size, start = self.plan, self._unit_size(self._layout), self.position
        slots = self._slots(unit_size)
        offers, held = self._fill_slots(slots)
        is_short = plan.drop_last and len(offers) < slots
        pooled = self._from_pool(slots - len(offers), unit_size) if is_short else []
        if pooled is None or not (offers or pooled):
            return None
        if unit := self._exchange(offers, held, with_fillers=not pooled):
            batches, sizes = unit.batches, unit.sizes
        else:
            seed = plan.collate_seed(start.cycle, start.offset, plan.rank)
            batches, sizes = collate_unit(plan, pooled[plan.rank - len(offers)], seed)
        samples = sum(offer.samples for offer in offers) + unit_size * len(pooled)
        self._move_to(start.cycle, start.offset + samples)
        is_filler = plan.rank >= len(offers) + len(pooled)
        share = RankShare(batches, [0] * len(sizes) if is_filler else sizes, samples, self.position)
        share.fill(max((offer.micro_batches for offer in offers), default=0))
        return share

    def _move_to(self, cycle: int, offset: int) -> None:
        """Set the position, with this rank's lanes. A checkpoint adds those of the other ranks."""
        places = self._reader.places if self._reader else []
        lanes = {f"{self._group.rank}.{worker}": place for worker, place in enumerate(places)}
        stream: dict[str, Any] = {"lanes": lanes}
        if offset:
            stream |= {"layout": vars(self._layout), "live": self._live, "pooled": self._pooled}
        self.position = Position(cycle, offset, stream)

    def _next_pass(self) -> None:
        assert self._layout
        if not self.position.offset:
            raise self.plan.too_small(len(self._pool or []))
        if self._reader and self.plan.trains:
            self._reader.next_pass()
        self._live = list(self._layout.readers)
        self._pool, self._pooled = None, 0
        self._move_to(self.position.cycle + 1, 0)

    def _shares(self, steps: int | None, may_change: bool) -> Iterator[RankShare]:
        yielded = 0
        while yielded != steps:
            if self._reader and (may_change or not yielded):
                self._reader.restart_if_changed()
            if share := self._next_share():
                yielded += 1
                yield share
                continue
            self._next_pass()
            if steps is None:
                return

    # The methods of a `Feed`.

    def prepare(self, position: Position) -> None:
        if self._layout:
            return
        readers = len(self._open(position).readers)
        if readers > 1:
            logger.info("The %s stream divides itself among %d ranks.", self.plan.split, readers)
        elif self._group.size > 1:
            logger.info("The %s stream is the same on all ranks, so one reads it.", self.plan.split)

    def expected_steps(self) -> int | None:
        plan = self.plan
        if plan.size is None or self._is_sharded:  # Its length may be a shard's or the whole's.
            return None
        unit_size = self._unit_size(self._layout or StreamLayout(1, [0], 1))
        return plan.batches_in(plan.size, unit_size * plan.ranks)

    def exact_steps(self) -> int | None:
        return None if length(self.plan.dataset) is None else self.expected_steps()

    def shares(
        self, position: Position, steps: int | None, may_change: bool = False
    ) -> Generator[RankShare, None, None]:
        if self.plan.trains:
            self.prepare(position)
            yield from self._shares(steps, may_change)
            return
        # The train stream may share the generators.
        with closing(self), preserved_generators(generators_of(self.plan.dataset)):
            if not self._is_open:
                self._open(position)
            yield from self._shares(None, may_change)

    def shares_alone(self) -> Generator[RankShare, None, None]:
        """Do without the other ranks if this one has its own shard, or can read as rank 0 does."""
        self.prepare(Position())
        plan, layout = self.plan, self._layout
        assert layout
        has_shard = len(layout.readers) == self._group.size == plan.ranks and not plan.limit
        if not (has_shard or layout.is_repeatable):
            yield from self.shares(Position(), None)
            return
        ranks, rank = (1, 0) if has_shard else (plan.ranks, plan.rank)
        with closing(self), preserved_generators(generators_of(plan.dataset)):
            places = [LanePlace()] * layout.workers
            reader = self._reader or self._make_reader(0, places, layout, not has_shard)
            reader.restart_if_changed()
            offset = 0
            while units := list(filter(None, (reader.take() for _ in range(ranks)))):
                samples = sum(unit.samples for unit in units)
                offset += samples
                if rank < len(units):
                    unit = units[rank]
                    yield RankShare(unit.batches, unit.sizes, samples, Position(0, offset))

    def close(self) -> None:
        self._reader, self._is_open = None, False
