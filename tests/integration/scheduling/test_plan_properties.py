"""Plan and apply under random edits, crashes and job endings.

The XP folder, the plan and the submission are the real ones. The scheduler is the fake one, since a
real one can't be made to end a job in a chosen way, or to go down, hundreds of times in seconds.
"""

import itertools
import os
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import yaml
from fake_backend import FakeScheduler
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import orchestrator
from orchestrator.backends import registry
from orchestrator.errors import BackendError
from orchestrator.experiment.state import State
from orchestrator.project.discovery import find_project
from orchestrator.project.project import Project
from orchestrator.scheduling import resuming
from orchestrator.util import processes, records

ENDINGS = ["completed", "exception", "hang", "killed", "node failure"]
FLAGS = (
    [{}] * 6
    + [{key: True} for key in ("retry", "replace", "clear", "cancel")]
    + [{"on_drift": "accept"}]
)
GRIDS, XS = st.sampled_from("ab"), st.frozensets(st.integers(1, 4))


class Crash(BaseException):
    """The launcher is killed."""


def config_of(job):
    return yaml.load(job.attempt.spec.config, yaml.CSafeLoader)


class Scheduler(FakeScheduler):
    """The fake scheduler with few job ids, which can kill the launcher at a chosen step."""

    def __init__(self):
        super().__init__()
        self.limit, self.max_batch_size, self._ids = 99, 2, itertools.cycle(range(1, 4))
        self.submitted, self.cancelled, self.steps_left = [], [], None
        self.declare(requeues_unasked=True, loses_jobs=True)
        self.backend_class.cancel = lambda backend, attempts: self.cancel(attempts)
        self.backend_class.ranks = lambda backend, resources: self.require_up() or 1

    def step(self):
        if self.steps_left == 0:
            raise Crash
        if self.steps_left:
            self.steps_left -= 1

    def queue(self, spec, ranks):
        self.step()
        jobs = super().queue(spec, ranks)
        self.submitted += jobs
        self.step()
        return jobs

    def cancel(self, attempts):
        for attempt, job in zip(attempts, self.find(attempts), strict=True):
            self.step()
            if job and job.is_live:
                job.state = State.CANCELLED
                self.cancelled.append((config_of(job)["x"], attempt.cancellation().reason))


def write_project(root, lr):
    (root / "pyproject.toml").write_text(
        '[tool.orch]\nconfig="c.yaml"\nmain="a:b"\nsnapshot.enabled=false'
    )
    (root / "c.yaml").write_text(f"x: 0\nlr: {lr}\n")


@pytest.fixture
def composers(tmp_path):
    """A composer for each default. Starting Hydra after each edit would take most of the time."""
    by_lr = {}
    for lr in (0, 1):
        (root := tmp_path / str(lr)).mkdir()
        write_project(root, lr)
        by_lr[lr] = find_project(root).composer()
    return by_lr


