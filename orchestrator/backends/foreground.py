"""The job source for attempts of `orch run`, whose job is the command itself."""

import signal
from collections.abc import Sequence

from ..experiment.attempt import Attempt
from ..experiment.state import State
from ..util import processes
from .base import Capabilities, Job, JobSource
from .registry import register


@register
class Foreground(JobSource):
    """An attempt's job runs for as long as the process that claimed the attempt."""

    name = "foreground"
    capabilities = Capabilities(is_queued=False)

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        return [
            Job(State.RUNNING) if processes.is_alive(attempt.spec.launcher) else None
            for attempt in attempts
        ]

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            # Once the attempt has ended, the process may be a notebook that has moved on.
            if attempt.exit_record() is None:
                processes.send(attempt.spec.launcher, signal.SIGTERM)
