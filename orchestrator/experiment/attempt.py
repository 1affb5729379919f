"""An attempt: one execution of an XP, in a numbered folder of its own.

Creating `attempt.json` under the next number is the claim: of several launchers, one succeeds. An attempt that is
not the newest of its kind has been superseded, and its worker stops as soon as it sees so.
"""

import dataclasses
import stat
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from ..errors import RecordError
from ..util import processes, records
from ..util.processes import Process
from .entries import Entry, entry_for
from .reasons import Policy, Reason, policy_of
from .state import EXIT_STATES, State

TRAIN = "train"
EVAL, PREDICT, EXPORT = "eval", "predict", "export"
HEARTBEAT_SECONDS = 10.0
SILENT_AFTER_SECONDS = 180.0
"""Without a heartbeat for this long, a worker that can't be asked about otherwise counts as dead."""
KILL_AFTER_SECONDS = 300.0
"""What a cancelled job has to save and stop in, where no scheduler sets that."""


class Variable(TypedDict):
    """Digests of an environment variable's value, and of the default that the config gives it."""

    value: str | None
    default: str | None


@dataclass
class AttemptSpec:
    """What was asked for. Written by the launcher."""

    FORMAT = 2

    kind: str
    backend: str
    place: str
    """Which scheduler or queue of that back end: a cluster's name, or a host's."""
    token: str
    """Names the submission. Job ids come round again, tokens don't."""
    index: int
    config: str
    """The whole config, as unresolved YAML."""
    overrides: list[str]
    project: str
    launcher: Process
    uid: int
    main: str | None = None
    imports: list[str] = field(default_factory=list)
    paths: dict[str, str] = field(default_factory=dict)
    scratch: str | None = None
    resources: dict[str, Any] = field(default_factory=dict)
    created: float = field(default_factory=time.time)
    job_id: str | None = None
    restart: int = 0
    """How many times the scheduler had started this job before."""
    rendezvous: str | None = None
    """Where the ranks of an `orch run` on several machines meet."""
    cleared: bool = False
    """The XP was cleared for this attempt, so a remote copy of its checkpoints must not bring it back."""
    accepted_drift: dict[str, Any] = field(default_factory=dict)
    snapshot: str | None = None
    """The id of the code snapshot that the job runs. None runs the project as it is."""
    provenance: str | None = None
    """The id of the record of the commit, the diff and the package versions."""
    kept: list[str] = field(default_factory=list)
    """The keys that have drifted, and that `--on-drift keep` holds at their frozen values."""
    choices: dict[str, Any] = field(default_factory=dict)
    """The option that the config has of each group."""
    avoided: list[str] = field(default_factory=list)
    """Nodes that the job was kept off, since an earlier attempt failed there."""
    task: dict[str, Any] | None = None
    """What an attempt of `orch eval`, `predict` or `export` is to do."""
    code_copy: str | None = None
    """For an attempt that runs the project as it is, the id of a snapshot that keeps that code for later."""
    store: str | None = None
    """The XP folder that it was claimed in. A copy of that folder has no say over its job."""
    data_keys: list[str] = field(default_factory=list)
    """The keys of `[tool.orch] inputs`."""
    variables: dict[str, Variable] = field(default_factory=dict)
    """The variables that the frozen config reads, as its launcher had them."""
    config_files: list[str] | None = None
    """The config folder and its fingerprint, if its files give just the frozen config."""
    may_change: list[str] = field(default_factory=list)
    """The kinds of input that the user has asked for anew, although the XP has saved work."""
    changed_defaults: list[str] = field(default_factory=list)
    """How its defaults differ from those of the attempt before, in words."""

    @property
    def code(self) -> str | None:
        """The id of the snapshot that has this attempt's code."""
        return self.snapshot or self.code_copy

    @property
    def requeues(self) -> int:
        """Negative while one of `slurm.dependents` is still there to take over."""
        return self.restart - self.resources.get("dependents", 0)

    @property
    def entry(self) -> Entry:
        """How this attempt runs the user's code."""
        return entry_for(self.main, has_task=bool(self.task))

    @property
    def own_overrides(self) -> list[str]:
        """The overrides that belong to the XP, and not just to this attempt."""
        return self.entry.own_overrides(self.overrides)


@dataclass
class Start:
    """Written by the first rank to start. It ties the attempt to one job, should its script be submitted twice."""

    FORMAT = 2

    job_id: str | None
    log_offset: int
    """Where this start's part of the job's own output begins."""
    launch: str | None = None
    """Tells apart two starts of one job that the scheduler counts as one."""


@dataclass
class Heartbeat:
    """How the attempt is doing. Rewritten by rank 0 as it goes."""

    FORMAT = 2

    process: Process
    job_id: str | None
    hosts: list[str]
    ranks: int
    started: float
    heartbeat: float
    step: int | None = None
    first_step: int | None = None
    saved_step: int | None = None
    total_steps: int | None = None
    epochs: int | None = None
    best: dict[str, Any] | None = None
    loaded: dict[str, Any] | None = None
    result: dict[str, Any] | None = None
    gpus: int | None = None
    """How many it was given, where only the job can tell."""
    sources: dict[str, dict[str, str]] | None = None
    """For each stage, the split and the weights that its latest result is of."""

    def is_beating(self) -> bool:
        alive = processes.is_alive(self.process)
        return time.time() - self.heartbeat < 6 * HEARTBEAT_SECONDS if alive is None else alive