class Scheduling(RuleBasedStateMachine):
    def __init__(self, composers, folder):
        super().__init__()
        self.stack, self.scheduler = ExitStack(), Scheduler()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir=folder)))
        self.set_default(0)
        self.project = find_project(self.root)
        self.files, self.monitors, self.half_cancelled = {}, [], set()
        self.finished, self.trained_with, self.failures = set(), {}, Counter()
        write_draft = records._write_draft

        def counted(*arguments):
            self.scheduler.step()
            return write_draft(*arguments)

        registry.register(self.scheduler.backend_class)
        self.stack.callback(registry.unregister, "fake")
        for owner, name, replacement in [
            (records, "_write_draft", counted),
            (os, "fsync", lambda descriptor: None),
            (resuming, "record_provenance", lambda project: None),
            (processes, "is_alive", lambda process: False),
            (Project, "composer", lambda project: composers[self.lr]),
        ]:
            self.stack.enter_context(mock.patch.object(owner, name, replacement))

    def teardown(self):
        self.stack.close()

    @initialize(a=XS, b=XS)
    def write_grids(self, a, b):
        self.files = {"a": a, "b": b}

    @rule(grid=GRIDS, xs=XS)
    def edit(self, grid, xs):
        self.files[grid] = xs

    @rule(lr=st.sampled_from([0, 0, 1]))
    def set_default(self, lr):
        self.lr = lr
        write_project(self.root, lr)

    @rule(
        is_down=st.sampled_from([False, False, True]),
        limit=st.sampled_from([1, 3, 99, 99]),
        forgets=st.booleans(),
    )
    def change_the_site(self, is_down, limit, forgets):
        scheduler = self.scheduler
        scheduler.is_down, scheduler.limit = is_down, limit
        for job in scheduler.jobs:
            if forgets and not job.is_live:
                job.state = None

    @precondition(lambda self: self.scheduler.live)
    @rule(endings=st.lists(st.sampled_from([None, *ENDINGS]), min_size=1, max_size=4))
    def run_jobs(self, endings):
        for job, ending in zip(self.scheduler.live, endings, strict=False):
            if job.attempt.is_cancelled():
                job.state = State.CANCELLED
                continue
            assert not job.attempt.is_superseded()
            job.start()
            if ending == "completed":
                job.finish()
                self.finished.add(config_of(job)["x"])
            elif ending in ("exception", "hang"):
                job.fail(ending)
            elif ending:
                job.kill(ending if ending == "node failure" else None)
            if ending:
                self.failures[config_of(job)["x"]] += 99 if ending == "exception" else 1

    @contextmanager
    def checked(self, xs, flags, crash_at):
        """What holds for any command, whether or not it gets to finish."""
        scheduler = self.scheduler
        # A killed launcher may have recorded a cancellation without telling the scheduler.
        self.half_cancelled = {
            config_of(job)["x"] for job in scheduler.live if job.attempt.is_cancelled()
        }
        scheduler.submitted, scheduler.cancelled, scheduler.steps_left = [], [], crash_at
        if flags.keys() & {"clear", "on_drift", "retry", "replace", "cancel"}:
            for x in xs:
                self.failures.pop(x, None)
        if flags.keys() & {"clear", "on_drift"}:
            self.finished -= xs
            self.trained_with = {x: lr for x, lr in self.trained_with.items() if x not in xs}
        with suppress(Crash, BackendError):
            yield
        scheduler.steps_left = None
        assert not (scheduler.is_down and (scheduler.submitted or scheduler.cancelled))
        for job in scheduler.submitted:
            x, lr = config_of(job)["x"], config_of(job)["lr"]
            assert x in xs
            assert x not in self.finished
            assert self.failures[x] <= 3
            assert self.trained_with.setdefault(x, lr) == lr
        for x, reason in scheduler.cancelled:
            assert (
                reason != "dropped from its grid"
                or x not in self.wanted_by_any() - self.half_cancelled
            )

    def wanted_by_any(self):
        store = self.project.store
        sigs = {sig for name in store.grid_names() for sig in store.membership(name).sigs}
        composer = self.project.composer()
        return {x for x in range(1, 5) if composer.compose([f"x={x}"]).digest[:8] in sigs}

    @rule(grid=GRIDS, flags=st.sampled_from(FLAGS), crash_at=st.none() | st.integers(0, 14))
    def run_grid(self, grid, flags, crash_at):
        xs, outcome = self.files[grid], None
        running = {
            id(job)
            for job in self.scheduler.live
            if config_of(job)["x"] in xs and not job.attempt.is_cancelled()
        }
        with self.checked(xs, flags, crash_at):
            outcome = orchestrator.run_grid(
                lambda launcher: [launcher(x=x) for x in sorted(xs)],
                grid,
                **flags,
                backend="fake",
                yes=True,
                monitor=False,
                silent=True,
                project=self.project,
            )
        assert {config_of(job)["lr"] for job in self.scheduler.submitted} <= {self.lr}
        if not flags.keys() - {"retry"}:
            assert running <= {id(job) for job in self.scheduler.live}
        if outcome is None or self.scheduler.is_down:
            return
        self.monitors = [*self.monitors[-1:], (xs, outcome)]
        for x, status in zip(sorted(xs), outcome, strict=True):
            if self.trained_with.get(x, self.lr) != self.lr:
                assert status.drift == {"lr": {"old": 1 - self.lr, "new": self.lr}}
                assert outcome.unresolved or flags.keys() & {"cancel", "on_drift"}
            if not (flags.get("cancel") or status.drift):
                assert status.state != State.NEW or len(self.scheduler.live) >= self.scheduler.limit
        stray = {config_of(job)["x"] for job in self.scheduler.live} - self.wanted_by_any()
        dropped = [
            self.project.store.membership(name).dropped for name in self.project.store.grid_names()
        ]
        assert not stray or any(dropped)

    @precondition(lambda self: self.monitors)
    @rule(which=st.integers(0, 1), crash_at=st.none() | st.integers(0, 6))
    def refresh_a_monitor(self, which, crash_at):
        xs, outcome = self.monitors[-which]
        with self.checked(xs, {}, crash_at):
            outcome.tend(list(range(len(outcome))))

    @invariant()
    def no_xp_has_two_jobs(self):
        assert set(Counter(config_of(job)["x"] for job in self.scheduler.live).values()) <= {1}

    @invariant()
    def states_are_true(self):
        live = {job.attempt.xp_folder.name: job.state for job in self.scheduler.live}
        for status in orchestrator.status(project=self.project):
            if self.scheduler.is_down:
                assert status.state == State.UNKNOWN or status.sig not in live
            else:
                assert status.state == live[status.sig] if status.sig in live else not status.live


def test_no_sequence_of_commands_and_faults_breaks_a_promise(composers, tmp_path):
    run_state_machine_as_test(
        lambda: Scheduling(composers, tmp_path),
        settings=settings(
            max_examples=40,
            stateful_step_count=40,
            suppress_health_check=list(HealthCheck),
            phases=[Phase.generate],
        ),
    )
