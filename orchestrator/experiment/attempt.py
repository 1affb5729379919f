"""An attempt: one execution of an XP, and the records in its numbered folder.

Creating `attempt.json` under the next number is the claim: of several launchers, one succeeds. An
attempt that is not the newest of its kind is superseded, and its worker stops once it sees so.
"""

import dataclasses
import json
import stat
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypedDict

from ..errors import RecordError
from ..util import processes, records
from ..util.processes import Process
from . import files, history
from .edges import Edge
from .entries import Entry, entry_for
from .reasons import Policy, Reason, policy_of
from .state import EXIT_STATES, State

TRAIN = "train"
EVAL, PREDICT, EXPORT = "eval", "predict", "export"
HEARTBEAT_SECONDS = 10.0
SILENT_AFTER_SECONDS = 180.0
"""After so long without a heartbeat, a worker that can't be asked about counts as dead."""
KILL_AFTER_SECONDS = 300.0
"""The time that a cancelled job has to save and stop, where no scheduler sets that."""


class Variable(TypedDict):
    """Digests of an environment variable's value, and of the default that the config gives it."""

    value: str | None
    default: str | None


@dataclass
class AttemptSpec:
    """What an attempt is to run, and where. Written by the launcher."""

    FORMAT = 3

    kind: str
    """TRAIN, the name of a single stage, or a mode with the hash of its request."""
    backend: str
    place: str
    """Which scheduler or queue of that back end: a cluster's name, or a host's."""
    token: str
    """Names the submission. Job ids come round again, tokens don't."""
    index: int
    """Its place in that submission's array."""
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
    """The XP was cleared for this attempt, so a mirror must not bring its checkpoints back."""
    accepted_drift: dict[str, Any] = field(default_factory=dict)
    snapshot: str | None = None
    """The id of the code snapshot that the job runs. None runs the project as it is."""
    provenance: str | None = None
    """The id of the record of the commit, the diff and the package versions."""
    kept: list[str] = field(default_factory=list)
    """The keys that have drifted, and that `--on-drift keep` holds at their frozen values."""
    choices: dict[str, Any] = field(default_factory=dict)
    """The option that the config has of each group."""
    excluded: dict[str, Any] | None = None
    """The part of `config` outside the signature, by dotted key, so that queries parse no YAML."""
    avoided: list[str] = field(default_factory=list)
    """Nodes that the job was kept off, since an earlier attempt failed there."""
    task: dict[str, Any] | None = None
    """What an attempt of `orch eval`, `predict` or `export` is to do."""
    code_copy: str | None = None
    """If the project runs as it is, the id of a snapshot that keeps that code for later."""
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
    primary_config: str | None = None
    """The primary config file, relative to the project. Code from version 0.1 has none."""
    needs_hydra: bool = False
    """Whether the job has to compose, for the config's types or for `hydra` settings."""
    hydra_settings: dict[str, str] | None = None
    """As `Composed.hydra_settings`."""
    array: int | None = None
    """The number of the grid's `job_array()` block that declared it."""
    grid: str | None = None
    """The name of the record of the grid that submitted it, if one did."""
    parents: list[Edge] = field(default_factory=list)
    """What must be ready before it starts."""

    @property
    def needed_sigs(self) -> list[str]:
        """The parents that must have completed, and stay so for as long as it runs."""
        return [edge["source"] for edge in self.parents if edge["key"] is None]

    @property
    def code(self) -> str | None:
        """The id of the snapshot that has this attempt's code."""
        return self.snapshot or self.code_copy

    @property
    def requeues(self) -> int:
        """How often it was requeued. Negative while one of `slurm.dependents` can take over."""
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
    """Ties an attempt to one job, should its script be submitted twice. Written by a rank."""

    FORMAT = 2

    job_id: str | None
    log_offset: int
    """Where this start's part of the job's own output begins."""
    launch: str | None = None
    """Tells apart two starts of one job that the scheduler counts as one."""


@dataclass
class Heartbeat:
    """How an attempt is doing. Rank 0 rewrites it as it goes."""

    FORMAT = 2

    process: Process
    job_id: str | None
    hosts: list[str]
    ranks: int
    started: float
    heartbeat: float
    """The stored name of `written_at`."""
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

    @property
    def written_at(self) -> float:
        """When the worker last gave a sign of life."""
        return self.heartbeat

    @property
    def age_seconds(self) -> float:
        return time.time() - self.written_at

    def is_beating(self) -> bool:
        """Whether the worker lives. For one on another host, whether it has written lately."""
        is_alive = processes.is_alive(self.process)
        return self.age_seconds < 6 * HEARTBEAT_SECONDS if is_alive is None else is_alive


