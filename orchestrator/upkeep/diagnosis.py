"""`orch doctor`: the checks of a project, its XP folder, its cluster profile and its scheduler."""

import copy
import os
from pathlib import Path
from typing import Any

from ..backends.base import Backend
from ..backends.registry import choose_backend, get_backend, require_backend_name
from ..config.builtin import builtin_root
from ..config.resources import Resources
from ..errors import UsageError
from ..experiment.store import Store
from ..project.clusters import Profile, resolve_resources
from ..project.discovery import find_project
from ..project.project import Project
from ..util.findings import DoctorReport, Section
from . import site_checks
from .folder_checks import check_folder
from .probe_job import DEFAULT_WAIT_SECONDS, run_probe
from .project_checks import check_project

SECTIONS = ("Project", "XP folder", "Cluster profile", "Scheduler", "Test job")


def doctor(
    *,
    job: bool = False,
    backend: str | None = None,
    partition: str | None = None,
    gpus: int | None = None,
    wait: float = DEFAULT_WAIT_SECONDS,
    project: Project | str | Path | None = None,
) -> DoctorReport:
    """Check the project, the XP folder, the cluster profile and the scheduler.

    Args:
        job: Also run a small test job on two nodes, and report what its ranks see.
        backend: The back end to check. By default, the one that a grid would use.
        partition: The partition to check, in place of the default.
        gpus: The test job's GPUs in total. 0 makes it a CPU job.
        wait: How many seconds to wait for the test job.
        project: The project or its folder. By default, the one around the current folder.

    Returns:
        The findings. What is wrong with the project or the site is reported there, not raised.

    Raises:
        UsageError: If one of these arguments is wrong.
    """
    if backend is not None:
        require_backend_name(backend)
    if not 0 < wait <= 86400:
        raise UsageError(
            f"--wait is {wait}, but must be a number of seconds above 0 and up to 86400."
        )
    if gpus is not None and (gpus < 0 or not job):
        raise UsageError(
            f"--gpus is {gpus}, but is the number of GPUs of the test job. "
            "Give 0 or more, with --job."
        )
    report = DoctorReport()
    try:
        examination = _Examination(report, {"partition": partition} if partition else {})
        examination.find_project(project)
        examination.find_profile()
        examination.find_store()
        examination.find_backend(backend)
        examination.check_files()
        examination.check_scheduler()
        if job:
            examination.run_job(gpus, wait)
    except KeyboardInterrupt:
        report.interrupted = True
    report.findings.sort(key=lambda finding: SECTIONS.index(finding.section))
    return report


class _Examination:
    """The steps of `doctor`. Each goes on with what the earlier ones could find."""

    def __init__(self, report: DoctorReport, slurm_flags: dict[str, Any]) -> None:
        self.slurm_flags = slurm_flags
        sections = [Section(report, name) for name in SECTIONS]
        self.on_project, self.on_folder, self.on_profile, self.on_scheduler, self.on_job = sections
        # Stands in for a project that can't be read, so that the rest is still checked.
        self.project = Project(Path(), builtin_root() / "config" / "config.yaml", Path("grids"))
        self.has_project = False
        self.has_profile = False
        self.has_store = False
        self.scheduler_answers = False
        self.backend: Backend | None = None
        self.resources: Resources | None = None

    def find_project(self, where: Project | str | Path | None) -> None:
        advice = "Mend it, or run `orch doctor` in another folder."
        with self.on_project.checking("project", advice):
            self.project = copy.copy(find_project(where))
            self.has_project = True
            suffix = ", with the built-in config" if self.project.builtin else ""
            self.on_project.ok("project", f"{self.project.root}{suffix}")

    def find_profile(self) -> None:
        advice = f"{site_checks.EDIT}, or set ORCH_CLUSTER to another."
        with self.on_profile.checking("profile", advice):
            self.has_profile = self.project.profile is not None  # Reading it may raise.
            site_checks.check_choice(self.on_profile, self.project)
        if not self.has_profile:
            self.project.profile = Profile()

    def find_store(self) -> None:
        if not (self.has_project and self.has_profile) and not os.environ.get("ORCH_DIR"):
            advice = "Mend the problems of the other sections."
            self.on_folder.warning("place", "Where it is can't be told.", advice)
            return
        advice = "Set ORCH_DIR, which wins over the config and the profile."
        with self.on_folder.checking("place", advice):
            self.has_store = self.project.store is not None  # Finding it may raise.

    def find_backend(self, given: str | None) -> None:
        advice = "Correct ORCH_BACKEND, or the cluster profile's backend."
        with self.on_scheduler.checking("back end", advice):
            name, why = choose_backend(self.project, given)
            store = self.project.store if self.has_store else Store(self.project.root)
            self.backend = get_backend(self.project, name, store)
            self.on_scheduler.ok("back end", f"{name}, since {why}")

    def check_files(self) -> None:
        if self.has_project:
            self.resources = check_project(
                self.on_project, self.project, self.has_store, self.slurm_flags
            )
        if self.has_store:
            must_be_shared = self.backend is not None and self.backend.capabilities.is_cluster
            advice = "Set ORCH_DIR to a folder that you can read and write."
            with self.on_folder.checking("place", advice):
                check_folder(self.on_folder, self.project, must_be_shared)
        with self.on_profile.checking("paths", f"{site_checks.EDIT}."):
            site_checks.check_paths(self.on_profile, self.project)

    def check_scheduler(self) -> None:
        backend, resources = self.backend, self.resources
        if backend is None:
            return
        self.scheduler_answers = backend.check_site(self.on_scheduler, self.on_profile, resources)
        if self.scheduler_answers and resources:
            site_checks.check_resources(self.on_scheduler, self.project, backend, resources)

    def run_job(self, gpus: int | None, wait: float) -> None:
        if not (self.backend and self.scheduler_answers and self.has_store and self.has_profile):
            message = "It was not submitted: it needs the XP folder, the profile and the scheduler."
            self.on_job.problem("job", message, "Mend the problems above, and run this again.")
            return
        advice = "Try another --partition or --gpus, or correct the slurm settings."
        with self.on_job.checking("job", advice):
            resources = self.resources or resolve_resources(
                {}, self.project.profile, self.slurm_flags, self.project.root
            )
            run_probe(self.on_job, self.project, self.backend, resources, gpus, wait)
