"""The feed of each of a solver's splits, as its dataset and the settings ask."""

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
from .plan import BatchPlan, Position, RankShare, as_it_is
from .splits import stage_of
from .streamed import StreamFeed, StreamOptions

if TYPE_CHECKING:
    from ..solver import Solver


class Feed(Protocol):
    """All ranks call its methods together, but for `shares_alone` once it is prepared."""

    is_stream: bool
    plan: BatchPlan
    position: Position
    """After the last share that was given, or at the start of the next pass once `shares` has ended one."""

    def prepare(self, position: Position) -> None:
        """Settle what the ranks must agree on to read from `position`, unless that has been done."""

    def expected_steps(self) -> int | None:
        """Global batches in a pass, if that can be told without reading it."""

    def exact_steps(self) -> int | None:
        """The same, but None if only the end of the pass tells for certain."""

    def shares(
        self, position: Position, steps: int | None, is_watched: bool = False
    ) -> Generator[RankShare, None, None]:
        """This rank's next `steps` shares, or with None the rest of the pass. It reseeds the global generators.

        They are of the dataset as it is now. If `is_watched`, each is of the dataset as it is when asked for.
        """

    def shares_alone(self) -> Generator[RankShare, None, None]:
        """One pass, without a word to the other ranks if that can be."""

    def close(self) -> None: ...


def _is_opaque_loader(source: Any) -> bool:
    """Whether it gives batches in a way of its own: a DataLoader with another `__iter__`, or WebDataset's WebLoader."""
    if isinstance(source, DataLoader):
        return type(source).__iter__ is not DataLoader.__iter__
    return is_web_loader(source)


def _twin(stream: Any) -> Any:
    """A stream over the same data that keeps its own place. `copy.copy` would share a Hugging Face stream's."""
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream))
    return twin


