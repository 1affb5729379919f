"""Submitting the test job of `orch doctor --job`, waiting for it, and leaving nothing of it behind."""

import dataclasses
import json
import os
import re
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..backends import hardware
from ..backends.base import Backend, Job, MaybeSubmitted, job_log
from ..backends.job_spec import JobSpec
from ..config.resources import Resources
from ..errors import BackendError, UsageError
from ..experiment.attempt import Attempt, AttemptSpec
from ..experiment.state import State
from ..project.paths import data_path
from ..project.project import Project
from ..text import count, say
from ..util import processes, records
from ..util.findings import Section
from .probe_verdict import Outcome, judge
from .signals import held_back

DEFAULT_WAIT_SECONDS = 300
LIMIT_MINUTES = 5
"""Short, so that the job fits into a gap of a busy cluster."""
LOG_DELAY_SECONDS = 3
STOP_SECONDS = 60


@dataclass
class _Plan:
    """For the ranks that see the XP folder: what else to look for."""

    project: str
    paths: dict[str, str]
    scratch: str | None


def _shape(backend: Backend, defaults: Resources, gpus: int | None) -> Resources:
    """Two nodes with a rank each, or the nearest to that which the partition can give."""
    small = dataclasses.replace(
        defaults, time=LIMIT_MINUTES, one_task_per_node=False, array_parallelism=None
    )
    if (
        gpus and not backend.capabilities.is_cluster
    ):  # The queue would start a CPU rank for each GPU that the machine lacks.
        gpus = min(gpus, max(2, len(hardware.gpus())))
    totals = [gpus] if gpus is not None else [2, 1, 0] if defaults.gpus else [0]
    refusals = []
    for total in totals:
        for nodes in (2, 1):
            resources = dataclasses.replace(
                small, gpus=total, nodes=nodes, tasks_per_node=None if total else 3 - nodes
            )
            try:
                backend.ranks(resources)
                return resources
            except UsageError as error:
                refusals.append(error)
    raise refusals[0]


@dataclass
class _Probe:
    backend: Backend
    batch: JobSpec
    attempt: Attempt
    """Exists only in memory. Back ends are asked about jobs in these terms."""
    outcome: Outcome
    signals: list[int] = field(default_factory=list)

    def look(self) -> Job | None:
        self.outcome.job = self.backend.states([self.attempt])[0]
        return self.outcome.job

    def read_log(self) -> None:
        """Ranks report on their output, which reaches the log even from a node that doesn't see the folder."""
        path, outcome = job_log(self.batch.folder, 0), self.outcome
        if not records.exists(path):
            return
        pattern = re.compile(rf"{self.batch.token} (\{{.*\}})\n")
        text = path.read_text(errors="replace")
        for line in pattern.findall(text):
            with suppress(ValueError, KeyError):
                facts: dict[str, Any] = json.loads(line)
                outcome.reports.setdefault(facts["rank"], {}).update(facts)
        outcome.log = [line for line in pattern.sub("", text).splitlines() if line.strip()]

    def wait(self, seconds: float) -> None:
        started = next_look = time.monotonic()
        told, ended = None, None
        while not self.signals:
            self.read_log()
            now = time.monotonic()
            if self.outcome.is_complete or now > (
                ended + LOG_DELAY_SECONDS if ended else started + seconds
            ):
                return
            if now >= next_look and not ended:
                next_look = now + min(10, 0.5 + (now - started) / 10)
                try:
                    job, self.outcome.silence = self.look(), None
                except BackendError as error:  # A busy controller may answer the next time.
                    self.outcome.silence = str(error)
                    continue
                if not (job and job.is_live):
                    ended, self.outcome.has_ended = now, True
                elif (
                    job.state == State.PENDING
                    and job.reason not in (None, told)
                    and now - started > 3
                ):
                    say(f"The job is pending ({(told := job.reason)}).")
            time.sleep(0.1)

    def stop(self) -> None:
        """Raises BackendError if the job may still be there."""
        deadline = time.monotonic() + STOP_SECONDS
        patience = time.monotonic() + (3 if self.outcome.all_done else 0)
        while (job := self.backend.states([self.attempt])[0]) and job.is_live:
            if time.monotonic() > deadline:
                raise BackendError(f"It hasn't ended {STOP_SECONDS} s after it was cancelled.")
            if time.monotonic() >= patience:
                self.backend.cancel([self.attempt])
                patience = time.monotonic() + 3
            time.sleep(0.3)


def _prepare(project: Project, backend: Backend, resources: Resources, wait: float) -> _Probe:
    token = os.urandom(6).hex()
    folder, me = project.store.submission(token), processes.identify()
    profile = project.profile
    data = [data_path(prefix, project.root, profile.paths) for prefix in profile.paths]
    program = ("orchestrator.worker.probe", backend.name)
    batch = JobSpec(
        token, "doctor", folder, project.root, resources, 1, data, profile.scratch, program
    )
    spec = AttemptSpec(
        "probe", backend.name, backend.place(), token, 0, "", [], str(project.root), me, os.getuid()
    )
    ranks = (
        backend.ranks(resources)
        if backend.capabilities.is_cluster
        else max(2, backend.ranks(resources))
    )
    outcome = Outcome(project.store.folder, resources, backend.capabilities, ranks, wait)
    return _Probe(backend, batch, Attempt(folder / "attempts" / "1", 1, spec), outcome)


def _run(probe: _Probe, project: Project) -> None:
    batch, outcome = probe.batch, probe.outcome
    batch.folder.mkdir(parents=True)
    records.write(
        batch.folder / "probe.json",
        _Plan(str(project.root), project.profile.paths, project.profile.scratch),
    )
    try:
        probe.attempt.spec.job_id = outcome.job_id = probe.backend.submit(
            batch, probe.backend.render(batch)
        )[0]
    except MaybeSubmitted as error:
        say(str(error).partition(". ")[0] + ". Looking for the job.")
    except BackendError as error:  # Its last line names the script, which is about to be removed.
        raise BackendError(str(error).partition("\nThe script is")[0]) from None
    say(
        f"Waiting up to {outcome.wait:g} s for the test job {outcome.job_id or ''}, of {count(outcome.ranks, 'rank')}."
    )
    probe.wait(outcome.wait)
    outcome.interrupted = bool(probe.signals)


def run_probe(
    section: Section,
    project: Project,
    backend: Backend,
    defaults: Resources,
    gpus: int | None,
    wait: float,
) -> None:
    probe = _prepare(project, backend, _shape(backend, defaults, gpus), wait)
    with held_back() as probe.signals:
        try:
            _run(probe, project)
            judge(section, probe.outcome)
        finally:
            try:
                probe.stop()
            except BackendError as error:
                command = backend.cancel_command(probe.batch, probe.outcome.job_id)
                advice = f"Run `{command}`." if command else "It ends by itself in a few minutes."
                section.problem("clean-up", f"The test job may still be there. {error}", advice)
            shutil.rmtree(probe.batch.folder, ignore_errors=True)
