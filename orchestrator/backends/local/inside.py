"""A process on this machine as a worker sees it: alone, or a rank started by torchrun."""

import math
import os
import socket
from collections.abc import Sequence

from ... import processes
from ...errors import BackendError
from ...experiment.attempt import Attempt, Ending
from ..base import Placement
from . import hardware


class LocalJob:
    def __init__(self, is_queued: bool = False) -> None:
        self.is_queued = is_queued

    def placement(self) -> Placement:
        ranks = int(os.environ.get("WORLD_SIZE", 1))
        rank = int(os.environ.get("RANK", 0))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        return Placement(
            rank=rank,
            ranks=ranks,
            local_rank=int(os.environ.get("LOCAL_RANK", rank)),
            local_ranks=local_ranks,
            cpus=max(1, int(os.environ.get("ORCH_JOB_CPUS") or processes.cpu_count()) // local_ranks),
            hosts=[socket.gethostname()],
            restart=int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)),
            gpus=len(hardware.gpus()) if self.is_queued else None,
        )

    def stop_time(self) -> float:
        return math.inf

    def interruption(self) -> str | None:
        return None

    def earlier_ending(self, earlier: Attempt) -> Ending | None:
        return None

    def can_avoid(self, nodes: Sequence[str]) -> bool:
        return False

    def has_lost_a_rank(self) -> bool:
        return "ORCH_JOB_SUPERVISOR" in os.environ  # The supervisor knows, and records the ending either way.

    def conclude(self) -> None:
        pass

    def requeue(self, avoiding: Sequence[str] = ()) -> None:
        raise BackendError("Only a scheduler can requeue a job.")
