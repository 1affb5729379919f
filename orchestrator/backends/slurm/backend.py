"""Submitting to Slurm."""

import dataclasses
import os
import re
from collections.abc import Sequence
from functools import cached_property

from ... import records
from ...errors import BackendError
from ...experiment.attempt import Attempt
from ...experiment.clusters import has_slurm, slurm_cluster_name
from ...experiment.resources import Resources
from ..base import Batch, Job, MaybeSubmitted
from .commands import NoAnswer, slurm
from .layout import Layout, Node, choose_layout, list_nodes
from .script import render
from .states import find_jobs

_ODD_VARIABLES = {"time": "TIMELIMIT", "mem": "MEM_PER_NODE"}


def _overriding_variables(script: str) -> tuple[str, ...]:
    """An SBATCH_* variable wins over the script. It may fill in a default, but not undo what was asked for."""
    options = re.findall(r"^#SBATCH --([\w-]+)", script, re.MULTILINE)
    names = [_ODD_VARIABLES.get(option, option.upper().replace("-", "_")) for option in options]
    return tuple(f"SBATCH_{name}" for name in (*names, "ARRAY_INX", "ERROR", "WAIT", "CLUSTERS"))


class SlurmBackend:
    name = "slurm"

    @cached_property
    def _cluster(self) -> str:
        if not has_slurm():
            raise BackendError(
                "Slurm is not set up on this machine: `sbatch` or slurm.conf is missing. "
                "Go to a login node or set SLURM_CONF, or use --backend local."
            )
        return slurm_cluster_name()

    def place(self) -> str:
        return self._cluster

    @cached_property
    def _nodes(self) -> list[Node]:
        self.place()
        return list_nodes()

    def _layout(self, resources: Resources) -> Layout:
        partition = resources.partition or os.environ.get("SBATCH_PARTITION")
        return choose_layout(dataclasses.replace(resources, partition=partition), self._nodes)

    def ranks(self, resources: Resources) -> int:
        layout = self._layout(resources)
        return layout.nodes * layout.tasks_per_node

    @cached_property
    def _max_array_size(self) -> int:
        limits = re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", slurm("scontrol", "show", "config"))
        return max(1, min(map(int, limits), default=1))

    def max_batch_size(self) -> int:
        return self._max_array_size

    def render(self, batch: Batch) -> str:
        return render(batch, self._layout(batch.resources))

    def submit(self, batch: Batch) -> list[str]:
        script = batch.folder / "job.sbatch"
        records.write_text(script, text := self.render(batch))
        try:
            answer = slurm("sbatch", "--parsable", str(script), without=_overriding_variables(text))
        except NoAnswer as error:
            raise MaybeSubmitted(f"{error} If Slurm took the job, the next command will find it.") from None
        except BackendError as error:
            raise BackendError(f"{error}\nThe script is {script}. Change the slurm settings and run again.") from None
        match = re.search(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?$", answer, re.MULTILINE)
        if not match:
            raise MaybeSubmitted(f"`sbatch` gave no job id: {answer.strip()!r}. The next command will look for it.")
        return [f"{match[1]}_{index}" for index in range(batch.size)] if batch.size > 1 else [match[1]]

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        return find_jobs(attempts)

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        # Ids come from the controller, not from the records: a recorded id may be another job's by now.
        ids = [job.job_id for job in find_jobs(attempts) if job and job.is_live and job.job_id]
        for start in range(0, len(ids), 5000):
            slurm("scancel", "--quiet", *ids[start : start + 5000])
