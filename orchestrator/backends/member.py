"""A pack's job as one of its members sees it."""

import json
from collections.abc import Sequence

from ..experiment.attempt import Attempt, ExitRecord
from ..experiment.reasons import Reason
from .running import Placement, RunningJob


def describe_turn(placement: Placement, stop_time: float) -> str:
    """The value of `running.TURN` for one rank of a member."""
    return json.dumps([vars(placement), stop_time])


class PackMember(RunningJob):
    """It may ask about the job, but neither requeues nor ends it: other members run there too.

    Args:
        job: The pack's job.
        turn: What its slot has made with `describe_turn`.
    """

    def __init__(self, job: RunningJob, turn: str) -> None:
        super().__init__(job.resources)
        self.is_asked_by_all = job.is_asked_by_all
        self._job = job
        self._placement, self._stop_time = json.loads(turn)

    def placement(self) -> Placement:
        return Placement(**self._placement)

    def stop_time(self) -> float:
        """The slot's answer at first, which spares the scheduler a call for each member."""
        known, self._stop_time = self._stop_time, None
        return self._job.stop_time() if known is None else known

    def interruption(self) -> Reason | None:
        return self._job.interruption()

    def has_lost_a_rank(self) -> bool:
        return self._job.has_lost_a_rank()

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        """Nothing to do: the slot puts the member back when it finds the exit record."""

    def earlier_exit(self, earlier: Attempt) -> ExitRecord | None:
        return self._job.earlier_exit(earlier)
