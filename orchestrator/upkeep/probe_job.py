"""Submitting the test job of `orch doctor --job`, waiting for it, and leaving nothing behind."""

import dataclasses
import json
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass

from ..backends import hardware
from ..backends.base import Backend, Job, MaybeSubmitted, job_log
from ..backends.job_spec import JobSpec
from ..config.resources import Resources
from ..errors import BackendError, UsageError
from ..experiment.attempt import Attempt, AttemptSpec
from ..experiment.files import ATTEMPTS
from ..experiment.state import State
from ..project.paths import data_path
from ..project.project import Project
from ..text import count, say
from ..util import processes, records
from ..util.findings import Section
from .probe_findings import ProbeResult, report_findings
from .signals import held_back

DEFAULT_WAIT_SECONDS = 300
LIMIT_MINUTES = 5
"""Short, so that the job fits into a gap of a busy cluster."""
LOG_DELAY_SECONDS = 3
"""How long after the job's end its log may still grow."""
STOP_SECONDS = 60


def run_probe(
    section: Section,
    project: Project,
    backend: Backend,
    defaults: Resources,
    gpus: int | None,
    wait: float,
) -> None:
    """Run the test job, and report what it finds. The job is cancelled whatever happens."""
    probe = _Probe(project, backend, _probe_resources(backend, defaults, gpus), wait)
    with held_back() as signals:
        try:
            probe.submit()
            probe.wait(signals)
            probe.result.interrupted = bool(signals)
            report_findings(section, probe.result)
        finally:
            try:
                probe.stop()
            except BackendError as error:
                command = backend.cancel_command(probe.spec, probe.result.job_id)
                advice = f"Run `{command}`." if command else "It ends by itself in a few minutes."
                section.problem("clean-up", f"The test job may still be there. {error}", advice)
            shutil.rmtree(probe.spec.folder, ignore_errors=True)


def _probe_resources(backend: Backend, defaults: Resources, gpus: int | None) -> Resources:
    """Two nodes with a rank each, or the nearest to that which the back end can give."""
    small = dataclasses.replace(
        defaults.unpacked(), time=LIMIT_MINUTES, one_task_per_node=False, array_parallelism=None
    )
    if gpus is None:
        totals = [2, 1, 0] if defaults.gpus else [0]
    elif backend.capabilities.is_cluster:
        totals = [gpus]
    else:  # There would be a CPU rank for each GPU that this machine lacks.
        totals = [min(gpus, max(2, len(hardware.gpus())))]
    refusals = []
    for total in totals:
        for nodes in (2, 1):
            tasks = None if total else 2 // nodes
            resources = dataclasses.replace(small, gpus=total, nodes=nodes, tasks_per_node=tasks)
            try:
                backend.ranks(resources)
                return resources
            except UsageError as error:
                refusals.append(error)
    raise refusals[0]


@dataclass
class _ProbePlan:
    """For the ranks that see the XP folder: what else to look for."""

    project: str
    paths: dict[str, str]
    scratch: str | None


class _Probe:
    """The test job, and what is known of it so far."""

    def __init__(
        self, project: Project, backend: Backend, resources: Resources, wait: float
    ) -> None:
        self.backend = backend
        token, profile, root = os.urandom(6).hex(), project.profile, project.root
        self.plan = _ProbePlan(str(root), profile.paths, profile.scratch)
        self.spec = JobSpec(
            token,
            name="doctor",
            folder=project.store.submission(token),
            project=root,
            resources=resources,
            size=1,
            data=[data_path(prefix, root, profile.paths) for prefix in profile.paths],
            scratch=profile.scratch,
            program=("orchestrator.worker.probe", backend.name),
        )
        me, place = processes.identify(), backend.place()
        request = AttemptSpec(
            "probe", backend.name, place, token, 0, "", [], str(root), me, os.getuid()
        )
        self.attempt = Attempt(self.spec.folder / ATTEMPTS / "1", 1, request)
        """Exists only in memory. Back ends are asked about jobs in these terms."""
        ranks = backend.ranks(resources)
        if not backend.capabilities.is_cluster:
            ranks = max(2, ranks)  # As worker/probe.py starts.
        self.result = ProbeResult(project.store.folder, resources, backend, ranks, wait)

    def submit(self) -> None:
        result = self.result
        self.spec.folder.mkdir(parents=True)
        records.write(self.spec.folder / "probe.json", self.plan)
        try:
            [result.job_id] = self.backend.submit(self.spec, self.backend.render(self.spec))
            self.attempt.spec.job_id = result.job_id
        except MaybeSubmitted as error:
            say(str(error).partition(". ")[0] + ". Looking for the job.")
        except BackendError as error:  # Its last line names the script, which will be removed.
            raise BackendError(str(error).partition("\nThe script is")[0]) from None
        say(
            f"Waiting up to {result.wait:g} s for the test job {result.job_id or ''}, "
            f"of {count(result.ranks, 'rank')}."
        )

    def wait(self, signals: list[int]) -> None:
        """Wait until all ranks have reported, the job has ended, time is up or a signal comes."""
        result = self.result
        started = next_look = time.monotonic()
        deadline = started + result.wait
        shown_reason = None
        while not signals:
            self._read_log()
            now = time.monotonic()
            if result.is_complete or now > deadline:
                return
            if now >= next_look and not result.has_ended:
                next_look = now + min(10, 0.5 + (now - started) / 10)
                self._ask_backend()
                if result.has_ended:
                    deadline = now + LOG_DELAY_SECONDS
            job = result.job
            reason = job.reason if job and job.state == State.PENDING else None
            if reason not in (None, shown_reason) and now - started > 3:
                shown_reason = reason
                say(f"The job is pending ({reason}).")
            time.sleep(0.1)

    def stop(self) -> None:
        """Cancel the job until it has ended. Raises BackendError if it may still be there."""
        deadline = time.monotonic() + STOP_SECONDS
        cancel_at = time.monotonic() + (3 if self.result.all_done else 0)
        while (job := self._job()) and job.is_live:
            if time.monotonic() > deadline:
                raise BackendError(f"It hasn't ended {STOP_SECONDS} s after it was cancelled.")
            if time.monotonic() >= cancel_at:
                self.backend.cancel([self.attempt])
                cancel_at = time.monotonic() + 3
            time.sleep(0.3)

    def _job(self) -> Job | None:
        return self.backend.states([self.attempt])[0]

    def _ask_backend(self) -> None:
        try:
            job = self._job()
        except BackendError as error:  # A busy controller may answer the next time.
            self.result.backend_error = str(error)
            return
        self.result.job = job
        self.result.backend_error = None
        self.result.has_ended = not (job and job.is_live)

    def _read_log(self) -> None:
        """Take the ranks' reports from their output, which reaches the log from any node."""
        path = job_log(self.spec.folder, 0)
        if not records.exists(path):
            return
        text = path.read_text(errors="replace")
        report_line = re.compile(rf"{self.spec.token} (\{{.*\}})\n")
        for line in report_line.findall(text):
            with suppress(ValueError, KeyError):
                facts = json.loads(line)
                self.result.reports.setdefault(facts["rank"], {}).update(facts)
        self.result.log = [line for line in report_line.sub("", text).splitlines() if line.strip()]
