"""Applying the plan to real XPs: which are submitted, with what code, and away from which nodes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ..backends.base import Backend
from ..backends.job_spec import JobSpec
from ..backends.registry import capabilities_of
from ..config.overrides import excluded_by
from ..config.resources import Resources
from ..errors import RecordError
from ..experiment.attempt import TRAIN, Attempt, AttemptSpec
from ..experiment.config import Config, to_yaml
from ..experiment.edges import with_real_paths
from ..experiment.owners import is_callers, other_owner_of_job
from ..experiment.reasons import Reason
from ..experiment.retries import count_recent_failures
from ..experiment.state import State
from ..experiment.store import Store
from ..experiment.task import Task
from ..project.paths import data_path
from ..project.project import Project
from ..states.status import Status
from ..util import records
from .claims import claim, create_xp
from .leftovers import takes_place_of_stranded
from .options import Rules
from .plan import Action, ObservedXP, decide
from .resuming import CodeVersion, Resumption
from .wanted import Places, WantedMode, WantedXP


class Order(ABC):
    """An XP to submit, after the attempt that `status` shows."""

    status: Status
    action: Action
    avoided: list[str]
    hold: Reason | None = None
    """Why it is only put on record for now, if its parent isn't ready."""

    @property
    def was_held_back(self) -> bool:
        return self.status.reason is Reason.SUBMIT_LIMIT

    @property
    @abstractmethod
    def resources(self) -> Resources: ...

    @property
    def array(self) -> int | None:
        """The number of the grid's `job_array()` block that it belongs to."""
        return None

    @property
    def snapshot(self) -> str | None:
        """The id of the code that it runs, as far as that is known."""
        return self.status.attempt.spec.snapshot if self.status.attempt else None

    @abstractmethod
    def paths_used(self, project: Project) -> list[Path]:
        """Return the data, parents, mirror and outputs that the attempt is known to use."""

    @abstractmethod
    def close_submission(self, spec: JobSpec) -> None:
        """Close a submission's folder to those who may not read the XP's settings."""

    @abstractmethod
    def create_xp(self, project: Project) -> None:
        """Make the XP's folder, if it has none."""

    @abstractmethod
    def claim(self, project: Project, backend: Backend, token: str, index: int) -> Attempt | None:
        """Claim the XP's next attempt. None if another launcher was first."""

    @abstractmethod
    def note_damage(self, error: RecordError) -> None:
        """Take note that the XP can't be submitted, since one of its records can't be read."""

    @abstractmethod
    def is_on_record(self, backend: Backend) -> bool:
        """Whether the XP's newest attempt would run just what this order asks for."""


def paths_used(project: Project, config: Config, task: Task | None) -> list[Path]:
    """Return the paths that an attempt with this config and this task is known to use."""
    from ..worker.data_log import paths_in  # The worker's modules are slow to import.

    keys = ["datasource", *project.inputs, "continue_from", "resume_from", "checkpoint.remote"]
    paths = [*project.profile.paths]
    paths += [path for key in keys for path in paths_in(config, key)]
    if task:
        paths += filter(None, [task.source, task.output, *task.files])
    paths = with_real_paths(paths, project.store.folder)
    return [data_path(path, project.root, project.profile.paths) for path in paths]


@dataclass
class SubmitOrder(Order):
    """An order for an XP that has just been composed."""

    wanted: WantedXP
    status: Status
    action: Action = Action.SUBMIT
    code: CodeVersion | None = None
    """None for the project's present code."""
    avoided: list[str] = field(default_factory=list)
    accepts_drift: bool = False
    grid: str | None = None
    """The name of the record of the grid that wants it."""

    @property
    def resources(self) -> Resources:
        return self.wanted.resources

    @property
    def array(self) -> int | None:
        return self.wanted.array

    @property
    def snapshot(self) -> str | None:
        return self.code.snapshot if self.code else None

    @property
    def has_own_code(self) -> bool:
        """Whether it runs the snapshot that its last attempt had."""
        earlier = self.status.attempt.spec.snapshot if self.status.attempt else None
        return earlier is not None and self.code is not None and self.code.snapshot == earlier

    def paths_used(self, project: Project) -> list[Path]:
        task = self.wanted.task if isinstance(self.wanted, WantedMode) else None
        return paths_used(project, self.wanted.composed.config, task)

    def close_submission(self, spec: JobSpec) -> None:
        if self.wanted.privacy:
            self.wanted.privacy.close_submission(spec.folder, spec.resources)

    def create_xp(self, project: Project) -> None:
        create_xp(project, self.wanted)

    def claim(self, project: Project, backend: Backend, token: str, index: int) -> Attempt | None:
        return claim(
            project,
            self.wanted,
            self.status.attempt,
            backend,
            token,
            index=index,
            code=self.code,
            accept_drift=self.accepts_drift,
            avoided=self.avoided,
            grid=self.grid,
        )

    def note_damage(self, error: RecordError) -> None:
        self.wanted.damage = str(error)

    def is_on_record(self, backend: Backend) -> bool:
        attempt = self.status.attempt
        if not (attempt and self.code and backend.was_sent(attempt)):
            return False
        spec = attempt.spec
        return (
            not other_owner_of_job(attempt)
            and spec.grid == self.grid
            and spec.parents == list(self.wanted.parents)
            and spec.snapshot == self.code.snapshot
            and spec.resources == records.as_stored(self.resources)
            and spec.config == to_yaml(self.wanted.composed.config)
        )