@dataclass
class ExitRecord:
    """Why the attempt ended. The first to write it wins, so it names the first rank that failed."""

    FORMAT = 2

    state: State
    """One of `EXIT_STATES`."""
    reason: Reason | None = None
    message: str | None = None
    traceback: str | None = None
    rank: int | None = None
    time: float = field(default_factory=time.time)
    nodes: list[str] = field(default_factory=list)
    """After a node failure: the node, or all those that it may have been."""
    inputs: str | None = None
    """Once completed: a digest of the XP's record of inputs, which spares a table reading that of each XP."""

    def __post_init__(self) -> None:
        if self.state not in EXIT_STATES:
            raise ValueError(f"{self.state!r} is not a state")
        self.state = State(self.state)
        self.reason = self.reason and Reason(self.reason)

    @property
    def policy(self) -> Policy:
        return policy_of(self.reason)

    @property
    def is_final(self) -> bool:
        """Whether a job that ended so stays ended, even if the scheduler starts it again by itself."""
        return self.state in (State.COMPLETED, State.UNSUBMITTED) or self.policy.is_final


@dataclass
class Cancellation:
    reason: Reason
    time: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        self.reason = Reason(self.reason)


def mode_of(kind: str) -> str | None:
    """A mode's kind is its name and the hash of its request, with a dot, which no stage of a solver can have."""
    mode, dot, _ = kind.partition(".")
    return mode if dot else None


def folder_name(kind: str, number: int) -> str:
    return str(number) if kind == TRAIN else f"{kind}-{number}"


@dataclass
class Attempt:
    folder: Path
    number: int
    spec: AttemptSpec

    @classmethod
    def read(cls, folder: Path) -> "Attempt | None":
        spec = records.read(folder / "attempt.json", AttemptSpec)
        return cls(folder, int(folder.name.rpartition("-")[2]), spec) if spec else None

    @property
    def xp_folder(self) -> Path:
        return self.folder.parent.parent

    def log(self, rank: int = 0) -> Path:
        return self.folder / f"rank{rank}.log"

    @property
    def stacks(self) -> Path:
        """Where every rank dumps its stack when the attempt hangs. Empty otherwise."""
        return self.folder / "stacks.txt"

    def has_hung(self) -> bool:
        found = records.current_stat(self.stacks)
        return found is not None and found.st_size > 0

    def record_job(self, job_id: str) -> bool:
        """False, with nothing written, if the claim has passed to another job."""
        self.spec = dataclasses.replace(self.spec, job_id=job_id)
        if self.is_superseded():
            with suppress(RecordError):  # A job can be requeued before its launcher gets this far.
                later = Attempt.read(
                    self.folder.with_name(folder_name(self.spec.kind, self.number + 1))
                )
                return later is not None and later.spec.token == self.spec.token
            return False
        try:
            records.write(self.folder / "attempt.json", self.spec)
        except FileNotFoundError:
            return False
        return True

    def start(self) -> Start | None:
        return records.read(self.folder / "start.json", Start)

    def begin(self, start: Start) -> Start:
        """Record this start unless another came first. Returns the first."""
        return start if records.create(self.folder / "start.json", start) else self.start() or start

    def heartbeat(self, trust_cache: bool = False) -> Heartbeat | None:
        return records.read(self.folder / "pulse.json", Heartbeat, trust_cache)

    def beat(self, heartbeat: Heartbeat) -> None:
        records.write(self.folder / "pulse.json", heartbeat)

    def exit_record(self) -> ExitRecord | None:
        return records.read(self.folder / "ending.json", ExitRecord)

    def end(self, exit_record: ExitRecord) -> bool:
        """Record how the attempt ended, unless that is already known."""
        return records.create(self.folder / "ending.json", exit_record)

    def cancellation(self) -> Cancellation | None:
        return (
            records.read(self.folder / "cancel.json", Cancellation) or self._marked_cancellation()
        )

    def _marked_cancellation(self) -> Cancellation | None:
        with suppress(OSError):
            found = records.current_stat(self.folder / "attempt.json")
            if found and found.st_mode & stat.S_ISVTX:
                return Cancellation(Reason.BY_REQUEST, found.st_ctime)
        return None

    def is_cancelled(self) -> bool:
        return (
            records.exists(self.folder / "cancel.json") or self._marked_cancellation() is not None
        )

    def is_overdue(self) -> bool:
        """It was cancelled so long ago that it can't still be saving."""
        with suppress(RecordError):
            return (
                asked := self.cancellation()
            ) is not None and time.time() - asked.time > KILL_AFTER_SECONDS
        return False

    def request_cancel(self, reason: Reason) -> None:
        records.write(self.folder / "cancel.json", Cancellation(reason))

    def mark_cancelled(self) -> None:
        """Stand in for `request_cancel` on a full disk: the sticky bit of attempt.json takes no block and no inode."""
        path = self.folder / "attempt.json"
        path.chmod(path.stat().st_mode | stat.S_ISVTX)

    def was_submitted(self) -> bool:
        """False if it is known never to have had a job."""
        exit_record = self.exit_record()
        return exit_record is None or exit_record.state != State.UNSUBMITTED

    def is_superseded(self) -> bool:
        """Whether a later attempt holds the claim, or the XP was cleared."""
        later = self.folder.with_name(folder_name(self.spec.kind, self.number + 1))
        # A listing is never older than its call, and spares the usual answer a second look.
        if later.name in records.names_in(later.parent) and records.exists(later / "attempt.json"):
            return True
        try:
            return not self.is_on_record()
        except RecordError:
            return False

    def is_on_record(self) -> bool:
        """False once the XP has been cleared."""
        stored = Attempt.read(self.folder)
        return stored is not None and stored.spec.token == self.spec.token
