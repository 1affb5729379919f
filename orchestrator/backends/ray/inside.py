"""Ray as a rank sees it: through the variables that its supervisor has set."""

import json
import math
import os
from collections.abc import Sequence

from ...config.resources import Resources, seconds_of
from ...experiment.reasons import Reason
from ..running import Placement, RunningJob

PLACEMENT = "ORCH_JOB_PLACEMENT"
STARTED = "ORCH_JOB_STARTED"


def limit_of(resources: Resources) -> float:
    """The time limit of each start, in seconds."""
    return seconds_of(resources.time or 0) or math.inf


class RayJob(RunningJob):
    """A job whose ranks a Ray Train worker has started."""

    def placement(self) -> Placement:
        return Placement(**json.loads(os.environ[PLACEMENT]))

    def stop_time(self) -> float:
        limit = limit_of(self.resources)
        return float(os.environ[STARTED]) + limit - self.resources.warning_seconds(limit)

    def interruption(self) -> Reason | None:
        return Reason.PREEMPTED  # A job that is stopped through Ray is marked as cancelled first.

    def has_lost_a_rank(self) -> bool:
        return False  # The supervisor kills such ranks, and sends them no SIGTERM.

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        """Nothing to do: the driver starts the ranks again when it finds the exit record."""
