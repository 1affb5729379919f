"""A back end in memory, whose jobs do what the test tells them and start no process.

The fixture `fake_backend` makes it the default. It exists only in the test's own process, so call
orch through its Python API or `in_process.orch`.
"""

import dataclasses
import itertools
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

from orchestrator.backends.base import (
    Backend,
    Capabilities,
    Job,
    MaybeSubmitted,
    SubmitLimit,
    scheduler_log,
)
from orchestrator.backends.job_spec import JobManifest, JobSpec
from orchestrator.errors import BackendError
from orchestrator.experiment.attempt import Attempt, ExitRecord, Heartbeat, Start
from orchestrator.experiment.state import State
from orchestrator.experiment.xp import XP
from orchestrator.util import records

NODE = "node1"
_WORKER = {"host": NODE, "pid": 1, "started": 0}


@dataclass
class FakeJob:
    """A job in the queue. Its methods write the records that its worker would, and return it."""

    id: str
    spec: JobSpec
    attempt: Attempt
    ranks: int
    state: State | None = State.PENDING
    """None once the scheduler has forgotten the job."""
    reason: str | None = None
    nodes: list[str] = field(default_factory=list)

    @property
    def xp(self):
        return XP(self.attempt.xp_folder)

    @property
    def sig(self):
        return self.xp.sig

    @property
    def overrides(self):
        return self.attempt.spec.overrides

    @property
    def is_live(self):
        return self.state in (State.PENDING, State.RUNNING)

    def start(self, **progress):
        """Run the job. `progress` are fields of its heartbeat, such as `step` and `saved_step`."""
        assert self.is_live, f"job {self.id} is {self.state}"
        self.attempt = Attempt.read(self.attempt.folder)
        if self.attempt.exit_record():  # It was requeued, and each start is an attempt.
            spec = self.attempt.spec
            spec = dataclasses.replace(spec, restart=spec.restart + 1, created=time.time())
            self.attempt = self.xp.claim(spec, after=self.attempt)
        scheduler_log(self.attempt).touch()
        self.attempt.begin(Start(self.id, 0))
        self.attempt.log().touch()
        now = time.time()
        self.attempt.beat(Heartbeat(_WORKER, self.id, [NODE], self.ranks, now, now, **progress))
        self.state, self.reason = State.RUNNING, None
        return self

    def finish(self, history=None):
        """Complete. `history` has an entry for each epoch, as in `[{"valid": {"loss": 1.0}}]`."""
        if history is not None:
            (self.xp.folder / "history.json").write_text(json.dumps(history))
        return self._exit(ExitRecord("completed"), State.COMPLETED)

    def fail(self, reason="exception", message="ValueError: bad"):
        """Fail in a way that the worker could record."""
        record = ExitRecord("failed", reason, message, f"Traceback:\n{message}", rank=0)
        return self._exit(record, State.FAILED)

    def preempt(self, reason="preempted"):
        """Stop and go back into the queue. The next `start` begins a new attempt."""
        return self._exit(ExitRecord("requeued", reason), State.PENDING)

    def kill(self, reason="killed", nodes=()):
        """Die without a record, for a reason that only the scheduler knows, as "node failure"."""
        self._ensure_started()
        self.state, self.reason, self.nodes = State.FAILED, reason, list(nodes)
        return self

    def lose(self):
        """Have the scheduler forget the job. If it was running, its worker is long dead."""
        if self.state == State.RUNNING:
            heartbeat = self.attempt.heartbeat()
            heartbeat.started = heartbeat.heartbeat = time.time() - 3600
            self.attempt.beat(heartbeat)
        self.state = None
        return self

    def cancel(self):
        """Stop at once, as when orch or the scheduler's own command cancels the job."""
        if self.state == State.RUNNING and self.attempt.is_on_record():
            cancellation = self.attempt.cancellation()
            reason = cancellation.reason if cancellation else "interrupted"
            self.attempt.end(ExitRecord("cancelled", reason))
        self.state, self.reason = State.CANCELLED, None
        return self

    def _ensure_started(self):
        if self.state != State.RUNNING:
            self.start()

    def _exit(self, record, state):
        self._ensure_started()
        self.attempt.end(record)
        self.state = state
        return self


