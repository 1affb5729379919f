"""Submitting to Slurm, and asking it about jobs."""

import bisect
import dataclasses
import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ...config.resources import Resources
from ...errors import BackendError
from ...experiment.attempt import Attempt
from ...project.clusters import has_slurm, slurm_cluster_name
from ...text import say, shorten
from ...util.findings import Section
from ..base import Backend, Capabilities, Job, Keeper, MaybeSubmitted, NoAnswer
from ..job_spec import JobSpec
from ..packs import create_packs, job_key, jobs_of_members, withdraw_members
from ..registry import register
from ..running import RunningJob
from . import doctor, relay, sbatch, script
from .commands import Site, slurm
from .container import container_for
from .layout import NodeLayout, as_sbatch_sees, avoidable, choose_layout, layout_of_pack
from .nodes import Node, default_partition, expand_names, list_nodes, unusable_nodes
from .queue import by_key, cancel_ids, list_queue
from .states import JobFinder


@register
class SlurmBackend(Backend):
    """The Slurm cluster that this machine belongs to."""

    name = "slurm"
    capabilities = Capabilities(
        is_cluster=True,
        starts_ranks=True,
        grants_exact_gpus=True,
        runs_containers=True,
        runs_packs=True,
        requeues_unasked=True,
        loses_jobs=True,
        runs_tails=True,
    )

    @classmethod
    def running_job_class(cls) -> type[RunningJob]:
        from .inside import SlurmJob  # It imports submitit, which a status can do without.

        return SlurmJob

    @classmethod
    def is_set_up_here(cls) -> bool:
        return has_slurm() or relay.VARIABLE in os.environ

    @classmethod
    def place_of_submission(cls, submission: Path) -> str | None:
        return "" if (submission / sbatch.SCRIPT).exists() else None

    @cached_property
    def _cluster_name(self) -> str:
        if relay.VARIABLE in os.environ:
            raise BackendError(
                "A job in a container can't submit to Slurm or ask it about other jobs. "
                "Launch those from a grid, where `continue_from` makes one XP wait for another."
            )
        if not has_slurm():
            raise BackendError(
                "Slurm is not set up on this machine: `sbatch` is missing, or finds no cluster. "
                "Go to a login node or set SLURM_CONF, or use --backend local."
            )
        return slurm_cluster_name()

    @cached_property
    def _site(self) -> Site:
        return Site()

    @cached_property
    def _nodes(self) -> list[Node]:
        self.place()  # Its errors say more than those of `sinfo`.
        return list_nodes()

    @cached_property
    def _unusable(self) -> set[str]:
        return unusable_nodes()

    def place(self) -> str:
        return self._cluster_name

    def _layout(self, resources: Resources) -> NodeLayout:
        sbatch.refuse_unhonoured_variables(self.place())
        return choose_layout(as_sbatch_sees(resources), self._nodes)

    def ranks(self, resources: Resources) -> int:
        layout = self._layout(resources)
        return layout.nodes * layout.tasks_per_node

    def max_batch_size(self) -> int:
        return self._site.max_array_size

    def render(self, spec: JobSpec, link: int = 0, after: str | None = None) -> str:
        layout = self._layout(spec.resources)
        if spec.resources.pack_size > 1:
            resources = as_sbatch_sees(spec.resources)
            layout = layout_of_pack(layout, spec.packing.slots(0), resources, self._nodes)
        return script.render(spec, layout, container_for(spec, self._site), link, after)

    def submit(self, spec: JobSpec, request: str) -> list[str]:
        packing = spec.packing
        create_packs(spec)
        try:
            job_id = sbatch.send(spec.folder, request, packing.jobs)
        except NoAnswer as error:
            job_id = _await_job(spec.token, error)
        self._submit_dependents(spec, job_id)
        job_ids = sbatch.member_ids(job_id, packing.jobs)
        return [job_ids[index // packing.xps_per_job] for index in range(spec.size)]

    def _submit_dependents(self, spec: JobSpec, job_id: str) -> None:
        for link in range(1, spec.resources.dependents + 1):
            folder = spec.folder / f"dependent-{link}"
            folder.mkdir()
            try:
                job_id = sbatch.send(folder, self.render(spec, link, after=job_id), 1)
            except BackendError as error:
                say(
                    f"warning: Job {job_id} is queued, "
                    f"but the next of its slurm.dependents is not: {error}"
                )
                return

    def room(self, spec: JobSpec) -> int:
        def attempts_in(jobs: int) -> int:
            return min(spec.size, jobs * spec.resources.pack_size)

        def is_too_many(jobs: int) -> bool:
            request = self.render(dataclasses.replace(spec, size=attempts_in(jobs)))
            return not sbatch.is_within_limit(request, jobs)

        if is_too_many(1):  # The usual answer while a full queue is watched, for one call.
            return 0
        more = bisect.bisect_left(range(2, spec.packing.jobs + 1), True, key=is_too_many)
        return attempts_in(1 + more)

    def avoiding(
        self, resources: Resources, earlier: Sequence[str], suspects: Sequence[str]
    ) -> list[str]:
        culprits = [name for name in suspects if name in self._unusable] or suspects
        resources = as_sbatch_sees(resources)
        return avoidable(resources, [*earlier, *culprits], self._nodes, self._unusable)

    def states(self, attempts: Sequence[Attempt]) -> list[Job | None]:
        finder = JobFinder(attempts)
        return jobs_of_members(attempts, [finder.job_of(attempt) for attempt in attempts])

    def cancel(self, attempts: Sequence[Attempt]) -> None:
        keys = dict.fromkeys(map(job_key, withdraw_members(attempts)))
        if not keys:
            return
        # Ids come from the controller: a recorded one may be another job's by now.
        queued = by_key(list_queue(attempt.spec.uid for attempt in attempts))
        jobs = [job for key in keys for job in queued.get(key, [])]
        cancel_ids([job.job_id for job in jobs if job.is_live and job.job_id])

    def this_job_id(self) -> str | None:
        if index := os.environ.get("SLURM_ARRAY_TASK_ID"):
            return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{index}"
        return os.environ.get("SLURM_JOB_ID")

    def is_stopping_this_job(self) -> bool:
        job_id = self.this_job_id()
        if job_id is None:
            return False
        state = slurm("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")
        return state.strip() not in ("RUNNING", "SIGNALING", "")

    def keeper(self, launch_folder: Path) -> Keeper:
        from .keeper import SlurmKeeper

        return SlurmKeeper(self.store, launch_folder)

    def why_jobs_cannot_submit(self, resources: Sequence[Resources]) -> str | None:
        default = default_partition(self._nodes)
        named = {as_sbatch_sees(asked).partition or default for asked in resources}
        partitions = set(",".join(filter(None, named)).split(","))
        nodes = {node.name for node in self._nodes if node.partition in partitions}
        listing = slurm("scontrol", "--all", "--oneliner", "show", "partition")
        for name, hosts in re.findall(r"^PartitionName=(\S+) .*\bAllocNodes=(\S+)", listing, re.M):
            if name in partitions and hosts != "ALL" and not nodes <= expand_names(hosts):
                return f"the partition {name} takes jobs only from {shorten(hosts)} (AllocNodes)"
        return None

    def describe(self) -> str:
        return f"{self.place()} answers, with {slurm('sinfo', '--version').strip()}"

    def check_site(self, scheduler: Section, profile: Section, resources: Resources | None) -> bool:
        return doctor.check_site(self, scheduler, profile, resources)

    def try_request(self, request: str) -> bool:
        try:
            sbatch.try_script(request)
        except BackendError as error:
            pattern = r"^#SBATCH (--(?!chdir|job-name|open-mode|output|signal).*)"
            asked = " ".join(re.findall(pattern, request, re.MULTILINE))
            raise BackendError(f"Slurm would refuse a job with {asked}: {error}") from None
        return True

    def pending_advice(self, job: Job) -> str | None:
        return doctor.pending_advice(job.reason or "")

    def cancel_command(self, spec: JobSpec, job_id: str | None) -> str:
        return f"scancel {job_id or f'--name={spec.name}:{spec.token}'}"


def _await_job(token: str, no_answer: NoAnswer) -> str:
    """The id of a job that `sbatch` gave none for. A busy controller often answers too late."""
    deadline = time.monotonic() + sbatch.DOUBT_SECONDS
    while True:
        with suppress(BackendError):
            for (listed_token, _), jobs in by_key(list_queue([os.getuid()])).items():
                if listed_token == token and jobs[0].job_id:
                    return jobs[0].job_id.partition("_")[0]
        if time.monotonic() > deadline:
            raise MaybeSubmitted(
                f"{no_answer} Run the command again: it adopts the job if Slurm took it."
            ) from None
        time.sleep(2)