class SpecStamp(TypedDict):
    """What a table needs of an attempt's spec, and the checksum of the file that it is from."""

    crc32: int
    token: str
    created: float


def stamp_of(folder: Path) -> SpecStamp | None:
    """Return the stamp of the spec in an attempt's folder, or None if that can't be read."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        text = records.read_bytes(folder / files.SPEC)
        spec = json.loads(text)
        return SpecStamp(crc32=zlib.crc32(text), token=spec["token"], created=spec["created"])
    return None


def is_current(stamp: SpecStamp, folder: Path | str) -> bool:
    """Whether the spec in an attempt's folder is still the one that a stamp was taken of."""
    try:
        return zlib.crc32(records.read_bytes(f"{folder}/{files.SPEC}")) == stamp["crc32"]
    except OSError:
        return False


@dataclass
class ExitRecord:
    """Why an attempt ended. The first to write it wins, so it names the first rank that failed."""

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
    """Once completed: a digest of the XP's record of inputs, which spares a table reading that."""
    spec: SpecStamp | None = field(default=None, repr=False, compare=False)
    """Once completed: spares a table parsing the spec, with its whole config."""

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
        """Whether the job stays ended, even if the scheduler starts it again by itself."""
        return self.state in (State.COMPLETED, State.UNSUBMITTED) or self.policy.is_final


def as_shown(state: State, reason: Reason | None) -> tuple[State, Reason | None]:
    """Return a stored state and reason as users see them, with pruning as a state of its own."""
    is_pruned = state is State.CANCELLED and reason is Reason.PRUNED
    return (State.PRUNED, None) if is_pruned else (state, reason)


def has_completed(attempt_folder: Path) -> bool:
    """Whether the attempt in a folder is known to have completed."""
    with suppress(RecordError):
        exit_record = files.read(attempt_folder, files.EXIT_RECORD, ExitRecord)
        return exit_record is not None and exit_record.state == State.COMPLETED
    return False


@dataclass
class Cancellation:
    """A request that an attempt stop."""

    reason: Reason
    time: float = field(default_factory=time.time)

    def __post_init__(self) -> None:
        self.reason = Reason(self.reason)


def mode_of(kind: str) -> str | None:
    """Return the mode of a kind such as `eval.1a2b`, or None. No solver's stage has a dot."""
    mode, dot, _ = kind.partition(".")
    return mode if dot else None


def folder_name(kind: str, number: int) -> str:
    """Return the name of an attempt's folder: `3` for training, and else as in `generate-3`."""
    return str(number) if kind == TRAIN else f"{kind}-{number}"


