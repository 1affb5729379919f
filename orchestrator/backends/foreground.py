"""Attempts of `orch run`, whose job is the command itself."""

import signal
import socket
from collections.abc import Sequence

from ..experiment.attempt import Attempt
from ..experiment.state import State
from ..util import processes
from .base import Job


class Foreground:
    name = "foreground"

    def place(self) -> str:
        return socket.gethostname()

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        return [
            Job(State.RUNNING) if processes.is_alive(attempt.spec.launcher) else None
            for attempt in attempts
        ]

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            if (
                attempt.exit_record() is None
            ):  # After that, the process may be a notebook that has moved on.
                processes.send(attempt.spec.launcher, signal.SIGTERM)
