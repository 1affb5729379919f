"""How the ranks of a run exchange small values and agree on stopping."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..errors import OrchError
from .local_links import LocalLinks, link_ranks

T = TypeVar("T")

TIMEOUT = timedelta(days=1)
"""For collectives. The watchdog decides when waiting has become hanging, and dumps the stacks."""


class ControlGroup:
    """All ranks of a run, or this process `alone`. They call each method together.

    It has a gloo process group of its own, so it never waits for a GPU, and each thread can have
    one. On one process nothing is sent.
    """

    def __init__(self, alone: bool) -> None:
        alone = alone or not dist.is_initialized() or dist.get_world_size() == 1
        self.rank = 0 if alone else dist.get_rank()
        self.size = 1 if alone else dist.get_world_size()
        self.process_group: Any = None if alone else dist.new_group(backend="gloo", timeout=TIMEOUT)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def scatter(self, values: list[T], sender: int) -> T:
        """This rank's item of the `values` of the rank `sender`."""
        received: list[Any] = [None]
        sent = values if self.rank == sender else None
        dist.scatter_object_list(received, sent, src=sender, group=self.process_group)
        return received[0]

    def start_sum(self, numbers: Sequence[float]) -> Callable[[], list[float]]:
        """Start summing numbers over several ranks. Returns a function that waits for the sums."""
        if self._local_links:
            with self._reporting_lost_ranks():
                wait_locally = self._local_links.start_sum(numbers)
            return self._reporting_lost_ranks()(wait_locally)
        sums = torch.tensor(numbers, dtype=torch.float64)
        work: Any = dist.all_reduce(sums, group=self.process_group, async_op=True)

        def wait() -> list[float]:
            work.wait()
            return sums.tolist()

        return wait

    @cached_property
    def _local_links(self) -> LocalLinks | None:
        return link_ranks(self.rank, self.size, self.gather)

    @contextmanager
    def _reporting_lost_ranks(self) -> Iterator[None]:
        """Fail as a collective does if a rank has ended, so that the worker blames that rank."""
        try:
            yield
        except (OSError, EOFError) as error:
            raise dist.DistNetworkError("Connection closed by peer") from error

    def on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. An `OSError` or `OrchError` of any is raised on all."""
        try:
            outcome: tuple[Any, Exception | None] = work(), None
        except (OSError, OrchError) as error:
            outcome = None, error
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure:
                raise failure
        return [result for result, _ in outcomes]

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Have rank 0 do the work, and give all ranks its result or its error."""
        results: list[Any] = self.on_all_ranks(work if self.rank == 0 else lambda: None)
        return results[0]


class StopRequests(NamedTuple):
    """What one rank may want that all ranks must then do together."""

    stop: bool = False
    """A signal has arrived."""
    save: bool = False
    """A checkpoint is due by the clock."""
    write_failed: bool = False
    finish: bool = False
    """`solver.stop()` was called."""
    report: bool = False
    """Step metrics have waited long enough for those of the other ranks."""


class StopVote:
    """Finds out whether any rank requests something, with one sum over the control group.

    A strategy starts the vote before the backward pass, so the result is there when the step ends.
    """

    def __init__(self, group: ControlGroup, own_requests: Callable[[], StopRequests]) -> None:
        self._group = group
        self._own_requests = own_requests
        self._wait: Callable[[], list[float]] | None = None

    def start(self, *numbers: float) -> Callable[[], list[float]]:
        """Send this rank's votes, and any `numbers`. Returns what waits for the sums of those."""
        self._wait = wait = self._group.start_sum([*self._own_requests(), *numbers])
        return lambda: wait()[len(StopRequests._fields) :]

    def result(self, revote: bool = False) -> StopRequests:
        """What any rank requests, by the vote under way. With none, or `revote`, by a new one."""
        if self._group.size == 1:
            return self._own_requests()
        if self._wait is None:
            self.start()
        elif revote:
            self._wait()
            self.start()
        assert self._wait
        sums, self._wait = self._wait(), None
        return StopRequests(*map(bool, sums[: len(StopRequests._fields)]))
