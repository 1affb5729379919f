"""A rank's reading of a stream: the units of its lanes, in an order that doesn't depend on their speed."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .lanes import Lanes, PassEnd, Place, Unit
from .workers import in_workers


class Reading:
    def __init__(self, lanes: Lanes, progressed: Callable[[], None]) -> None:
        self.lanes, self._progressed = lanes, progressed
        self.cycle, self.places = lanes.cycle, list(lanes.places)
        """Each lane's place after the last unit that was taken."""
        self._queues: list[deque[Unit | PassEnd]] = [deque() for _ in lanes.places]
        self._source: Iterator[Unit | PassEnd | None] | None = None
        self._seen: list[Any] | None = None
        """The stream's outline when samples were read that have yet to be taken."""

    @property
    def _workers(self) -> int:
        count = len(self.places)
        return count if count > 1 else min(1, self.lanes.plan.workers)

    def _open(self) -> Iterator[Unit | PassEnd | None]:
        lanes = replace(self.lanes, cycle=self.cycle, places=list(self.places))
        if self._workers:
            self._seen = lanes.plan.outline()
            return in_workers(lanes, self._workers)
        self.lanes = replace(self.lanes, is_fresh=False)
        return iter(lanes)

    def close(self) -> None:
        """Drop what has been read ahead. The next unit is read anew from the lanes' places."""
        self._source, self._seen = None, None
        for queue in self._queues:
            queue.clear()

    def catch_up(self) -> None:
        """Read anew if the stream was changed after it was read ahead, or copied into workers."""
        if self._seen is not None and self.lanes.plan.outline() != self._seen:
            self.close()

    def _peek(self, worker: int, ahead: int = 0) -> Unit | PassEnd:
        queue = self._queues[worker]
        while len(queue) <= ahead:
            if self._source is None:
                self._source = self._open()
            if item := next(self._source):
                self._queues[item.worker].append(item)
            self._progressed()
        return queue[ahead]

    def heads(self, size: int) -> list[list[int]]:
        """The fingerprints of each lane's first `size` samples. They stay to be taken."""
        heads: list[list[int]] = [[] for _ in self.places]
        for worker, head in enumerate(heads):
            for ahead in itertools.count():
                item = self._peek(worker, ahead)
                head += item.head
                if len(head) >= size or isinstance(item, PassEnd):
                    break
        self._seen = self.lanes.plan.outline()
        return heads

    def take(self) -> Unit | None:
        """The next unit of the lane that has given the fewest samples. None at the end of the pass."""
        for worker in sorted(
            range(len(self.places)), key=lambda worker: self.places[worker].get("read", 0)
        ):
            if isinstance(unit := self._peek(worker), Unit):
                self._queues[worker].popleft()
                self.places[worker] = unit.place
                if not self._workers and not self._queues[worker]:
                    self._seen = None
                return unit
        return None

    def _ends(self) -> list[PassEnd]:
        ends = []
        for worker, queue in enumerate(self._queues):
            while not isinstance(end := self._peek(worker), PassEnd):
                queue.popleft()
            ends.append(end)
        return ends

    def rest(self) -> list[Any]:
        """Once there are no more units: the samples that filled none."""
        return [sample for end in self._ends() for sample in end.rest]

    def next_pass(self) -> None:
        places: list[Place] = [end.place for end in self._ends()]
        self.cycle, self.places = self.cycle + 1, places
        self._queues[0].popleft()
        if not self._workers:
            self._seen = None
        elif len(places) > 1 or not places[0].get("carries"):
            self.close()  # New workers see any change to the stream. One that carries something over must stay.
