"""Making the feed of each of a solver's splits, as its dataset and the settings ask."""

import functools
from collections.abc import Callable, Generator, Iterable, Sized
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_convert

from ...errors import UsageError
from ...experiment.attempt import TRAIN
from .indexed import IndexedFeed
from .lanes import state_of
from .libraries import ends_in_batches, is_web_loader
from .orders import SamplerOrder, SeededOrder
from .plan import BatchPlan, Position, RankShare, no_collate
from .splits import stage_of
from .streamed import StreamFeed, StreamOptions

if TYPE_CHECKING:
    from ..solver import Solver


class Feed(Protocol):
    """A resumable source of one split's batches.

    All ranks call its methods together, except for `shares_alone` once the feed is prepared.
    """

    is_stream: bool
    plan: BatchPlan
    position: Position
    """After the last share that was yielded, or at the start of the next pass once one ended."""

    def prepare(self, position: Position) -> None:
        """Settle what the ranks must agree on to read from `position`, unless that is done."""

    def expected_steps(self) -> int | None:
        """About how many global batches a pass has, if that can be told without reading it."""

    def exact_steps(self) -> int | None:
        """How many global batches a pass has, or None if only its end tells for certain."""

    def shares(
        self, position: Position, steps: int | None, may_change: bool = False
    ) -> Generator[RankShare, None, None]:
        """Yield this rank's share of each global batch. This reseeds the global generators.

        Args:
            position: Where to start.
            steps: How many shares to yield, or None for the rest of the pass.
            may_change: Whether a hook may change the dataset between steps, so that what was
                read ahead must then be read again.
        """

    def shares_alone(self) -> Generator[RankShare, None, None]:
        """Yield the shares of one pass, without talking to the other ranks if possible."""

    def close(self) -> None:
        """End the loader workers."""


def _is_opaque_loader(source: Any) -> bool:
    """Whether this is a loader that batches in its own way, so that orch can only iterate it."""
    if isinstance(source, DataLoader):
        return type(source).__iter__ is not DataLoader.__iter__
    return is_web_loader(source)


def _shallow_copy(stream: Any) -> Any:
    """A stream over the same data with its own place. `copy.copy` would share Hugging Face's."""
    duplicate = object.__new__(type(stream))
    vars(duplicate).update(vars(stream))
    return duplicate


def _require_no_accumulation(plan: BatchPlan) -> None:
    if plan.trains and plan.micro_batches > 1:
        raise UsageError(
            "The train data comes in ready-made batches, which orch can't split into "
            f"{plan.micro_batches} steps of accumulation. Let a DataLoader with a batch_size make "
            "them, or leave optim.grad_accumulation at 1."
        )


