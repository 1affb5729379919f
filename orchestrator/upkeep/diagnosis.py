"""`orch doctor`, as a function."""

import copy
import os
from pathlib import Path
from typing import Any

from ..backends.base import Backend
from ..backends.registry import (
    choose_backend,
    get_backend,
    require_backend_name,
)
from ..config.builtin import builtin_root
from ..config.resources import Resources
from ..errors import UsageError
from ..experiment.store import Store
from ..project.clusters import Profile, resolve_resources
from ..project.discovery import find_project
from ..project.project import Project
from ..util.findings import Report, Section
from . import site_checks
from .folder_checks import check_folder
from .probe_job import DEFAULT_WAIT_SECONDS, run_probe
from .project_checks import check_project

SECTIONS = ("Project", "XP folder", "Cluster profile", "Scheduler", "Test job")


class _Examination:
    """Each step goes on with what the earlier ones could find."""

    def __init__(self, report: Report, asked: dict[str, Any]) -> None:
        self.asked = asked
        self.of_project, self.folder, self.profile, self.scheduler, self.job = (
            Section(report, s) for s in SECTIONS
        )
        # Stands in for a project that can't be read, so that the profile and the scheduler are still checked.
        self.project = Project(Path(), builtin_root() / "config" / "config.yaml", Path("grids"))
        self.has_project = self.has_profile = self.has_store = self.answers = False
        self.backend: Backend | None = None
        self.resources: Resources | None = None

    def find(self, where: Project | str | Path | None) -> None:
        with self.of_project.checking(
            "project", "Mend it, or run `orch doctor` in another folder."
        ):
            self.project, self.has_project = copy.copy(find_project(where)), True
            self.of_project.ok(
                "project",
                f"{self.project.root}{', with the built-in config' * self.project.builtin}",
            )
        with self.profile.checking(
            "profile", f"{site_checks.EDIT}, or set ORCH_CLUSTER to another."
        ):
            self.has_profile = self.project.profile is not None
            site_checks.check_choice(self.profile, self.project)
        if not self.has_profile:
            self.project.profile = Profile()
        with self.folder.checking(
            "place", "Set ORCH_DIR, which wins over the config and the profile."
        ):
            if (self.has_project and self.has_profile) or os.environ.get("ORCH_DIR"):
                self.has_store = self.project.store is not None
            else:
                self.folder.warning(
                    "place",
                    "Where it is can't be told.",
                    "Mend the problems of the other sections.",
                )

    def choose_backend(self, given: str | None) -> None:
        with self.scheduler.checking(
            "back end", "Correct ORCH_BACKEND, or the cluster profile's backend."
        ):
            name, why = choose_backend(self.project, given)
            store = self.project.store if self.has_store else Store(self.project.root)
            self.backend = get_backend(self.project, name, store)
            self.scheduler.ok("back end", f"{name}, since {why}")

    def check_files(self) -> None:
        if self.has_project:
            self.resources = check_project(
                self.of_project, self.project, self.has_store, self.asked
            )
        if self.has_store:
            with self.folder.checking(
                "place", "Set ORCH_DIR to a folder that you can read and write."
            ):
                check_folder(
                    self.folder,
                    self.project,
                    self.backend is not None and self.backend.capabilities.is_cluster,
                )
        with self.profile.checking("paths", f"{site_checks.EDIT}."):
            site_checks.check_paths(self.profile, self.project)

    def check_scheduler(self) -> None:
        if self.backend is None:
            return
        self.answers = self.backend.check_site(self.scheduler, self.profile, self.resources)
        if self.answers and self.resources:
            site_checks.check_resources(self.scheduler, self.project, self.backend, self.resources)

    def run_job(self, gpus: int | None, wait: float) -> None:
        if not (self.backend and self.answers and self.has_store and self.has_profile):
            message = "It was not submitted: it needs the XP folder, the profile and the scheduler."
            self.job.problem("job", message, "Mend the problems above, and run this again.")
            return
        with self.job.checking(
            "job", "Try another --partition or --gpus, or correct the slurm settings."
        ):
            resources = self.resources or resolve_resources(
                {}, self.project.profile, self.asked, self.project.root
            )
            run_probe(self.job, self.project, self.backend, resources, gpus, wait)


def doctor(
    *,
    job: bool = False,
    backend: str | None = None,
    partition: str | None = None,
    gpus: int | None = None,
    wait: float = DEFAULT_WAIT_SECONDS,
    project: Project | str | Path | None = None,
) -> Report:
    """Check the project, the XP folder, the cluster profile and the scheduler. What is wrong is reported, not raised.

    `job` also runs a small job on two nodes, with `gpus` in total, and waits up to `wait` seconds for it.
    """
    if backend is not None:
        require_backend_name(backend)
    if not 0 < wait <= 86400:
        raise UsageError(
            f"--wait is {wait}, but must be a number of seconds above 0 and up to 86400."
        )
    if gpus is not None and (gpus < 0 or not job):
        raise UsageError(
            f"--gpus is {gpus}, but is the number of GPUs of the test job. Give 0 or more, with --job."
        )
    report = Report()
    try:
        examination = _Examination(report, {"partition": partition} if partition else {})
        examination.find(project)
        examination.choose_backend(backend)
        examination.check_files()
        examination.check_scheduler()
        if job:
            examination.run_job(gpus, wait)
    except KeyboardInterrupt:
        report.interrupted = True
    report.findings.sort(key=lambda finding: SECTIONS.index(finding.section))
    return report
