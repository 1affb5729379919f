"""Judging orch's account of the XPs of soak_slurm.py against what really happened to them.

That is known from the faults that were made, the workers' journals and Slurm's queue.
"""

import json
import math
import subprocess
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.states.status import Status

CAUSES = {
    ("cancelled", "by request"): {"orch cancel"},
    ("cancelled", "replaced"): {"replacement"},
    ("cancelled", "interrupted"): {"scancel"},
    ("cancelled", None): {"scancel"},
    ("failed", "killed"): {"worker killed", "controller killed", "controller stopped"},
    ("failed", "node failure"): {"node failure", "controller killed"},
    ("failed", "preempted"): {"preemption"},
    ("failed", "no progress"): {"preemption", "requeue"},
}
"""For each final state and reason, the faults of which one must have hit the job."""
RETRIED_UNASKED = ("killed", "node failure", "preempted", "replaced")
RETRYABLE_FAULTS = (
    "worker killed",
    "node failure",
    "preemption",
    "controller killed",
    "controller stopped",
)
MAX_RETRIES = 3
EFFECT_SECONDS = 30
"""A fault explains no end of a job that worked on for longer than this."""


class Job(NamedTuple):
    """A job in Slurm's queue. `x` is the number of its XP."""

    id: str
    state: str
    nodes: list[str]
    partition: str
    x: int
    submission: str
    index: int


@dataclass
class Hit:
    """A fault that has hit an XP by some time."""

    fault: str
    until: float


def x_of(status: Status) -> int:
    """Return the number of an XP, which is its config's `x`."""
    return int(dict(status.delta)["x"])


