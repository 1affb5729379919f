"""Plan and apply under random edits, crashes and job endings.

The XP folder, the plan and the submission are the real ones. The scheduler is scripted, since a real one can't be made
to end a job in a chosen way, or to go down, hundreds of times in a few seconds.
"""

import itertools
import json
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import orchestrator
from orchestrator.backends.base import Job, SubmitLimit
from orchestrator.config.compose import Composer
from orchestrator.errors import BackendError
from orchestrator.experiment.attempt import Attempt, ExitRecord, Heartbeat
from orchestrator.experiment.state import State
from orchestrator.project.discovery import find_project
from orchestrator.util import processes, records

NOBODY = {"host": "nowhere", "pid": 0, "started": 0}
ENDINGS = ["completed", "exception", "hang", "killed", "node failure"]
FLAGS = (
    [{}] * 6
    + [{key: True} for key in ("retry", "replace", "clear", "cancel")]
    + [{"on_drift": "accept"}]
)
GRIDS, XS = st.sampled_from("ab"), st.frozensets(st.integers(1, 4))


class Crash(BaseException):
    """The launcher is killed."""


@dataclass
class Queued:
    attempt: Attempt
    job: Job

    @property
    def config(self):
        return yaml.safe_load(self.attempt.spec.config)


class Scheduler:
    name = "slurm"

    def __init__(self):
        self.jobs, self.submitted, self.cancelled = {}, [], []
        self.is_down, self.limit, self.steps_left = False, 99, None
        self.ids = itertools.cycle(range(1, 4))

    def step(self):
        if self.steps_left == 0:
            raise Crash
        self.steps_left = self.steps_left and self.steps_left - 1

    def answer(self):
        if self.is_down:
            raise BackendError("down")

    def live(self):
        return [queued for queued in self.jobs.values() if queued.job.is_live]

    def place(self):
        return "scripted"

    def ranks(self, resources):
        self.answer()
        return 1

    def max_batch_size(self):
        return 2

    def render(self, batch):
        return ""

    def avoiding(self, resources, earlier, suspects):
        return [*earlier, *suspects]

    def room(self, batch):
        self.answer()
        return max(0, min(batch.size, self.limit - len(self.live())))

    def submit(self, batch):
        self.step()
        if self.room(batch) < batch.size:
            raise SubmitLimit("full")
        folders, array = (
            json.loads((batch.folder / "manifest.json").read_text())["attempts"],
            next(self.ids),
        )
        for index, folder in enumerate(folders[: batch.size]):
            queued = Queued(
                Attempt.read(Path(folder)), Job(State.PENDING, None, f"{array}_{index}")
            )
            self.jobs[batch.token, index] = queued
            self.submitted.append(queued)
        self.step()
        return [f"{array}_{index}" for index in range(batch.size)]

    def states(self, attempts):
        self.answer()
        found = [self.jobs.get((attempt.spec.token, attempt.spec.index)) for attempt in attempts]
        return [queued and queued.job for queued in found]

    def cancel(self, attempts):
        self.answer()
        for attempt in attempts:
            self.step()
            if (
                queued := self.jobs.get((attempt.spec.token, attempt.spec.index))
            ) and queued.job.is_live:
                queued.job.state = State.CANCELLED
                self.cancelled.append((queued.config["x"], attempt.cancellation().reason))


class RememberingComposer(Composer):
    """Hydra would take most of the time, over the same few configs."""

    known = {}  # noqa: RUF012

    def __init__(self, project):
        text = project.config.read_text()
        if text not in self.known:
            composer = Composer(project)
            self.known[text] = (
                vars(composer),
                {f"x={x}": composer.compose([f"x={x}"]) for x in range(1, 5)},
            )
        vars(self).update(self.known[text][0], project=project, composed=self.known[text][1])

    def steady(self):
        return nullcontext()  # It would find that the remembered files are gone, and start again.

    def compose(self, overrides):
        [override] = overrides
        return self.composed[override]


