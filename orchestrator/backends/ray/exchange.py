"""An all-gather for Ray Train's workers. Ray Train's own collectives only broadcast."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


class _Meeting:
    """An actor that holds each worker's call until all have called."""

    def __init__(self, workers: int) -> None:
        self._barrier = asyncio.Barrier(workers)
        self._values: dict[int, Any] = {}

    async def gather(self, worker: int, value: Any) -> list[Any]:
        self._values[worker] = value
        await self._barrier.wait()
        values = [self._values[number] for number in sorted(self._values)]
        await self._barrier.wait()  # No next value may come in before all have read these.
        return values


class Exchange:
    """What the workers of one start talk through. The driver makes it, and sends it to them.

    A worker whose peer has died waits here, until Ray Train notices and ends it.
    """

    def __init__(self, workers: int) -> None:
        self._meeting = None
        if workers > 1:
            head = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
            actor = ray.remote(num_cpus=0, max_concurrency=workers, scheduling_strategy=head)
            self._meeting = actor(_Meeting).remote(workers)

    def gather(self, worker: int, value: Any) -> list[Any]:
        """The value of each worker, in the order of their numbers. Send plain data.

        The actor would import the module of any other class.
        """
        if self._meeting is None:
            return [value]
        return ray.get(self._meeting.gather.remote(worker, value))

    def close(self) -> None:
        if self._meeting is not None:
            ray.kill(self._meeting)