class Oracle:
    """Collects the faults, and notes each violation once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.hits: dict[int, list[Hit]] = defaultdict(list)
        self.violations: dict[str, None] = {}
        self.final_states: Counter[str] = Counter()
        self.ended: dict[tuple[int, str], float] = {}
        """When orch first said of an XP's submission that it was over."""
        self.x_of_job: dict[str, int] = {}
        self._judged: set[tuple[int, str, str, str | None]] = set()
        self._members: dict[tuple[str, int], int] = {}

    def violated(self, x: int, what: str) -> None:
        line = f"x={x} {what}"
        if line not in self.violations:
            self.violations[line] = None
            print(f"{time.strftime('%T')} VIOLATION: {line}", flush=True)

    def hit(self, x: int, fault: str, seconds: float = math.inf) -> Hit:
        """Note that a fault hits this XP within so many seconds."""
        hit = Hit(fault, time.time() + seconds)
        self.hits[x].append(hit)
        return hit

    def journal(self, x: int) -> list[dict[str, Any]]:
        """Return the events that an XP's workers have written, without an unfinished line."""
        path = self.root / "journal" / str(x)
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def _x_in(self, submission: Path, index: int) -> int:
        if (submission.name, index) not in self._members:
            attempt = json.loads((submission / "manifest.json").read_text())["attempts"][index]
            overrides = json.loads(Path(attempt, "attempt.json").read_text())["overrides"]
            self._members[submission.name, index] = int(
                dict(word.split("=") for word in overrides)["x"]
            )
        return self._members[submission.name, index]

    def queue(self) -> list[Job]:
        """Return the XPs' jobs that Slurm has not finished with. Keepers are left out."""
        command = ["squeue", "--noheader", "--array", "--format=%i|%T|%N|%P|%K|%o"]
        jobs = []
        for line in subprocess.check_output(command, text=True).splitlines():
            job_id, state, nodes, partition, index, script = line.split("|")
            if script.startswith(str(self.root / "outputs" / "submissions")):
                submission = next(
                    folder for folder in Path(script).parents if folder.parent.name == "submissions"
                )
                member = int(index.replace("N/A", "0"))
                x = self.x_of_job[job_id] = self._x_in(submission, member)
                jobs.append(
                    Job(job_id, state, _node_names(nodes), partition, x, submission.name, member)
                )
        return jobs

    def _submitted(self, submission: str, otherwise: float) -> float:
        manifest = self.root / "outputs" / "submissions" / submission / "manifest.json"
        return manifest.stat().st_mtime if manifest.exists() else otherwise

    def _is_in_its_tail(self, job: Job) -> bool:
        """Whether a job's worker has ended, so that the job may submit its successor."""
        submission = self.root / "outputs" / "submissions" / job.submission
        return any(submission.glob(f"{job.index}.*.over"))

    def check_queue(self, jobs: list[Job]) -> None:
        """Check that no XP has two jobs, but for those that a killed controller revived."""
        by_xp = defaultdict(list)
        for job in jobs:
            if job.state == "COMPLETING" or self._is_in_its_tail(job):
                continue
            crashed = max(
                (hit.until for hit in self.hits[job.x] if hit.fault == "controller killed"),
                default=0,
            )
            if self._submitted(job.submission, math.inf) > crashed:
                by_xp[job.x].append(job.id)
        for x, job_ids in by_xp.items():
            if len(job_ids) > 1:
                self.violated(x, f"has several jobs at once: {job_ids}")

    def check_final_state(self, status: Status) -> None:
        """Judge a state that orch shows as final."""
        x, spec, state = x_of(status), status.attempt.spec, str(status.state)
        key = (x, spec.token, state, status.reason)
        if key in self._judged:
            return
        self._judged.add(key)
        self.ended.setdefault((x, spec.token), time.time())
        shown = state + (f" ({status.reason})" if status.reason else "")
        self.final_states[shown] += 1
        lines = [line for line in self.journal(x) if line["submission"] == spec.token]
        events = {line["event"] for line in lines}
        begun = self._submitted(spec.token, spec.created)
        earliest = max([begun, *(line["time"] - EFFECT_SECONDS for line in lines)])
        faults = {hit.fault for hit in self.hits[x] if hit.until >= earliest}
        if state == "completed":
            is_true = "finished" in events
        elif status.reason == "exception":
            is_true = "raised" in events
        elif status.reason == "killed" and "SIGTERM" in (status.message or ""):
            # The signal came before its worker had a handler.
            is_true = bool(faults & {"preemption", "requeue"})
        else:
            is_true = bool(faults & CAUSES.get((state, status.reason), set()))
        if not is_true:
            facts = f"its events are {sorted(events)} and its faults {sorted(faults)}"
            self.violated(
                x,
                f"is shown as {shown} in {status.attempt.folder}, job {status.job_id}, but {facts}",
            )

    def has_used_its_retries(self, x: int) -> bool:
        """Whether so many faults hit the XP since its last save that orch may give up."""
        saved = max(
            (line["time"] for line in self.journal(x) if line["event"] == "saved"), default=0
        )
        return (
            sum(hit.until >= saved and hit.fault in RETRYABLE_FAULTS for hit in self.hits[x])
            > MAX_RETRIES
        )

    def _may_have_been_revived(self, x: int, ended: float) -> bool:
        """Whether a killed controller may have forgotten that a job had ended."""
        return any(
            hit.fault == "controller killed" and abs(hit.until - ended) < EFFECT_SECONDS
            for hit in self.hits[x]
        )

    def check_journal(self, x: int) -> None:
        """Check that an XP never ran twice at once, ran after its end, or lost a save."""
        worker, saved = None, 0
        began: dict[int, float] = {}
        for line in self.journal(x):
            event, step = line["event"], line["step"]
            if event == "overlapped" or (event == "saved" and line["pid"] != worker):
                self.violated(x, f"ran twice at once, in process {line['pid']} and another")
            ended = self.ended.get((x, line["submission"]), math.inf)
            is_new_start = began.setdefault(line["pid"], line["time"]) > ended
            if line["time"] > ended and not (
                is_new_start and self._may_have_been_revived(x, ended)
            ):
                self.violated(
                    x, f"went on in submission {line['submission']}, which orch had shown as over"
                )
            if event == "resumed":
                worker = line["pid"]
                if step not in (saved, saved + 1):  # A kill can come between a save and its line.
                    self.violated(x, f"resumed from step {step}, after it had saved step {saved}")
            if event in ("resumed", "saved"):
                saved = step


def _node_names(nodes: str) -> list[str]:
    """Expand `node3`, `node[1-2]` or `node[1,4]`. No job has more than two nodes."""
    return [f"node{digit}" for digit in nodes if digit.isdigit()]