@dataclass
class Attempt:
    """One execution of an XP. Its methods read and write its records as they are now.

    A method that reads returns None for a missing record, and raises `RecordError` for a damaged.
    """

    folder: Path
    number: int
    spec: AttemptSpec

    @classmethod
    def read(cls, folder: Path) -> "Attempt | None":
        spec = files.read(folder, files.SPEC, AttemptSpec)
        return cls(folder, int(folder.name.rpartition("-")[2]), spec) if spec else None

    @property
    def xp_folder(self) -> Path:
        return self.folder.parent.parent

    @property
    def _spec_path(self) -> Path:
        return self.folder / files.SPEC

    @property
    def _next_folder(self) -> Path:
        return self.folder.with_name(folder_name(self.spec.kind, self.number + 1))

    def config(self) -> dict[Any, Any]:
        """Parse the whole config that the attempt was given."""
        from .frozen_config import parse_config  # Shell completion has no use for PyYAML.

        config = parse_config(self.spec.config)
        if config is None:
            raise RecordError(f"{self._spec_path} can't be read: its config is not a YAML mapping")
        return config

    def log(self, rank: int = 0) -> Path:
        return self.folder / f"rank{rank}.log"

    @property
    def stacks(self) -> Path:
        """Where every rank dumps its stack when the attempt hangs. Empty otherwise."""
        return self.folder / files.STACKS

    def has_hung(self) -> bool:
        status = records.current_stat(self.stacks)
        return status is not None and status.st_size > 0

    # The claim.

    def record_job(self, job_id: str) -> bool:
        """Store the job's id. False, with nothing written, if another job has the claim."""
        self.spec = dataclasses.replace(self.spec, job_id=job_id)
        if self.is_superseded():
            with suppress(RecordError):  # A job can be requeued before its launcher gets this far.
                successor = Attempt.read(self._next_folder)
                return successor is not None and successor.spec.token == self.spec.token
            return False
        try:
            records.write(self._spec_path, self.spec)
        except FileNotFoundError:
            return False
        return True

    def is_superseded(self) -> bool:
        """Whether a later attempt holds the claim, or the XP was cleared."""
        successor = self._next_folder
        # A listing is never older than its call, and spares the usual answer a second look.
        is_listed = successor.name in records.names_in(successor.parent)
        if is_listed and records.exists(successor / files.SPEC):
            return True
        try:
            return not self.is_on_record()
        except RecordError:
            return False

    def is_on_record(self) -> bool:
        """Whether the folder still holds this attempt. It doesn't once the XP has been cleared."""
        stored = Attempt.read(self.folder)
        return stored is not None and stored.spec.token == self.spec.token

    # The run.

    def start(self) -> Start | None:
        return files.read(self.folder, files.START, Start)

    def begin(self, start: Start) -> Start:
        """Record this start unless another came first, and return the first."""
        if records.create(self.folder / files.START, start):
            return start
        return self.start() or start

    def heartbeat(self) -> Heartbeat | None:
        return files.read(self.folder, files.HEARTBEAT, Heartbeat)

    def peek_heartbeat(self) -> Heartbeat | None:
        """Return the heartbeat, unless this host has cached that there is none."""
        return files.peek(self.folder, files.HEARTBEAT, Heartbeat)

    def has_heartbeat(self) -> bool:
        """Whether a worker has ever run it, even if what it wrote is damaged."""
        return records.exists(self.folder / files.HEARTBEAT)

    def beat(self, heartbeat: Heartbeat) -> None:
        records.write(self.folder / files.HEARTBEAT, heartbeat)

    def exit_record(self) -> ExitRecord | None:
        return files.read(self.folder, files.EXIT_RECORD, ExitRecord)

    def peek_exit_record(self) -> ExitRecord | None:
        """Return the exit record, unless this host has cached that there is none."""
        return files.peek(self.folder, files.EXIT_RECORD, ExitRecord)

    def has_exit_record(self) -> bool:
        """Whether it has ended, even if the record of how is damaged."""
        return records.exists(self.folder / files.EXIT_RECORD)

    def end(self, exit_record: ExitRecord) -> bool:
        """Record how the attempt ended. False if that was already known."""
        if exit_record.state == State.COMPLETED:
            exit_record = dataclasses.replace(exit_record, spec=stamp_of(self.folder))
        is_first = records.create(self.folder / files.EXIT_RECORD, exit_record)
        if is_first and self.spec.kind == TRAIN:
            history.write_summary(self.xp_folder)
        return is_first

    def was_submitted(self) -> bool:
        """Whether it may have had a job."""
        exit_record = self.exit_record()
        return exit_record is None or exit_record.state != State.UNSUBMITTED

    # Cancelling.

    def request_cancel(self, reason: Reason) -> None:
        records.write(self.folder / files.CANCELLATION, Cancellation(reason))

    def request_pruning(self) -> None:
        """Request that the attempt stop as pruned, unless it has been cancelled."""
        records.create(self.folder / files.CANCELLATION, Cancellation(Reason.PRUNED))

    def mark_cancelled(self) -> None:
        """Request a cancellation on a full disk, by a sticky bit, which takes no block or inode."""
        self._spec_path.chmod(self._spec_path.stat().st_mode | stat.S_ISVTX)

    def _marked_cancellation(self) -> Cancellation | None:
        with suppress(OSError):
            status = records.current_stat(self._spec_path)
            if status and status.st_mode & stat.S_ISVTX:
                return Cancellation(Reason.BY_REQUEST, status.st_ctime)
        return None

    def cancellation(self) -> Cancellation | None:
        requested = files.read(self.folder, files.CANCELLATION, Cancellation)
        return requested or self._marked_cancellation()

    def is_cancelled(self) -> bool:
        is_requested = records.exists(self.folder / files.CANCELLATION)
        return is_requested or self._marked_cancellation() is not None

    def is_overdue(self) -> bool:
        """Whether it was cancelled so long ago that it can't still be saving."""
        with suppress(RecordError):
            if cancellation := self.cancellation():
                return time.time() - cancellation.time > KILL_AFTER_SECONDS
        return False


def last_progress(newest_first: Iterable[Heartbeat | None]) -> Heartbeat | None:
    """Return the first of some attempts' heartbeats that tells of a step or a result."""
    for heartbeat in newest_first:
        if heartbeat and (heartbeat.step is not None or heartbeat.result):
            return heartbeat
    return None