class Feeds:
    def __init__(self, solver: "Solver", progressed: Callable[[], None]) -> None:
        self._solver, self._progressed = solver, progressed
        self._made: dict[tuple[str, bool], tuple[Any, Feed]] = {}
        self._initial_states: dict[int, tuple[Any, Any]] = {}

    def get(self, split: str, trains: bool = False) -> Feed:
        """The feed that training reads, or one that gives single passes. A replaced dataset gets a new one."""
        datasets = self._solver.datasets
        if (name := datasets.name_for(split)) is None:
            raise UsageError(
                f"build_datasets() gives no {split!r} dataset, only: {', '.join(datasets)}."
            )
        source = datasets[name]
        made_from, feed = self._made.get((name, trains), (None, None))
        if feed is None or made_from is not source:
            feed = self.make(name, trains)
            self._made[name, trains] = source, feed
        return feed

    def prepare_single_passes(self) -> None:
        """While all ranks are together: later, one of them alone may ask for a split's batches.

        It also refuses a split that its stage won't be able to read.
        """
        solver, used = self._solver, set(self._solver.datasets.used)
        for name in [name for name in solver.datasets if name != TRAIN]:
            stages = [
                stage
                for stage in ("valid", "evaluate")
                if solver.datasets.default_for(stage) == name
            ]
            is_needed = any(
                getattr(solver.settings, stage).every != 0 and not solver.overrides(stage)
                for stage in stages
            )
            with nullcontext() if is_needed else suppress(UsageError):
                feed = self.get(name)
                if solver.world_size > 1:
                    feed.prepare(Position())
        solver.datasets.used = used

    def close(self) -> None:
        for _, feed in self._made.values():
            feed.close()

    def samples_at_once(self) -> int:
        """How many samples a rank trains on in one forward pass."""
        settings, ranks = self._solver.settings, self._solver.runtime.mesh.data_size
        source = self._solver.datasets.get(TRAIN)
        own = source.batch_size if isinstance(source, DataLoader) else None
        batch_size = own or settings.dataset.batch_size_of(TRAIN)
        return max(1, batch_size // ranks // settings.micro_batches(ranks))

    def _plan(self, name: str, trains: bool) -> BatchPlan:
        solver, stage = self._solver, stage_of(name)
        options, mesh = solver.settings.dataset, solver.runtime.mesh
        batch_size = options.batch_size_of(stage)
        has_own_size = stage == TRAIN or getattr(getattr(options, stage, None), "batch_size", None)
        is_fixed = solver.settings.parallel.micro_batch or mesh.layout.pp > 1
        if not trains and (is_fixed or not has_own_size):
            batch_size = min(batch_size, self.samples_at_once() * mesh.data_size)
        return BatchPlan(
            stage,
            solver.datasets[name],
            solver.collate,
            batch_size,
            solver.settings.seed,
            rank=mesh.data_rank,
            ranks=mesh.data_size,
            parts=solver.settings.micro_batches(mesh.data_size) if trains else 1,
            limit=options.num_samples_of(stage),
            trains=trains,
            shuffle=trains and options.shuffle,
            drops_rest=trains,
            workers=options.num_workers,
        )

    def make(self, split: str, trains: bool, batch_size: int | None = None) -> Feed:
        """A new feed. `batch_size` takes the place of the split's own."""
        name = self._solver.datasets.name_for(split) or split
        solver, plan = self._solver, self._plan(name, trains)
        source, stream_workers = plan.dataset, solver.settings.dataset.stream_workers
        if _is_opaque_loader(source):
            return self._stream(
                replace(plan, collate=as_it_is, is_batched=True, drops_rest=False, workers=0),
                1,
                True,
            )
        if isinstance(source, DataLoader):
            return self._of_loader(plan, source, batch_size)
        if ends_in_batches(source):
            return self._stream(
                replace(plan, collate=default_convert, is_batched=True, drops_rest=False),
                stream_workers,
                True,
            )
        plan.batch_size = batch_size or plan.batch_size
        if isinstance(source, IterableDataset):
            return self._stream(plan, stream_workers, is_per_rank=False)
        if hasattr(source, "__getitem__") and isinstance(source, Sized):
            order = SeededOrder(plan)
            if not order.steps():
                raise plan.too_small(plan.size)
            return IndexedFeed(plan, order, solver.runtime.control_group)
        raise UsageError(
            f"build_datasets gave a {type(source).__name__} for {name!r}. Give a dataset with __len__ and "
            "__getitem__, an IterableDataset or a DataLoader."
        )

    def _of_loader(self, plan: BatchPlan, loader: DataLoader[Any], batch_size: int | None) -> Feed:
        """A user's DataLoader says what to read. orch does the reading, so that it can resume and divide it."""
        solver, options = self._solver, self._solver.settings.dataset
        plan = replace(
            plan,
            dataset=loader.dataset,
            collate=loader.collate_fn,
            batch_size=batch_size or loader.batch_size or plan.batch_size,
            parts=solver.settings.micro_batches(plan.ranks),
            drops_rest=loader.drop_last,
            is_batched=loader.batch_sampler is None,
            workers=loader.num_workers or plan.workers,
            worker_init=loader.worker_init_fn,
        )
        if (
            plan.trains
            and solver.runtime.mesh.layout.pp > 1
            and loader.batch_size
            and not loader.drop_last
        ):
            raise UsageError(
                "A pipeline needs batches of one size. Give the train DataLoader drop_last=True."
            )
        if isinstance(loader.dataset, IterableDataset):
            # A number that came from dataset.num_workers is outside the signature, and must not set the order.
            has_own = loader.num_workers not in (0, options.num_workers)
            return self._stream(
                plan, loader.num_workers if has_own else options.stream_workers, is_per_rank=True
            )
        sampler: Iterable[Any] = (
            loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        )
        takes_lists = plan.is_batched and hasattr(sampler, "batch_size")  # As a BatchSampler has.
        if batch_size and loader.batch_size:
            sampler = BatchSampler(loader.sampler, batch_size, drop_last=False)
        if plan.is_batched and not takes_lists:
            self._require_no_accumulation(plan)
        return IndexedFeed(
            plan,
            SamplerOrder(plan, sampler, solver.runtime.control_group),
            solver.runtime.control_group,
            takes_lists,
        )

    def _require_no_accumulation(self, plan: BatchPlan) -> None:
        if plan.trains and plan.parts > 1:
            raise UsageError(
                f"The train data comes in ready-made batches, which orch can't split into {plan.parts} steps of "
                "accumulation. Let a DataLoader with a batch_size make them, or leave optim.grad_accumulation at 1."
            )

    def _initial_state(self, stream: Any) -> Any:
        if id(stream) not in self._initial_states:
            self._initial_states[id(stream)] = stream, state_of(stream)
        return self._initial_states[id(stream)][1]

    def _stream(self, plan: BatchPlan, workers: int, is_per_rank: bool) -> Feed:
        runtime, exact = self._solver.runtime, self._solver.settings.dataset.exact_resume
        if plan.is_batched:
            self._require_no_accumulation(plan)
        options = StreamOptions(
            workers, exact, is_per_rank, functools.partial(self._initial_state, plan.dataset)
        )
        trained_on = self._solver.datasets.get(TRAIN)
        if not plan.trains and (
            plan.dataset is trained_on or plan.dataset is getattr(trained_on, "dataset", None)
        ):
            plan = replace(plan, dataset=_twin(plan.dataset))
        return StreamFeed(
            plan, options, runtime.control_group, runtime.mesh.data_ranks(), self._progressed
        )