class Feeds:
    """The feeds of one solver, each made when it is first asked for."""

    def __init__(self, solver: "Solver", progressed: Callable[[], None]) -> None:
        self._solver = solver
        self._progressed = progressed
        self._cache: dict[tuple[str, bool], tuple[Any, Feed]] = {}
        self._initial_states: dict[int, tuple[Any, Any]] = {}

    def get(self, split: str, trains: bool = False) -> Feed:
        """The feed that training reads, or else one for single passes.

        A dataset that has replaced the split's earlier one gets a new feed.
        """
        datasets = self._solver.datasets
        name = datasets.name_for(split)
        if name is None:
            raise UsageError(
                f"build_datasets() gives no {split!r} dataset, only: {', '.join(datasets)}."
            )
        source = datasets[name]
        cached_source, feed = self._cache.get((name, trains), (None, None))
        if feed is None or cached_source is not source:
            feed = self.make(name, trains)
            self._cache[name, trains] = source, feed
        return feed

    def prepare_single_passes(self) -> None:
        """Prepare every split but the train split, and refuse one that its stage can't read.

        It is done while all ranks are together, since one alone may later ask for batches.
        """
        solver = self._solver
        used_before = set(solver.datasets.used)
        needed = {
            solver.datasets.default_for(stage)
            for stage in ("valid", "evaluate")
            if getattr(solver.settings, stage).every != 0 and not solver.overrides(stage)
        }
        for name in [name for name in solver.datasets if name != TRAIN]:
            with nullcontext() if name in needed else suppress(UsageError):
                feed = self.get(name)
                if solver.world_size > 1:
                    feed.prepare(Position())
        solver.datasets.used = used_before

    def close(self) -> None:
        for _, feed in self._cache.values():
            feed.close()

    def micro_batch_size(self) -> int:
        """How many samples a rank trains on in one forward pass."""
        settings, ranks = self._solver.settings, self._solver.runtime.mesh.data_size
        source = self._solver.datasets.get(TRAIN)
        loader_size = source.batch_size if isinstance(source, DataLoader) else None
        batch_size = loader_size or settings.dataset.batch_size_of(TRAIN)
        return max(1, batch_size // ranks // settings.micro_batches(ranks))

    def _plan(self, name: str, trains: bool) -> BatchPlan:
        """The plan that the settings give a split."""
        solver, stage = self._solver, stage_of(name)
        options, mesh = solver.settings.dataset, solver.runtime.mesh
        batch_size = options.batch_size_of(stage)
        has_own_size = stage == TRAIN or getattr(getattr(options, stage, None), "batch_size", None)
        is_fixed = solver.settings.parallel.micro_batch or mesh.layout.pp > 1
        if not trains and (is_fixed or not has_own_size):  # More might not fit in memory.
            batch_size = min(batch_size, self.micro_batch_size() * mesh.data_size)
        return BatchPlan(
            split=stage,
            dataset=solver.datasets[name],
            collate=solver.collate,
            batch_size=batch_size,
            seed=solver.settings.seed,
            rank=mesh.data_rank,
            ranks=mesh.data_size,
            micro_batches=solver.settings.micro_batches(mesh.data_size) if trains else 1,
            limit=options.num_samples_of(stage),
            trains=trains,
            shuffle=trains and options.shuffle,
            drop_last=trains,
            workers=options.num_workers,
        )

    def make(self, split: str, trains: bool, batch_size: int | None = None) -> Feed:
        """Make a new feed. `batch_size` takes the place of the split's own."""
        solver = self._solver
        name = solver.datasets.name_for(split) or split
        plan = self._plan(name, trains)
        source, stream_workers = plan.dataset, solver.settings.dataset.stream_workers
        if _is_opaque_loader(source):
            plan = replace(plan, collate=no_collate, is_batched=True, drop_last=False, workers=0)
            return self._stream_feed(plan, workers=1, is_per_rank=True)
        if isinstance(source, DataLoader):
            return self._loader_feed(plan, source, batch_size)
        if ends_in_batches(source):
            plan = replace(plan, collate=default_convert, is_batched=True, drop_last=False)
            return self._stream_feed(plan, stream_workers, is_per_rank=True)
        plan.batch_size = batch_size or plan.batch_size
        if isinstance(source, IterableDataset):
            return self._stream_feed(plan, stream_workers, is_per_rank=False)
        if not (hasattr(source, "__getitem__") and isinstance(source, Sized)):
            raise UsageError(
                f"build_datasets gave a {type(source).__name__} for {name!r}. Give a dataset with "
                "__len__ and __getitem__, an IterableDataset or a DataLoader."
            )
        order = SeededOrder(plan)
        if not order.steps():
            raise plan.too_small(plan.size)
        return IndexedFeed(plan, order, solver.runtime.control_group)

    def _loader_feed(self, plan: BatchPlan, loader: DataLoader[Any], size: int | None) -> Feed:
        """A feed that reads what a user's DataLoader would, so that it can resume and be sharded.

        `size` takes the place of the loader's batch size.
        """
        settings, runtime = self._solver.settings, self._solver.runtime
        plan = replace(
            plan,
            dataset=loader.dataset,
            collate=loader.collate_fn,
            batch_size=size or loader.batch_size or plan.batch_size,
            micro_batches=settings.micro_batches(plan.ranks),
            drop_last=loader.drop_last,
            is_batched=loader.batch_sampler is None,
            workers=loader.num_workers or plan.workers,
            worker_init=loader.worker_init_fn,
        )
        may_end_short = loader.batch_size and not loader.drop_last
        if plan.trains and runtime.mesh.layout.pp > 1 and may_end_short:
            raise UsageError(
                "A pipeline needs batches of one size. Give the train DataLoader drop_last=True."
            )
        if isinstance(loader.dataset, IterableDataset):
            # dataset.num_workers is outside the signature, so it must not set the order.
            has_own_workers = loader.num_workers not in (0, settings.dataset.num_workers)
            workers = loader.num_workers if has_own_workers else settings.dataset.stream_workers
            return self._stream_feed(plan, workers, is_per_rank=True)
        sampler: Iterable[Any] = loader.sampler if plan.is_batched else loader.batch_sampler  # type: ignore[assignment]
        takes_lists = plan.is_batched and hasattr(sampler, "batch_size")  # As a BatchSampler has.
        if size and loader.batch_size:
            sampler = BatchSampler(loader.sampler, size, drop_last=False)
        if plan.is_batched and not takes_lists:
            _require_no_accumulation(plan)
        order = SamplerOrder(plan, sampler, runtime.control_group)
        return IndexedFeed(plan, order, runtime.control_group, takes_lists)

    def _initial_state(self, stream: Any) -> Any:
        """The stream's `state_dict()` from before any feed read it."""
        if id(stream) not in self._initial_states:
            self._initial_states[id(stream)] = stream, state_of(stream)
        return self._initial_states[id(stream)][1]

    def _stream_feed(self, plan: BatchPlan, workers: int, is_per_rank: bool) -> Feed:
        solver = self._solver
        if plan.is_batched:
            _require_no_accumulation(plan)
        initial_state = functools.partial(self._initial_state, plan.dataset)
        exact_resume = solver.settings.dataset.exact_resume
        options = StreamOptions(workers, exact_resume, is_per_rank, initial_state)
        train = solver.datasets.get(TRAIN)
        is_train_stream = plan.dataset is train or plan.dataset is getattr(train, "dataset", None)
        if is_train_stream and not plan.trains:
            plan = replace(plan, dataset=_shallow_copy(plan.dataset))
        return StreamFeed(plan, options, solver.runtime, self._progressed)