def hold_for_places(orders: Iterable[SubmitOrder]) -> None:
    """Hold back the trials for which their search has no place, as after a `--retry` of many."""
    taken = Counter[Places]()
    for order in orders:
        places = order.wanted.places
        if places and order.action is not Action.REPLACE:
            taken[places] += 1
            if taken[places] > places.free:
                order.hold = Reason.WAITING_FOR_PLACE


def recent_failures(status: Status) -> int | None:
    if not (status.attempt and status.reason and status.reason.is_retryable):
        return None
    if not capabilities_of(status.attempt.spec).runs_worker:
        return None  # A job of Dora's may have failed years ago, and Dora would leave it too.
    with suppress(RecordError):
        return count_recent_failures(status.attempts_of_kind)
    return None


def _has_only_looked(wanted: WantedXP, status: Status) -> bool:
    """Whether the last job left no result, and this command drops or turns one of its switches."""
    if status.reason is not Reason.NO_RESULT or status.attempt is None:
        return False
    spec, now = status.attempt.spec, wanted.excluded_overrides
    return any(
        key not in now or (isinstance(value, bool) and now[key] != value)
        for key, value in excluded_by(spec.overrides, spec.excluded or {}).items()
    )


def _observed(wanted: WantedXP, status: Status) -> ObservedXP:
    is_accepted = wanted.resumption is not None and wanted.resumption.accepts_drift
    return ObservedXP(
        status.state,
        status.reason,
        recent_failures=recent_failures(status),
        has_drifted=is_accepted or (bool(wanted.drift) and not wanted.keeps_drift),
        is_obstructed=bool(wanted.obstacles),
        has_only_looked=_has_only_looked(wanted, status),
        stays_pruned=wanted.stays_pruned,
    )


def intrudes(action: Action, status: Status) -> bool:
    """Whether the action would retry another user's XP unasked, or replace their result."""
    needs_ownership = action is Action.RECOVER or status.state is State.COMPLETED
    return needs_ownership and status.kind == TRAIN and not is_callers(status.xp)


def _suspect_nodes(status: Status) -> list[str]:
    """Return the node that made the job fail, or all its nodes if none can be singled out."""
    if status.state is not State.FAILED or not status.policy.blames_node:
        return []
    if status.derived and status.derived.nodes:
        return status.derived.nodes
    with suppress(RecordError):
        if status.attempt and (heartbeat := status.attempt.heartbeat()):
            return heartbeat.hosts
    return []


@dataclass
class NodeAvoider:
    """Tells which nodes to keep jobs off, without asking the scheduler once for each XP."""

    backend: Backend
    _answers: dict[str, list[str]] = field(default_factory=dict)

    def nodes_for(self, order: Order, earlier: AttemptSpec) -> list[str]:
        carries_on = order.action is Action.RECOVER or order.status.is_waiting
        avoided_before = earlier.avoided if carries_on else []
        suspects = _suspect_nodes(order.status)
        if not (avoided_before or suspects):
            return []
        question = (order.resources, avoided_before, suspects)
        if repr(question) not in self._answers:
            self._answers[repr(question)] = self.backend.avoiding(*question)
        return self._answers[repr(question)]


@dataclass
class OrderMaker:
    """Makes the orders of one round of submissions."""

    store: Store
    backend: Backend
    rules: Rules

    def make(self, xps: Iterable[tuple[WantedXP, Status]]) -> list[SubmitOrder]:
        """Return an order for each XP that the plan doesn't leave alone."""
        orders: dict[tuple[str, str], SubmitOrder] = {}
        avoider = NodeAvoider(self.backend)
        for wanted, status in xps:
            if wanted.damage or wanted.key in orders:
                continue
            action = decide(_observed(wanted, status), self.rules)
            if action is Action.LEAVE or intrudes(action, status):
                continue
            order = orders[wanted.key] = SubmitOrder(wanted, status, action)
            if status.attempt:
                earlier = status.attempt.spec
                if wanted.resumption is None and self._repeats_code(order, earlier):
                    wanted.resumption = Resumption(CodeVersion.of(earlier))
                order.avoided = avoider.nodes_for(order, earlier)
            order.code, order.accepts_drift = wanted.code, self.rules.accepts_drift
        return list(orders.values())

    def _repeats_code(self, order: SubmitOrder, earlier: AttemptSpec) -> bool:
        """Whether the job only takes the place of the last one, and so runs that one's snapshot."""
        if self.rules.code == "today" or not earlier.snapshot:
            return False
        is_stand_in = not self.rules.replace and takes_place_of_stranded(order.wanted, order.status)
        is_repeat = order.action is Action.RECOVER or is_stand_in
        return is_repeat and records.exists(self.store.snapshot(earlier.snapshot))
