"""Which workers of a job run its command, and what that is told of the job's nodes and ranks."""

import os
import re
from dataclasses import dataclass

from ...backends.ranks import free_port
from ...backends.registry import capabilities_of
from ...backends.running import Placement
from ...experiment.attempt import AttemptSpec

_OF_A_RANK = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|TORCHELASTIC_\w+")
"""By these, torch, Lightning and accelerate take a process for a rank that has been launched."""
_THREADS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass
class Copies:
    """The copies of a command in one job: one on each node, or one for each of orch's ranks."""

    spec: AttemptSpec
    placement: Placement

    @property
    def is_per_node(self) -> bool:
        return bool(self.spec.resources.get("one_task_per_node"))

    @property
    def ranks(self) -> range:
        """The ranks of the workers that each run a copy."""
        return range(0, self.placement.ranks, self.placement.local_ranks if self.is_per_node else 1)

    @property
    def processes_per_node(self) -> int:
        """How many ranks a copy should start: one for each GPU, or as many as were asked for."""
        placement, asked = self.placement, self.spec.resources
        if not capabilities_of(self.spec).is_queued:
            return placement.local_ranks
        total = placement.gpus or asked.get("gpus", 0)  # One machine may have fewer.
        on_cpus = asked.get("tasks_per_node") or 1
        return max(1, total // len(self.ranks)) if total else on_cpus

    def environment(self) -> dict[str, str]:
        """This process's variables, with what a copy needs to start or to find the other ranks."""
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), **os.environ}
        if not self.is_per_node:
            return variables
        variables = {
            name: value for name, value in variables.items() if not _OF_A_RANK.fullmatch(name)
        }
        nodes, node = str(len(self.ranks)), str(self.ranks.index(self.placement.rank))
        per_node = self.processes_per_node
        variables |= {"NNODES": nodes, "NODE_RANK": node, "NPROC_PER_NODE": str(per_node)}
        for name in ("NNODES", "NODE_RANK", "NPROC_PER_NODE", "MASTER_ADDR", "MASTER_PORT"):
            variables[f"PET_{name}"] = variables[name]  # The defaults of torchrun's options.
        if per_node == 1 and len(self.ranks) > 1:  # The copies can be the ranks themselves.
            variables |= {"RANK": node, "WORLD_SIZE": nodes}
            variables |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        threads = max(1, self.placement.cpus * self.placement.local_ranks // per_node)
        return variables | dict.fromkeys(_THREADS, str(threads))
