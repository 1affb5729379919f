"""The ranks of a run, and how they agree on things. On one process, all of it is free."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from ..errors import OrchError

T = TypeVar("T")
Carrier = Callable[[list[float]], Callable[[], list[float]]]
"""Starts summing numbers over ranks, and returns what waits for the sums."""

# The watchdog decides when waiting has become hanging, and dumps every rank's stack first.
_TIMEOUT = timedelta(days=1)


class ControlGroup:
    """Talks over a gloo group of its own, so it never waits for a GPU and can be used beside another thread's."""

    def __init__(self, alone: bool) -> None:
        alone = alone or not dist.is_initialized() or dist.get_world_size() == 1
        self.rank = 0 if alone else dist.get_rank()
        self.size = 1 if alone else dist.get_world_size()
        self.process_group: Any = (
            None if alone else dist.new_group(backend="gloo", timeout=_TIMEOUT)
        )

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.process_group)
        return values

    def scatter(self, values: list[T], sender: int) -> T:
        """Each rank gets its own of the sender's `values`."""
        received: list[Any] = [None]
        dist.scatter_object_list(
            received, values if self.rank == sender else None, src=sender, group=self.process_group
        )
        return received[0]

    def on_all_ranks(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If the work meets a bad file or disk on any rank, all raise that rank's error."""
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
        """Rank 0 does the work, and all get its result or its error."""
        return self.on_all_ranks(work if self.rank == 0 else lambda: None)[0]  # type: ignore[return-value]


class StopRequests(NamedTuple):
    stop: bool = False
    save: bool = False
    write_failed: bool = False
    finish: bool = False
    """`solver.stop()` was called."""
    report: bool = False
    """Step metrics have waited long enough for those of the other ranks."""


class StopVote:
    """Whether any rank wants something. The votes travel while the step computes."""

    def __init__(self, control_group: ControlGroup, wishes: Callable[[], StopRequests]) -> None:
        self._control_group, self._wishes = control_group, wishes
        self._pending: Callable[[], list[float]] | None = None

    def open(self, *numbers: float, carrier: Carrier | None = None) -> Callable[[], list[float]]:
        """Send this rank's votes. `numbers` are summed in the same message, and the result waits for their sums."""
        self._pending = (carrier or self._send)([*numbers, *map(float, self._wishes())])
        return self._pending

    def _send(self, numbers: list[float]) -> Callable[[], list[float]]:
        box = torch.tensor(numbers, dtype=torch.float64)
        work: Any = dist.all_reduce(box, group=self._control_group.process_group, async_op=True)

        def sums() -> list[float]:
            work.wait()
            return box.tolist()

        return sums

    def count(self, again: bool = False) -> StopRequests:
        """With `again`, the ranks vote anew, since their wishes may have changed while the step's votes travelled."""
        if self._control_group.size == 1:
            return self._wishes()
        if again and self._pending:
            self._pending()
            self._pending = None
        sums = (self._pending or self.open())()
        self._pending = None
        return StopRequests(*map(bool, sums[-len(StopRequests._fields) :]))


def join_ranks(device: torch.device) -> bool:
    """Start the default process group if there are several ranks. True if this call started it."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        return False
    if device.type == "cuda":
        dist.init_process_group("cpu:gloo,cuda:nccl", timeout=_TIMEOUT, device_id=device)
    else:
        dist.init_process_group("gloo", timeout=_TIMEOUT)
    return True
