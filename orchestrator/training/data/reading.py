"""Taking units from a rank's lanes, in an order that doesn't depend on the workers' speed."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .lanes import Lanes, PassEnd, Unit
from .workers import in_workers


class LaneReader:
    """Runs a rank's lanes, in loader workers if it has any, and queues what they read ahead."""

    def __init__(self, lanes: Lanes, progressed: Callable[[], None]) -> None:
        self.places = list(lanes.places)
        """Each lane's place after the last unit that was taken."""
        self._lanes = lanes
        self._progressed = progressed
        self._cycle = lanes.cycle
        self._workers = len(self.places) if len(self.places) > 1 else min(1, lanes.plan.workers)
        self._queues: list[deque[Unit | PassEnd]] = [deque() for _ in self.places]
        self._source: Iterator[Unit | PassEnd | None] | None = None
        self._markers: list[Any] | None = None
        """The stream's change markers from when samples were read that are yet to be taken."""

    def _open(self) -> Iterator[Unit | PassEnd | None]:
        lanes = replace(self._lanes, cycle=self._cycle, places=list(self.places))
        if self._workers:
            self._markers = lanes.plan.change_markers()
            return in_workers(lanes, self._workers)
        self._lanes = replace(self._lanes, is_fresh=False)
        return iter(lanes)

    def _drop_read_ahead(self) -> None:
        """End the workers. The next unit is read anew from the lanes' places."""
        self._source = self._markers = None
        for queue in self._queues:
            queue.clear()

    def restart_if_changed(self) -> None:
        """Read anew if the stream was changed after it was read ahead or copied into workers."""
        if self._markers is not None and self._lanes.plan.change_markers() != self._markers:
            self._drop_read_ahead()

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
        """The fingerprints of each lane's first `size` samples, which stay to be taken."""
        heads: list[list[int]] = [[] for _ in self.places]
        for worker, head in enumerate(heads):
            for ahead in itertools.count():
                item = self._peek(worker, ahead)
                head += item.head
                if len(head) >= size or isinstance(item, PassEnd):
                    break
        self._markers = self._lanes.plan.change_markers()
        return heads

    def take(self) -> Unit | None:
        """The next unit of the lane that has given the fewest samples, or None after the last."""
        samples_given = [place.get("read", 0) for place in self.places]
        for worker in sorted(range(len(self.places)), key=samples_given.__getitem__):
            unit = self._peek(worker)
            if isinstance(unit, Unit):
                self._queues[worker].popleft()
                self.places[worker] = unit.place
                if not self._workers and not self._queues[worker]:
                    self._markers = None
                return unit
        return None

    def _read_to_ends(self) -> list[PassEnd]:
        ends = []
        for worker, queue in enumerate(self._queues):
            while not isinstance(end := self._peek(worker), PassEnd):
                queue.popleft()
            ends.append(end)
        return ends

    def leftovers(self) -> list[Any]:
        """The samples that filled no unit. Call it once there are no more units."""
        return [sample for end in self._read_to_ends() for sample in end.rest]

    def next_pass(self) -> None:
        self.places = [end.place for end in self._read_to_ends()]
        self._cycle += 1
        self._queues[0].popleft()
        if not self._workers:
            self._markers = None
        elif len(self.places) > 1 or not self.places[0].get("carries"):
            # New workers see any change to the stream. One whose stream carries state must stay.
            self._drop_read_ahead()