class Scheduling(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stack, self.scheduler = ExitStack(), Scheduler()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        (self.root / "pyproject.toml").write_text(
            '[tool.orch]\nconfig="c.yaml"\nmain="a:b"\nsnapshot.enabled=false'
        )
        self.set_default(0)
        self.project = find_project(self.root)
        self.files, self.monitors, self.half_cancelled = {}, [], set()
        self.finished, self.trained_with, self.setbacks = set(), {}, Counter()
        draft = records._draft

        def counted(path, text):
            self.scheduler.step()
            return draft(path, text)

        for target, value in {
            "grid.apply.get_backend": lambda *_: self.scheduler,
            "grid.stopping.get_source": lambda *_: self.scheduler,
            "tracking.status.get_source": lambda *_: self.scheduler,
            "experiment.project.Project.composer": lambda project: RememberingComposer(project),
            "grid.resuming.record_provenance": lambda project: None,
            "records._draft": counted,
            "records.os.fsync": lambda descriptor: None,
        }.items():
            self.stack.enter_context(mock.patch(f"orchestrator.{target}", value))
        self.stack.enter_context(mock.patch.object(processes, "is_alive", lambda process: False))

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
        (self.root / "c.yaml").write_text(f"x: 0\nlr: {lr}\n")

    @rule(
        is_down=st.sampled_from([False, False, True]),
        limit=st.sampled_from([1, 3, 99, 99]),
        forgets=st.booleans(),
    )
    def change_the_site(self, is_down, limit, forgets):
        scheduler = self.scheduler
        scheduler.is_down, scheduler.limit = is_down, limit
        scheduler.jobs = {
            key: queued
            for key, queued in scheduler.jobs.items()
            if queued.job.is_live or not forgets
        }

    @precondition(lambda self: self.scheduler.live())
    @rule(endings=st.lists(st.sampled_from([None, *ENDINGS]), min_size=1, max_size=4))
    def run_jobs(self, endings):
        for queued, ending in zip(self.scheduler.live(), endings, strict=False):
            attempt, x = queued.attempt, queued.config["x"]
            if attempt.is_cancelled():
                queued.job.state = State.CANCELLED
                continue
            assert not attempt.is_superseded()
            queued.job.state = State.RUNNING
            attempt.beat(
                Heartbeat(NOBODY, queued.job.job_id, ["node"], 1, time.time(), time.time())
            )
            if ending == "completed":
                attempt.end(ExitRecord("completed"))
                self.finished.add(x)
            elif ending in ("exception", "hang"):
                attempt.end(ExitRecord("failed", ending))
            if ending:
                queued.job.state = State.COMPLETED if ending == "completed" else State.FAILED
                queued.job.reason = ending if ending == "node failure" else None
                self.setbacks[x] += 99 if ending == "exception" else 1

    @contextmanager
    def checked(self, xs, flags, crash_at):
        """What holds for any command, whether or not it gets to finish."""
        scheduler = self.scheduler
        # A launcher that was killed may have asked for a cancellation and not have told the scheduler.
        self.half_cancelled = {
            one.config["x"] for one in scheduler.live() if one.attempt.is_cancelled()
        }
        scheduler.submitted, scheduler.cancelled, scheduler.steps_left = [], [], crash_at
        if flags.keys() & {"clear", "on_drift", "retry", "replace", "cancel"}:
            for x in xs:
                self.setbacks.pop(x, None)
        if flags.keys() & {"clear", "on_drift"}:
            self.finished -= xs
            self.trained_with = {x: lr for x, lr in self.trained_with.items() if x not in xs}
        with suppress(Crash, BackendError):
            yield
        scheduler.steps_left = None
        assert not (scheduler.is_down and (scheduler.submitted or scheduler.cancelled))
        for queued in scheduler.submitted:
            x, lr = queued.config["x"], queued.config["lr"]
            assert x in xs
            assert x not in self.finished
            assert self.setbacks[x] <= 3
            assert self.trained_with.setdefault(x, lr) == lr
        for x, reason in scheduler.cancelled:
            assert (
                reason != "dropped from its grid"
                or x not in self.wanted_by_any() - self.half_cancelled
            )

    def wanted_by_any(self):
        store = self.project.store
        sigs = {sig for name in store.grid_names() for sig in store.membership(name).sigs}
        return {
            x
            for x in range(1, 5)
            if RememberingComposer(self.project).compose([f"x={x}"]).digest[:8] in sigs
        }

    @rule(grid=GRIDS, flags=st.sampled_from(FLAGS), crash_at=st.none() | st.integers(0, 14))
    def run_grid(self, grid, flags, crash_at):
        xs, outcome = self.files[grid], None
        running = {
            id(one)
            for one in self.scheduler.live()
            if one.config["x"] in xs and not one.attempt.is_cancelled()
        }
        with self.checked(xs, flags, crash_at):
            outcome = orchestrator.run_grid(
                lambda launcher: [launcher(x=x) for x in sorted(xs)],
                grid,
                **flags,
                yes=True,
                monitor=False,
                silent=True,
                project=self.project,
            )
        assert {queued.config["lr"] for queued in self.scheduler.submitted} <= {self.lr}
        if not flags.keys() - {"retry"}:
            assert running <= {id(one) for one in self.scheduler.live()}
        if outcome is None or self.scheduler.is_down:
            return
        self.monitors = [*self.monitors[-1:], (xs, outcome)]
        for x, status in zip(sorted(xs), outcome, strict=True):
            if self.trained_with.get(x, self.lr) != self.lr:
                assert status.drift == {"lr": {"old": 1 - self.lr, "new": self.lr}}
                assert outcome.unresolved or flags.keys() & {"cancel", "on_drift"}
            if not (flags.get("cancel") or status.drift):
                assert (
                    status.state != State.NEW or len(self.scheduler.live()) >= self.scheduler.limit
                )
        stray = {one.config["x"] for one in self.scheduler.live()} - self.wanted_by_any()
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
        assert set(Counter(queued.config["x"] for queued in self.scheduler.live()).values()) <= {1}

    @invariant()
    def states_are_true(self):
        live = {queued.attempt.xp_folder.name: queued.job.state for queued in self.scheduler.live()}
        for status in orchestrator.status(project=self.project):
            if self.scheduler.is_down:
                assert status.state == State.UNKNOWN or status.sig not in live
            else:
                assert status.state == live[status.sig] if status.sig in live else not status.live


TestScheduling = Scheduling.TestCase
TestScheduling.settings = settings(
    max_examples=60,
    stateful_step_count=40,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