class FakeScheduler:
    """The queue of the fake back end. Set its attributes to make it misbehave."""

    def __init__(self):
        self.jobs: list[FakeJob] = []
        """All that were ever submitted, in order."""
        self.submissions: list[JobSpec] = []
        self.on_submit = None
        """Called with each new job. With `FakeJob.finish`, a command that waits can return."""
        self.refusal = None
        """The message with which it refuses submissions."""
        self.limit = None
        """The most live jobs that it takes."""
        self.max_batch_size = 1000
        self.is_down = False
        """Every call fails."""
        self.answers_submissions = True
        """If not, it takes the jobs and the launcher doesn't hear of it."""
        self.place = "fake-cluster"
        self.backend_class = type("FakeBackend", (_FakeBackend,), {"scheduler": self})
        self._ids = itertools.count(1)

    @property
    def live(self):
        return [job for job in self.jobs if job.is_live]

    def job(self, xp):
        """The newest job of an XP, given by its signature, its status or one of its overrides."""
        word = getattr(xp, "sig", xp)
        return [job for job in self.jobs if word == job.sig or word in job.overrides][-1]

    def finish_all(self):
        for job in self.live:
            job.finish()

    def declare(self, **capabilities):
        """Change what the back end declares, as with `requeues_unasked=True`."""
        declared = self.backend_class.capabilities
        self.backend_class.capabilities = dataclasses.replace(declared, **capabilities)

    def require_up(self):
        if self.is_down:
            raise BackendError("The fake scheduler doesn't answer.")

    def queue(self, spec, ranks):
        array = next(self._ids)
        folders = records.read(spec.folder / "manifest.json", JobManifest).attempts[: spec.size]
        jobs = [
            FakeJob(f"{array}_{index}", spec, Attempt.read(Path(folder)), ranks)
            for index, folder in enumerate(folders)
        ]
        self.submissions.append(spec)
        self.jobs += jobs
        if self.on_submit:
            for job in jobs:
                self.on_submit(job)
        return jobs

    def find(self, attempts):
        self.require_up()
        known = {_key(job.attempt): job for job in self.jobs if job.state}
        return [known.get(_key(attempt)) for attempt in attempts]


def _key(attempt):
    return attempt.spec.token, attempt.spec.index


class _FakeBackend(Backend):
    name = "fake"
    capabilities = Capabilities(is_cluster=True)
    scheduler: FakeScheduler

    def place(self):
        return self.scheduler.place

    def max_batch_size(self):
        return self.scheduler.max_batch_size

    def room(self, spec):
        self.scheduler.require_up()
        if self.scheduler.limit is None:
            return spec.size
        return max(0, min(spec.size, self.scheduler.limit - len(self.scheduler.live)))

    def avoiding(self, resources, earlier, suspects):
        return [*earlier, *suspects]

    def submit(self, spec, request):
        if self.room(spec) < spec.size:
            raise SubmitLimit("The fake scheduler's queue is full.")
        if self.scheduler.refusal:
            raise BackendError(self.scheduler.refusal)
        jobs = self.scheduler.queue(spec, self.ranks(spec.resources))
        if not self.scheduler.answers_submissions:
            raise MaybeSubmitted("The fake scheduler didn't answer. Run the command again.")
        return [job.id for job in jobs]

    def states(self, attempts):
        jobs = self.scheduler.find(attempts)
        return [job and Job(job.state, job.reason, job.id, job.nodes) for job in jobs]

    def cancel(self, attempts):
        for job in self.scheduler.find(attempts):
            if job and job.is_live:
                job.cancel()
